"""Finds the request that kills ranks.

A request that was running at two crashes, and got no further between them, is a suspect. Suspects take turns to run
alone: one that gets past the point where it stood is cleared, and one under which the ranks crash again is the culprit.
Those that have generated least go first, since a request that can crash ranks most often does so with its prompt.
"""

from collections.abc import Mapping

from tailrace.engine.scheduler.sequence import Request, State

_CRASHES_TO_SUSPECT = 2
_EVENTS_TO_CLEAR = 4  # for each of its unfinished choices


def _is_proven(request: Request) -> bool:
    return request.is_finished or len(request.log) >= request.log_length_to_clear


class CrashIsolation:
    """The suspects, in the order of their turns."""

    def __init__(self) -> None:
        self._in_turn: dict[Request, None] = {}

    @property
    def alone(self) -> Request | None:
        """The one request that may run now, if there are suspects."""
        return next(iter(self._in_turn), None)

    @property
    def suspects(self) -> list[int]:
        return [request.id for request in self._in_turn]

    def crashed(self, running: Mapping[Request, int]) -> list[Request]:
        """The ranks crashed while they were running so many rows of these requests. Returns the culprits."""
        culprits = []
        for request, num_rows in sorted(running.items(), key=lambda item: len(item[0].log)):
            request.num_crashes = 1 if _is_proven(request) else request.num_crashes + 1
            num_unfinished = sum(sequence.state is not State.FINISHED for sequence in request.sequences)
            # Of thousands of inputs to embed, only those in the step can be at fault, and they run again first.
            has_one_event_each = request.submit.sampling.max_tokens == 1
            num_events = num_rows if has_one_event_each else _EVENTS_TO_CLEAR * num_unfinished
            request.log_length_to_clear = len(request.log) + num_events
            if request is self.alone and request.num_crashes > _CRASHES_TO_SUSPECT:
                culprits.append(request)
            elif request.num_crashes >= _CRASHES_TO_SUSPECT:
                self._in_turn[request] = None
        if culprits:
            self._acquit_all()
        return culprits

    def _acquit_all(self) -> None:
        """The culprit explains the crashes. Were there a second, one more crash would make it a suspect again."""
        for request in self._in_turn:
            request.num_crashes = _CRASHES_TO_SUSPECT - 1
        self._in_turn.clear()

    def clear_if_proven(self) -> bool:
        """True if the turn has passed to another suspect."""
        request = self.alone
        if request is None or not _is_proven(request):
            return False
        self.drop(request)
        return self.alone is not None

    def drop(self, request: Request) -> None:
        self._in_turn.pop(request, None)
