"""All that the workers know of one family's way to write tool calls, reasoning, or both."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

from tailrace.plugins.parser import Parser
from tailrace.workers.parsers.call_reader import CallReader
from tailrace.workers.parsers.markup import tags_in
from tailrace.workers.parsers.notations.tagged import Tagged
from tailrace.workers.parsers.schema import Json
from tailrace.workers.parsers.syntax import Syntax
from tailrace.workers.parsers.thought import Thought, ThoughtReader


def plain_call_id(digits: str, index: int, name: str) -> str:
    return f"call_{digits}"


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """A row of `dialects/table.py`. It has `calls`, a `thought` or both, and `new_readers` makes its parsers."""

    names: tuple[str, ...]  # for --tool-call-parser or --reasoning-parser: those of vLLM, SGLang and FastDeploy
    calls: tuple[Syntax, ...] = ()  # all are read; the one that the chat template writes is forced, or else the first
    thought: Thought | None = None
    reader: type[Parser] | None = None  # for a dialect that those two cannot describe; it reads all that there is
    tokens: tuple[str, ...] = ()  # special tokens that the readers need, beyond the tags in the spellings
    style: str | None = None  # XGrammar's name for the notation of its arguments

    # For a chat template that writes no calls: alternatives, each a list of strings that its source would all hold.
    signs: tuple[tuple[str, ...], ...] = ()
    # A call's id, from 24 hex digits that are unique to it, its place among the conversation's calls, and its name.
    new_call_id: Callable[[str, int, str], str] = plain_call_id
    # Changes the messages, in place, into those that the family's chat templates need.
    adapt_history: Callable[[list[Json]], None] | None = None

    def reads(self, kind: str) -> bool:
        if self.reader is not None and self.reader.kind == kind:
            return True
        return bool(self.calls) if kind == "tool" else self.thought is not None

    def markers(self, kind: str) -> tuple[str, ...]:
        """What must reach the reader of `kind` even where it is a special token."""
        if self.reader is not None:
            return self.reader.markers
        if kind == "reasoning" and self.thought is not None:
            return self.thought.opening, self.thought.closing
        return self._call_markers

    @cached_property
    def _call_markers(self) -> tuple[str, ...]:
        spellings = [spelling for syntax in self.calls for spelling in (syntax.block, syntax.call)]
        spellings += [syntax.notation.spelling for syntax in self.calls if isinstance(syntax.notation, Tagged)]
        return (*tags_in(" ".join(spellings)), *self.tokens)


def new_readers(reasoning: Dialect | None, calling: Dialect | None, is_thinking: bool) -> list[Callable[[], Parser]]:
    """What builds a choice's parsers, reasoning first. A reader that serves for both runs once."""
    readers: list[Callable[[], Parser]] = []
    syntaxes = calling.calls if calling is not None and calling.reader is None else ()
    if reasoning is not None and reasoning.reader is not None:
        readers.append(reasoning.reader)
    elif reasoning is not None and reasoning.thought is not None:
        readers.append(partial(ThoughtReader, reasoning.thought, is_thinking, syntaxes))
    if calling is not None and calling.reader not in readers:
        readers.append(calling.reader or partial(CallReader, syntaxes, calling.markers("tool")))
    return readers


def dialect_of(parser: type[Parser]) -> Dialect:
    """For a user's parser. One for reasoning lists its opening and closing tags as its first two markers."""
    has_tags = parser.kind == "reasoning" and len(parser.markers) >= 2
    thought = Thought(parser.markers[0], parser.markers[1]) if has_tags else None
    return Dialect(names=(parser.name.replace("-", "_"),), reader=parser, thought=thought)
