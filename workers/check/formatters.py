"""Checks a formatter of any format: plain words show how it carries text, and awkward streams put that to the test."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import multimode
from typing import Any

from tailrace.workers.check.order import Announce, FaultError, difference
from tailrace.workers.check.reading import Reading, labels
from tailrace.workers.check.rig import Answer, Rig, Script
from tailrace.workers.check.streams import PROBE, SIDE_BY_SIDE, STREAMS, WORDS, Stream, splits

Request = Callable[[bool, list[str]], tuple[str, dict[str, Any]]]  # streamed, stop strings -> route and body
_COUNTERS = {"the word": Reading.count_words, "the id of the token": Reading.count_ids}
_REFERENCE = "one token a step"
_MIN_CHUNKS = 4  # with fewer, a label that is in every record looks like one that marks the end


def check_formatter(
    rig: Rig, request: Request, with_choices: Request | None, texts: Sequence[str], announce: Announce
) -> str:
    """What was checked; or raises `FaultError`. `with_choices` asks for two."""
    streams = [*STREAMS, *(Stream("your text", text.replace("{", "{{").replace("}", "}}")) for text in texts)]
    modes = [_Mode(rig, request, is_streamed, announce) for is_streamed in (True, False)]
    endings: dict[Stream, set[str]] = {}
    for mode in modes:
        mode.learn()
        for stream in streams:
            mode.check(stream, endings)
        mode.check_two_requests()
    if with_choices:
        modes[0].check_two_choices(with_choices)
    summary = f"{len(streams)} streams, streamed and whole, in {sum(mode.num_runs for mode in modes)} runs"
    if not any(any(mode.copies.values()) for mode in modes):
        summary += "; its output shows neither text nor token ids, so only its endings were compared"
    return summary


class _Mode:
    """Streamed, or whole."""

    def __init__(self, rig: Rig, request: Request, is_streamed: bool, announce: Announce) -> None:
        self.num_runs = 0
        self._rig = rig
        self._request = request
        self._is_streamed = is_streamed
        self._announce = announce

    def learn(self) -> None:
        readings = [self._run(PROBE, steps) for steps in self._splits(PROBE)]
        first = readings[0]
        if not any(reading.text for reading in readings):
            self._run(PROBE, self._splits(PROBE)[0])
            raise FaultError("never finishes: it writes nothing at all")
        # How many times the format gives each word, and each id.
        self.copies = {
            name: min(multimode(filter(None, count(first).values())), default=0) for name, count in _COUNTERS.items()
        }
        # Where text goes unframed, every character of it is compared.
        self._exact = [
            name
            for name, text in first.channels.items()
            if WORDS[0] + WORDS[1] in text.casefold()
            and len({"".join(each.channels.get(name, "").casefold().split()) for each in readings}) == 1
        ]
        self._running = {label for reading in readings for label in labels("".join(reading.chunks[:-1]))}

    def check(self, stream: Stream, endings: dict[Stream, set[str]]) -> None:
        ways = self._splits(stream)
        if self._is_streamed and stream is not PROBE and not any(self.copies.values()):
            endings[stream] = endings[PROBE]  # words in a code that we cannot read would look like labels
        elif self._is_streamed:
            endings[stream] = self._find_ending(stream, ways[0]) | self._find_ending(stream, _last_two_joined(ways[0]))
        reference = self._run(stream, ways[0])
        for steps in ways:
            reading = reference if steps is ways[0] else self._run(stream, steps)
            self._count(stream, reading)
            _check_characters(stream, reading)
            _compare_endings(endings[stream], reference, reading)
            for name in self._exact:
                expected, got = reference.channels.get(name, ""), reading.channels.get(name, "")
                if expected != got:
                    raise difference(expected, got, f"loses or repeats text in {name}", _REFERENCE)

    def check_two_requests(self) -> None:
        self._announce(f"two requests at once, {'streamed' if self._is_streamed else 'whole'}")
        route, body = self._request(self._is_streamed, [])
        scripts = [Script(route, body, self._splits(each)[:1], each.finish, at) for at, each in enumerate(SIDE_BY_SIDE)]
        readings = list(map(_read, self._rig.play(*scripts)))
        for reading, other in zip(readings, reversed(SIDE_BY_SIDE), strict=True):
            if foreign := _words_of(other, reading):
                verdict = f"gives one request another's word {foreign[0]!r}: keep its state on the instance"
                raise FaultError(verdict, f"wrote: {_shortened(reading.text)}")
        for reading, stream in zip(readings, SIDE_BY_SIDE, strict=True):
            self._count(stream, reading)
        for reading, other in zip(readings, reversed(scripts), strict=True):
            if f"{other.number:032}" in reading.text:
                verdict = "gives one request another's id: keep its state on the instance"
                raise FaultError(verdict, f"wrote: {_shortened(reading.text)}")

    def check_two_choices(self, request: Request) -> None:
        """A chunk comes of one choice's step, so only the last can have good reason to hold words of both."""
        self._announce("two choices of one request, streamed")
        choices = [self._splits(each)[0] for each in SIDE_BY_SIDE]
        [answer] = self._rig.play(Script(*request(True, []), choices, SIDE_BY_SIDE[0].finish))
        if not answer.was_accepted:  # it may refuse several choices
            return
        reading = _read(answer)
        for chunk in answer.chunks[:-1]:
            if all(_words_of(stream, Reading([chunk])) for stream in SIDE_BY_SIDE):
                raise FaultError("mixes two choices' words: keep its state by delta.index", f"wrote: {chunk!r}")
        for stream in SIDE_BY_SIDE:
            self._count(stream, reading)

    def _find_ending(self, stream: Stream, steps: list[list[int]]) -> set[str]:
        """The labels that stand once, in the last chunk. Two runs tell them from random ids."""
        if len(stream.words) < _MIN_CHUNKS - 1:
            return set()
        found = []
        for reading in (self._run(stream, steps), self._run(stream, steps)):
            counts = labels(reading.text)
            found.append({label for label in labels("".join(reading.chunks[-1:])) if counts[label] == 1})
        return {label for label in found[0] & found[1] - self._running if label not in stream.text.casefold()}

    def _count(self, stream: Stream, reading: Reading) -> None:
        for name, count in _COUNTERS.items():
            counts, copies = count(reading), self.copies[name]
            for word in stream.words if copies else ():
                if counts[word] != copies:
                    verb = "loses" if counts[word] < copies else "repeats"
                    verdict = f"{verb} {name} {word!r}: it is written {_times(counts[word])}, not {_times(copies)}"
                    if not reading.text:
                        verdict = "never finishes: it writes nothing"
                    raise FaultError(verdict, f"wrote: {_shortened(reading.text)}")

    def _splits(self, stream: Stream) -> list[list[list[int]]]:
        token_ids = self._rig.context.tokenizer.encode(stream.spelled)
        return splits(token_ids[:-1] if stream.lacks_last_token else token_ids)

    def _run(self, stream: Stream, steps: list[list[int]]) -> Reading:
        self.num_runs += 1
        spell = self._rig.context.tokenizer.token_bytes
        shown = [b"".join(map(spell, step)).decode(errors="backslashreplace") for step in steps]
        self._announce(f"{stream.about}, {'streamed' if self._is_streamed else 'whole'}, in the steps {shown}")
        route, body = self._request(self._is_streamed, [stream.stop] if stream.stop else [])
        return _read(*self._rig.play(Script(route, body, [steps], stream.finish)))


