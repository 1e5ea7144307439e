"""The base of our parsers. A format is written as one generator that reads the output from start to end.

It pauses wherever the text runs out, so it never sees where the text was cut. Each character is read once. What has
been read but not yet explained is `held`: it is dropped once it proves to be markup, and is otherwise content.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from tailrace.plugins.parser import Content, Parser, Part

T = TypeVar("T")
Reading = Generator[None, None, T]  # yields to wait for more text

_SPACES = re.compile(r"\s*")


def prompt_opens(prompt: str, opening: str) -> bool:
    """Whether the chat template has already written the tag that opens the reasoning."""
    return prompt.rstrip().endswith(opening)


class Reader(Parser):
    """A subclass writes `read`, out of the steps below. Those that can wait for text are called with `yield from`."""

    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False
        self.held: list[str] = []
        self.parts: list[Part] = []
        self.passing: tuple[Callable[[str], Part], str] | None = None
        """While set, text with none of these characters would just come back as this kind, and need not be fed."""
        self._reading = self.read()

    def read(self) -> Reading[None]:
        """Read until the output ends."""
        raise NotImplementedError

    def feed(self, text: str) -> list[Part]:
        self.text, self.at = self.text[self.at :] + text, 0
        self.parts, self.passing = [], None
        next(self._reading, None)
        return self.parts

    def finish(self) -> list[Part]:
        self.ended = True
        return self.feed("")

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end of the output."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def accept(self, literal: str) -> Reading[bool]:
        """Hold `literal` if it comes next."""
        while not self.text.startswith(literal, self.at):
            if self.ended or not literal.startswith(self.text[self.at : self.at + len(literal)]):
                return False
            yield
        self.held.append(self.take(self.at + len(literal)))
        return True

    def span(self, characters: re.Pattern[str] = _SPACES) -> Reading[str]:
        """Hold and return the longest run of `characters`, a pattern of the form `[...]*`."""
        first = len(self.held)
        while (yield from self.peek()):
            run = characters.match(self.text, self.at)
            assert run is not None
            self.held.append(self.take(run.end()))
            if self.at < len(self.text):
                break
        return "".join(self.held[first:])

    def pass_until(self, marker: str, kind: Callable[[str], Part]) -> Reading[bool]:
        """Give out the text before `marker` as `kind`, and hold the marker. False if the output ends first."""
        while (end := self.text.find(marker, self.at)) < 0:
            if self.ended:
                self.give(kind, self.take(len(self.text)))
                return False
            self.give(kind, self.take(self._start_of_partial(marker)))
            if self.at == len(self.text):
                self.passing = kind, marker[0]
            yield
        self.give(kind, self.take(end))
        return (yield from self.accept(marker))

    def pass_the_rest(self) -> Reading[None]:
        self.release()
        while True:
            self.give(Content, self.take(len(self.text)))
            if self.ended:
                return
            self.passing = Content, ""
            yield

    def take(self, end: int) -> str:
        text, self.at = self.text[self.at : end], end
        return text

    def give(self, kind: Callable[[str], Part], text: str) -> None:
        if text:
            self.parts.append(kind(text))

    def release(self) -> None:
        """What is held was not markup after all."""
        self.give(Content, "".join(self.held))
        self.held.clear()

    def _start_of_partial(self, marker: str) -> int:
        start = max(self.at, len(self.text) - len(marker) + 1)
        while (start := self.text.find(marker[0], start)) >= 0:
            if marker.startswith(self.text[start:]):
                return start
            start += 1
        return len(self.text)
