"""The operator's filters in a row, over one text."""

from collections.abc import Sequence
from typing import Protocol

from tailrace.plugins.output_filter import OutputField, OutputFilter

Filters = Sequence[type[OutputFilter]]


class Rewriter(Protocol):
    """What a `FilterChain` and a `JsonText` both do: take text in pieces, and release it filtered."""

    def feed(self, text: str) -> str: ...

    def finish(self) -> str: ...


class FilterChain:
    """Each filter reads what the one before it has released."""

    def __init__(self, filters: Filters, field: OutputField) -> None:
        self.filters = [new() for new in filters]
        for each in self.filters:
            each.field = field

    def feed(self, text: str) -> str:
        for each in self.filters:
            text = text and _checked(each.feed(text), each)
        return text

    def finish(self) -> str:
        text = ""
        for each in self.filters:
            text = (text and _checked(each.feed(text), each)) + _checked(each.finish(), each)
        return text


def filter_whole(filters: Filters, field: OutputField, text: str) -> str:
    chain = FilterChain(filters, field)
    return chain.feed(text) + chain.finish()


def _checked(released: object, source: OutputFilter) -> str:
    if not isinstance(released, str):
        raise TypeError(f"the output filter {source.name} must return str, not {type(released).__name__}")
    return released
