"""Grammars are compiled in the background, and used on the step loop."""

from collections.abc import Iterator
from functools import partial

from tailrace.engine.executor.background import BackgroundJobs
from tailrace.engine.executor.structured_output.constraints import Constraints
from tailrace.ipc.plans import CompileGrammar

_THREADS = 2  # so that one slow grammar does not hold up all the others


class Compiler:
    """Hands compiled grammars to `Constraints`."""

    def __init__(self, constraints: Constraints) -> None:
        self._constraints = constraints
        self._jobs = BackgroundJobs("grammar", _THREADS)  # by request

    def fileno(self) -> int:
        """Readable when `finished` may have something."""
        return self._jobs.fileno()

    def accept(self, command: CompileGrammar) -> None:
        self._constraints.grammars.pop(command.request_id, None)
        self._jobs.cancel(command.request_id)
        if command.grammar is not None:
            self._jobs.submit(command.request_id, partial(self._constraints.library.compile, command.grammar))

    def finished(self) -> Iterator[tuple[int, str | None]]:
        """Each request whose grammar is now ready, or has this error."""
        for request_id, grammar, error in self._jobs.finished():
            if error is None:
                self._constraints.grammars[request_id] = grammar
            yield request_id, error
