"""Reasoning between two tags. Only a block that opens the output is reasoning; later tags are content."""

import re
from dataclasses import dataclass
from functools import cache

from tailrace.plugins.parser import Content, Reasoning
from tailrace.workers.parsers.markup import Markup, Markups
from tailrace.workers.parsers.reader import Reader, Reading
from tailrace.workers.parsers.syntax import Syntax

_LINE_BREAKS = re.compile(r"\n*")  # after either tag they are layout, which the chat template puts back


@dataclass(frozen=True)
class Thought:
    """The tags around a dialect's reasoning. The ranks get them as `Thinking`, and apply no grammar between them."""

    opening: str
    closing: str
    label: str = ""  # a word after the opening tag that is not part of the reasoning
    before_answer: str = ""  # markup that a grammar must allow before the text that it governs

    def is_open(self, prompt: str, prefill: str = "") -> bool:
        """Whether the output starts inside the block. `prefill` is the client's own start of the model's turn."""
        is_in_prefill = prefill.rfind(self.opening) > prefill.rfind(self.closing)
        return is_in_prefill or prompt.rstrip().removesuffix(self.label).endswith(self.opening)

    def is_over(self, prompt: str, prefill: str = "") -> bool:
        """Whether the output starts in the answer. Where markup must open that, only a prefill has written it."""
        if prefill:
            return not self.is_open(prompt, prefill)
        return not self.before_answer and prompt.rstrip().endswith(self.closing)


class ThoughtReader(Reader):
    """Some models go from their reasoning into a call and forget the closing tag. Since they also draft calls while
    they reason, the text from a call's start on is held until the tag or the output's end shows which it was.
    """

    kind = "reasoning"

    def __init__(self, thought: Thought, is_open: bool, syntaxes: tuple[Syntax, ...] = ()) -> None:
        super().__init__()
        self._thought, self._is_open = thought, is_open
        self._syntaxes = tuple(syntax for syntax in syntaxes if syntax.trigger)

    def read(self) -> Reading[None]:
        thought = self._thought
        spaces = yield from self.span()
        if (yield from self.accept(thought.opening)):
            yield from self.accept(f"{thought.label}\n")
            yield from self._drop_layout()
            yield from self._read_reasoning()
        elif self._is_open:
            self.held = [spaces.lstrip("\n")] if spaces.lstrip("\n") else []  # it may go on from a prefilled word
            yield from self._read_reasoning()
        elif (yield from self.accept(thought.closing)):  # the way of some models to say that they will not reason
            yield from self._drop_layout()
        yield from self.pass_the_rest()

    def _read_reasoning(self) -> Reading[None]:
        found = yield from self.pass_until(_ends(self._thought, self._syntaxes), Reasoning)
        self.release(Reasoning)
        if found and found[0]:
            found = yield from self.find(_ends(self._thought, ()), self.held.append)
            is_call = not found and not self.is_cut and self._ends_with_call("".join(self.held) + self.text[self.at :])
            self.release(Content if is_call else Reasoning)
            if is_call:
                return
        if found:
            self.drop(found[1])
            yield from self._drop_layout()
        else:
            self.give(Reasoning, self.take(len(self.text)))

    def _ends_with_call(self, text: str) -> bool:
        return text.rstrip().endswith(tuple(("}", *each.endings)[-1].strip() for each in self._syntaxes))

    def _drop_layout(self) -> Reading[None]:
        self.held.clear()
        yield from self.skip_over(_LINE_BREAKS)


@cache
def _ends(thought: Thought, syntaxes: tuple[Syntax, ...]) -> Markups:
    return Markups(Markup(thought.closing), *(start for each in syntaxes for start in each.starts(each.opening)))
