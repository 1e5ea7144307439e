"""`<think>reasoning</think>answer`. Only a block that opens the output is reasoning; later tags are content."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tailrace.plugins.parser import Reasoning
from tailrace.workers.parsers.dialect import Dialect
from tailrace.workers.parsers.reader import Reader, Reading, prompt_opens

_LINE_BREAKS = re.compile(r"\n*")  # after either tag they are layout, which the chat template puts back


class ThinkParser(Reader):
    kind = "reasoning"
    markers = ("<think>", "</think>")

    _opened_by_prompt = False

    def start(self, prompt: str, tools: Sequence[Mapping[str, Any]]) -> None:
        self._opened_by_prompt = prompt_opens(prompt, self.markers[0])

    def read(self) -> Reading[None]:
        opening, closing = self.markers
        yield from self.span()
        if (yield from self.accept(opening)) or self._opened_by_prompt:
            yield from self._drop_layout()
            yield from self.pass_until(closing, Reasoning)
            yield from self._drop_layout()
        yield from self.pass_the_rest()

    def _drop_layout(self) -> Reading[None]:
        yield from self.span(_LINE_BREAKS)
        self.held.clear()


THINK = Dialect(
    names=("think", "deepseek_r1", "deepseek_v3", "qwen3", "glm45"),
    reader=ThinkParser,
    fits_template=lambda template: "<think>" in template or "</think>" in template,
    reasoning_tags=("<think>", "</think>"),
)
