"""Rewrites one choice's deltas, so that nothing in them says more than the filters have released.

The filters are fed one token's text at a time whatever the size of the step, so steps cannot change what they write.
Each token keeps its place and its logprob, which keeps counts and `best_of` true, and loses its id and its spelling.
"""

from collections.abc import Iterator, Sequence

from tailrace.ipc.deltas import WITHHELD_ID
from tailrace.ipc.generation import Logprob
from tailrace.plugins.formatter import Delta, DeltaPart, Token, ToolCallDelta
from tailrace.plugins.parser import Content, Reasoning
from tailrace.workers.filtering.chain import FilterChain, Filters, Rewriter, filter_whole
from tailrace.workers.filtering.json_text import JsonText
from tailrace.workers.parsers.chain import append_part
from tailrace.workers.text.tokenizer import Tokenizer

_Place = type[Content] | type[Reasoning] | int  # a call is known by its index


class ChoiceFilter:
    """A text ends where a part of another kind begins, so that what is held back keeps its place among the parts."""

    def __init__(self, filters: Filters, tokenizer: Tokenizer, answers_in_json: bool) -> None:
        self._filters = filters
        self._tokenizer = tokenizer
        self._open: tuple[_Place, Rewriter] | None = None
        self._json: dict[_Place, JsonText] = {Content: JsonText(filters, "content")} if answers_in_json else {}

    def rewrite(self, delta: Delta, said: Sequence[Sequence[DeltaPart]]) -> None:
        """In place. `said` has the parts that each of its tokens added, or one entry if it has no token."""
        released = [[piece for part in parts for piece in self._feed(part)] for parts in said]
        if delta.finish_reason is not None:
            released[-1] += self._close()
            delta.stop_reason = self._stop_reason(delta.stop_reason)
        ordered: list[DeltaPart] = []
        calls: list[ToolCallDelta] = []
        for part in (part for parts in released for part in parts):
            append_part(ordered, part)
            if type(part) is ToolCallDelta:
                append_part(calls, part)
        delta.text = "".join([part.text for part in ordered if type(part) is Content])
        delta.reasoning = "".join([part.text for part in ordered if type(part) is Reasoning])
        delta.tool_calls, delta._parts = tuple(calls), tuple(ordered)
        num_tokens = len(delta.token_ids)
        delta.token_ids, delta._spell = [WITHHELD_ID] * num_tokens, _spell
        delta._texts = ["".join(map(_text_of, parts)) for parts in released[:num_tokens]]

    def _feed(self, part: DeltaPart) -> Iterator[DeltaPart]:
        place = part.index if isinstance(part, ToolCallDelta) else type(part)
        if self._open is None or self._open[0] != place:
            yield from self._close()
            self._open = place, self._rewriter(place)
        if isinstance(part, ToolCallDelta) and part.name is not None:
            name = filter_whole(self._filters, "tool_name", part.name)
            call_id = part.id and part.id.replace(part.name, name)  # in some dialects it spells the name
            yield ToolCallDelta(part.index, "", call_id, name)
        yield from _as_parts(place, self._open[1].feed(_text_of(part)))

    def _rewriter(self, place: _Place) -> Rewriter:
        if isinstance(place, int) and place not in self._json:
            self._json[place] = JsonText(self._filters, "tool_arguments")
        return self._json.get(place) or FilterChain(self._filters, "content" if place is Content else "reasoning")

    def _close(self) -> list[DeltaPart]:
        was_open, self._open = self._open, None
        return [] if was_open is None else _as_parts(was_open[0], was_open[1].finish())

    def _stop_reason(self, matched: str | int | None) -> str | int | None:
        if not isinstance(matched, int):
            return matched and filter_whole(self._filters, "stop_reason", matched)
        spelling = self._tokenizer.token_bytes(matched).decode(errors="replace")
        return matched if filter_whole(self._filters, "stop_reason", spelling) == spelling else WITHHELD_ID


def _as_parts(place: _Place, text: str) -> list[DeltaPart]:
    if not text:
        return []
    return [ToolCallDelta(place, text) if isinstance(place, int) else place(text)]


def _text_of(part: DeltaPart) -> str:
    return part.arguments if isinstance(part, ToolCallDelta) else part.text


def _spell(token_id: int, text: str | None, scores: Logprob | None) -> Token:
    """None is special, since clients drop a special token's text, and the last token brings what was held back."""
    text = text or ""
    return Token(token_id, text, text.encode(), False, None if scores is None else scores.logprob)
