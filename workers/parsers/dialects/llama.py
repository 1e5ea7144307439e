"""The tool calls of Llama 3 and 4."""

from collections.abc import Mapping, Sequence
from typing import Any

from tailrace.workers.parsers.dialect import Dialect
from tailrace.workers.parsers.marked_calls import MarkedCallReader
from tailrace.workers.parsers.reader import Reading


class LlamaParser(MarkedCallReader):
    """`{"name": ..., "parameters": ...}`, after `<|python_tag|>` or as the start of the output."""

    markers = ("<|python_tag|>",)

    _names: frozenset[str] = frozenset()

    def start(self, prompt: str, tools: Sequence[Mapping[str, Any]]) -> None:
        self._names = frozenset(tool["function"]["name"] for tool in tools)

    def read(self) -> Reading[None]:
        called = yield from self.read_calls(self._names)
        yield from self.read_from_gap(after_call=called)


def _fits(template: str) -> bool:
    if "<tool_call>" in template:  # a fine-tuned Llama that was taught another dialect
        return False
    return "<|python_tag|>" in template or ("ipython" in template and '"parameters"' in template)


LLAMA = Dialect(names=("llama3_json", "llama4_json", "llama3"), reader=LlamaParser, fits_template=_fits)