def _read(answer: Answer) -> Reading:
    if answer.error is not None:
        verdict = "fails" if answer.was_accepted else "refuses the request (--body adds fields to it)"
        raise FaultError(f"{verdict}: {answer.error.message}", *answer.logged)
    return Reading(answer.chunks)


def _words_of(stream: Stream, reading: Reading) -> list[str]:
    counts = reading.count_words() + reading.count_ids()
    return [word for word in stream.words if counts[word]]


def _check_characters(stream: Stream, reading: Reading) -> None:
    """Decoding tokens one by one is wrong in the same way under every split."""
    carried = "".join(reading.channels.values()).casefold()
    if "é" in stream.text and "é" not in carried and "\ufffd" * 2 in carried and reading.is_text:
        raise FaultError("loses characters that span several tokens", f"wrote: {_shortened(reading.text)}")


def _compare_endings(ending: set[str], reference: Reading, reading: Reading) -> None:
    expected: Counter[str] = labels(reference.text)
    got = labels(reading.text)
    for label in sorted(ending):
        if expected[label] != got[label]:
            verdict = "repeats its ending" if expected[label] and got[label] else "never finishes"
            raise FaultError(
                f"{verdict}: {label!r} is written {_times(got[label])} here, "
                f"and {_times(expected[label])} with {_REFERENCE}",
                f"{_REFERENCE}: ...{reference.text[-120:]!r}",
                f"{'here':>{len(_REFERENCE)}}: ...{reading.text[-120:]!r}",
            )


def _last_two_joined(steps: list[list[int]]) -> list[list[int]]:
    return [*steps[:-2], [token_id for step in steps[-2:] for token_id in step]]


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"


def _shortened(text: str) -> str:
    return repr(text) if len(text) <= 400 else f"{text[:200]!r} ... {text[-200:]!r}"
