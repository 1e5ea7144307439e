"""The base of our parsers. A format is written as one generator that reads the output from start to end.

It pauses wherever the text runs out, so it never sees where the text was cut. What has been read but not yet explained
is `held`: it is dropped once it proves to be markup, and is otherwise content.
"""

import re
from collections.abc import Callable, Container, Generator
from typing import TypeVar

from tailrace.plugins.parser import Content, Parser, Part
from tailrace.workers.parsers.markup import Markups

T = TypeVar("T")
Reading = Generator[None, None, T]  # yields to wait for more text
Kind = Callable[[str], Part]  # `Content`, `Reasoning` or `ToolArguments`
Passing = tuple[Kind, frozenset[str]]  # text with none of these characters would just come back as this kind
Found = tuple[int, re.Match[str]]  # the index of the option of a `Markups` that was found, and its fields

ALL_IS_CONTENT: Passing = Content, frozenset()
_SPACES = re.compile(r"\s*")


class Reader(Parser):
    """A subclass writes `read`, out of the steps below. Those that can wait for text are called with `yield from`."""

    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False
        self.is_cut = False  # it has ended, and by `max_tokens`
        self.held: list[str] = []
        self.parts: list[Part] = []
        self.passing: Passing | None = None  # while this is set, the text that it describes need not be fed
        self._awaiting: Container[str] = ()
        self._reading = self.read()

    def read(self) -> Reading[None]:
        """Read until the output ends."""
        raise NotImplementedError

    def feed(self, text: str) -> list[Part]:
        self.text, self.at = self.text[self.at :] + text, 0
        if self.text in self._awaiting:  # the markup that it waits for is still unfinished
            return []
        self.parts, self.passing, self._awaiting = [], None, ()
        next(self._reading, None)
        return self.parts

    def finish(self, is_cut: bool = False) -> list[Part]:
        self.ended, self.is_cut, self._awaiting = True, is_cut, ()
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
        self.held.append(literal)
        self.at += len(literal)
        return True

    def span(self, characters: re.Pattern[str] = _SPACES) -> Reading[str]:
        """Hold and return the longest run of `characters`, a pattern of the form `[...]*`."""
        whole = ""
        while True:
            run = characters.match(self.text, self.at)
            assert run is not None
            whole += run[0]
            self.at = run.end()
            if self.at < len(self.text) or self.ended:
                self.held.append(whole)
                return whole
            yield

    def skip_over(self, characters: re.Pattern[str] = _SPACES) -> Reading[str]:
        """Drop the longest run of `characters`. Returns the next character, or "" at the end of the output."""
        while True:
            run = characters.match(self.text, self.at)
            assert run is not None
            self.at = at = run.end()
            if at < len(self.text) or self.ended:
                return self.text[at : at + 1]
            yield

    def match(self, markups: Markups) -> Reading[Found | None]:
        """The markup that comes next, which is left unread."""
        while not self.ended:
            if self.at < len(self.text):
                found = markups.whole_or_start.match(self.text, self.at)
                if found is None or found.lastindex:
                    return found and markups.explain(found)
                self._awaiting = markups.remember_start(found[0])
            yield
        found = markups.whole.match(self.text, self.at)
        return found and markups.explain(found)

    def skip(self, markups: Markups) -> Reading[bool]:
        """Drop what is held and the markup, if that comes next or the output ends inside it."""
        if found := (yield from self.match(markups)):
            self.drop(found[1])
        elif self.ended and markups.whole_or_start.match(self.text, self.at):
            self.drop_the_rest()
        else:
            return False
        return True

    def find(self, markups: Markups, sink: Callable[[str], Passing | None]) -> Reading[Found | None]:
        """Give `sink` the text before the next markup, which is left unread, as is one that the output ends inside.

        `sink` returns what may pass from there on.
        """
        while True:
            found = markups.whole_or_start.search(self.text, self.at)
            if self.ended:
                found = markups.whole.search(self.text, self.at) or found
            passing = sink(self.take(found.start() if found else len(self.text)))
            if found and found.lastindex:
                return markups.explain(found)
            if self.ended:
                return None
            if found is None:
                self.passing = passing
            else:
                self._awaiting = markups.remember_start(found[0])
            yield

    def pass_until(self, markups: Markups, kind: Kind) -> Reading[Found | None]:
        """`find`, giving the text out as `kind`, after what is held."""
        passing = kind, markups.first_characters

        def sink(text: str) -> Passing | None:
            if text:
                self.held.append(text)
                self.release(kind)
            return None if self.held else passing

        return self.find(markups, sink)

    def pass_the_rest(self) -> Reading[None]:
        self.release()
        while True:
            self.give(Content, self.take(len(self.text)))
            if self.ended:
                return
            self.passing = ALL_IS_CONTENT
            yield

    def take(self, end: int) -> str:
        text, self.at = self.text[self.at : end], end
        return text

    def give(self, kind: Kind, text: str) -> None:
        if text:
            self.parts.append(kind(text))

    def release(self, kind: Kind = Content) -> None:
        """What is held was not markup after all."""
        self.give(kind, "".join(self.held))
        self.held.clear()

    def hold(self, fields: re.Match[str]) -> None:
        self.held.append(self.take(fields.start("end")))

    def drop(self, fields: re.Match[str]) -> None:
        """What is held, and the markup that has been found."""
        self.held.clear()
        self.at = fields.start("end")

    def drop_the_rest(self) -> None:
        self.held.clear()
        self.at = len(self.text)
