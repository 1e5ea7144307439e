"""All that the workers know of one way in which models write tool calls or reasoning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tailrace.ipc.generation import Grammar
from tailrace.plugins.parser import Parser
from tailrace.workers.parsers.forced_calls import ForcedCallParser, call_grammar


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """One whose reader's `kind` is "tool" and that has `reasoning_tags` gives reasoning, text and calls by itself."""

    names: tuple[str, ...]  # for --tool-call-parser or --reasoning-parser: those of vLLM, SGLang and FastDeploy
    reader: type[Parser]
    fits_template: Callable[[str], bool] = lambda template: False  # picks it by the chat template's source
    reasoning_tags: tuple[str, str] | None = None  # the ranks leave what is between them free of any grammar

    # A new call's id, from 24 hex digits that are unique to the call, its index in the choice, and its tool's name.
    new_call_id: Callable[[str, int, str], str] = lambda digits, index, name: f"call_{digits}"
    # An id from the client's history, as the chat template needs it.
    id_for_template: Callable[[str], str] = lambda call_id: call_id

    # Forces a call to one of the given tools, or with True one call or more; `forced_reader` reads the result.
    forced_grammar: Callable[[Sequence[dict[str, Any]], bool], Grammar] = call_grammar
    forced_reader: type[Parser] = ForcedCallParser

    def reads(self, kind: str) -> bool:
        return kind == self.reader.kind or (kind == "reasoning" and self.reasoning_tags is not None)


BARE_JSON = Dialect(names=(), reader=ForcedCallParser)  # the forced calls of a model whose dialect is unknown


def dialect_of(parser: type[Parser]) -> Dialect:
    """For a user's parser. One for reasoning lists its opening and closing tags as its first two markers."""
    has_tags = parser.kind == "reasoning" and len(parser.markers) >= 2
    tags = (parser.markers[0], parser.markers[1]) if has_tags else None
    return Dialect(names=(parser.name.replace("-", "_"),), reader=parser, reasoning_tags=tags)
