"""One way to write tool calls, spelt as a chat template has it. Reading, writing and forcing all follow from that."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from string import Template

from tailrace.workers.parsers.markup import SPACE, Markup, Markups, tags_in
from tailrace.workers.parsers.notations.notation import JSON, Notation
from tailrace.workers.parsers.schema import Json

SAMPLE_ID = "a1b2c3d4e"


@dataclass(frozen=True)
class Syntax:
    """A block of calls. A `call` that is a JSON object is also read with its keys in any order, and in a list."""

    block: str  # with `$calls`
    call: str  # with `$name` and `$arguments`, and perhaps `$id` or `$index`
    notation: Notation = JSON
    separator: str | None = ""  # between two calls; None if the output ends with the first
    shares_block: bool = True  # else each call has a block of its own

    @cached_property
    def opening(self) -> str:
        return self.block.partition("$calls")[0]

    @cached_property
    def closing(self) -> str:
        return self.block.partition("$calls")[2]

    @cached_property
    def head(self) -> str:
        return self.call.partition("$arguments")[0]

    @cached_property
    def tail(self) -> str:
        return self.call.partition("$arguments")[2]

    @cached_property
    def endings(self) -> tuple[str, ...]:
        """What follows the last call's arguments."""
        return tuple(ending for ending in (self.tail, self.closing) if ending.strip())

    @property
    def is_object(self) -> bool:
        return self.call.startswith("{")

    @cached_property
    def trigger(self) -> str | None:
        """The tag that announces a block. With none, only a tool's name tells a call from other text."""
        return next(iter(tags_in(self.opening or self.head.partition("$")[0])), None)

    def write(self, calls: Iterable[tuple[str, Json]]) -> str:
        written = [
            Template(self.call).substitute(name=name, arguments=self.notation.write(given), id=SAMPLE_ID, index=index)
            for index, (name, given) in enumerate(calls)
        ]
        if self.shares_block:
            return self.opening + (self.separator or "").join(written) + self.closing
        return (self.separator or "").join(self.opening + each + self.closing for each in written)

    def starts(self, before: str) -> list[Markup]:
        """The ways in which a call starts after `before`, up to its arguments, or up to its object."""
        if self.is_object:
            return [Markup(before.removesuffix("["), then) for then in ('{ "', '[ { "')]
        return [Markup(before + self.head, then) for then in self.notation.beginnings]

    @cached_property
    def next_call(self) -> Markups:
        return Markups(*self.starts(""))

    @cached_property
    def call_end(self) -> Markups:
        return Markups(*([Markup(self.tail, lead=SPACE)] if self.tail.strip() else []))

    @cached_property
    def block_end(self) -> Markups:
        closing = self.closing.removeprefix("]") if self.is_object else self.closing
        return Markups(*([Markup(closing)] if closing.strip() else []))
