"""A small byte-level tokenizer, awkward streams of its tokens, and the ways to split them into steps.

Each word is one token and occurs at most once in a stream, so it can be found again in any format, by text or by id.
"""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap
from pathlib import Path
from typing import TypeVar

import tokenizers

from tailrace.ipc.generation import Finish

S = TypeVar("S", str, list[int])

WORDS = ("walnut", "badger", "cobalt", "dahlia", "falcon", "ginkgo", "hyssop", "jackal", "muslin", "quartz")
EOS, PAD = "<|eos|>", "<|pad|>"
_FIRST_WORD_ID = 7301  # unlike any count that a formatter might write
_CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
_NUM_RANDOM_SPLITS = 4


@dataclass(frozen=True)
class Stream:
    """One output to try a plugin on, and how it ends."""

    about: str
    text: str  # `{0}` is the first word, and so on
    finish: Finish = Finish.EOS
    stop: str | None = None
    lacks_last_token: bool = False

    @property
    def spelled(self) -> str:
        return self.text.format(*WORDS) + (EOS if self.finish is Finish.EOS else "")

    @property
    def words(self) -> list[str]:
        """Those that the client must get."""
        shown = self.spelled.partition(self.stop)[0] if self.stop else self.spelled
        return [word for word in WORDS if shown.count(word) == 1]


# Shows how a format carries text: two words touch, one step has no text, and the end would flush any buffer.
PROBE = Stream("plain words", "{0}{1} {2}.\n{3}" + PAD + "{4}! {5}, {6}.\n\n")
STREAMS = (
    PROBE,
    Stream("an end by length, in the middle of a sentence", "{0} {1}. {2} {3} {4}", Finish.LENGTH),
    Stream("an end with no full stop", "{0} {1} {2} {3}"),
    Stream("characters of several tokens", "{0} 🦉é {1}日本 {2}🦉"),
    Stream("a character cut off by the end", "{0} {1} {2} {3}🦉", Finish.LENGTH, lacks_last_token=True),
    Stream("white space, quotes and markup", '  {0}\n\n {1}\t"{2}" \\ <b>{3}</b> {{{4}}} \n'),
    Stream("a stop string, after a false start", "{0} #~ {1} {2}#~#{3} {4}", stop="#~#"),
    Stream("the start of a stop string at the end", "{0} {1} {2} {3}#~", stop="#~#"),
    Stream("a single token", "{0}", Finish.LENGTH),
    Stream("no text at all", ""),
)
# Two that have no word in common, and end their sentences at different steps.
SIDE_BY_SIDE = Stream("one of two", "{0} {1}. {2} {3} {4}"), Stream("the other of two", "{5}. {6} {7} {8}. {9}")


def write_tokenizer(folder: str) -> None:
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"<unused {number}>" for number in range(len(pieces), _FIRST_WORD_ID)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_tokens(list(WORDS))
    backend.add_special_tokens([EOS, PAD])
    backend.save(str(Path(folder, "tokenizer.json")))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": EOS, "chat_template": _CHAT_TEMPLATE}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))


def word_id(word: str) -> int:
    return _FIRST_WORD_ID + WORDS.index(word)


def splits(whole: S) -> list[list[S]]:
    """One item a step first; then a single pair in each place, where a fault is easiest to see; then larger steps."""
    return [[whole[step] for step in steps] for steps in _slices(len(whole), 200 if type(whole) is str else 3)]


def _slices(length: int, most_halvings: int) -> list[list[slice]]:
    places = range(1, length)
    chance = random.Random(0)
    cuts: list[Sequence[int]] = [places]
    cuts += [[place for place in places if place != joined] for joined in _at_most(places, 24)]
    cuts += [places[size - 1 :: size] for size in (2, 3, 5)]
    cuts += [[], *([place] for place in _at_most(places, most_halvings))]
    cuts += [[place for place in places if chance.random() < 0.4] for _ in range(_NUM_RANDOM_SPLITS)]
    return [list(starmap(slice, pairwise([0, *cut, length]))) for cut in dict.fromkeys(map(tuple, cuts))]


def _at_most(places: range, count: int) -> list[int]:
    """Evenly spread, and always with the last."""
    return sorted(places[:: -(len(places) // count + 1)])
