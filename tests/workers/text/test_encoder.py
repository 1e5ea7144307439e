"""However a prompt is cut, and whatever the cache holds, its ids are those of the whole text."""

import random
from functools import cache

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers, processors

from tailrace.workers.text import control_tokens, cuts, encoder
from tailrace.workers.text.control_tokens import ControlTokens
from tailrace.workers.text.encoder import PieceCache, PromptEncoder
from tests.workers.text.vocabularies import CORPUS, GPT2, SMOL, T5, byte_fallback, real, word_piece

WORDS = [
    " ",
    "  ",
    "\n",
    "\n\n",
    "the",
    " weed",
    "It",
    "'s",
    "'",
    "1",
    "234",
    ".",
    ", ",
    "é",
    "e\u0301",
    "中",
    "🦉",
    "_",
]
SPELLINGS = ["<a>", "<a>>", "<|b|>", "]~b]", "[e~[", "><", "~", "a>", " <c>", "word", "\n", "<A>", "b|><"]
THREE_DIGITS = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
BY_REGEX = pre_tokenizers.Split(Regex(THREE_DIGITS), "isolated")
SPACES = normalizers.Replace(" ", "▁")


@cache
def byte_level():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = BYTES  # so that some tokens span words
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(CORPUS, tokenizers.trainers.BpeTrainer(vocab_size=330, initial_alphabet=alphabet))
    return backend


KINDS = {
    "gpt2": (byte_level, None, pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "prefix space": (byte_level, normalizers.Sequence([]), pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "qwen": (byte_level, normalizers.NFC(), pre_tokenizers.Sequence([BY_REGEX, BYTES])),
    "one word": (byte_level, None, BYTES),
    "llama 2": (byte_fallback, normalizers.Sequence([normalizers.Prepend("▁"), SPACES]), None),
    "mistral": (byte_fallback, None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "metaspace": (byte_fallback, normalizers.Strip(), pre_tokenizers.Metaspace()),
    "bert": (word_piece, normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()),
}  # fmt: skip


@pytest.fixture
def short_cuts(monkeypatch):
    monkeypatch.setattr(cuts, "MIN_PIECE_CHARACTERS", 1)
    monkeypatch.setattr(cuts, "SLICE_CHARACTERS", 7)
    monkeypatch.setattr(encoder, "MIN_CACHED_CHARACTERS", 0)
    monkeypatch.setattr(control_tokens, "_CHARACTERS_PER_SCAN", 11)


def encoder_of(backend):
    controls = ControlTokens(backend.get_added_tokens_decoder(), [])
    return PromptEncoder(backend, controls, backend.token_to_id("<unk>")), controls


def of_kind(kind, added):
    build, normalizer, pre_tokenizer = KINDS[kind]
    backend = tokenizers.Tokenizer.from_str(build().to_str())
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    backend.add_tokens(added)
    return backend


@pytest.mark.parametrize("kind", KINDS)
def test_ids_are_those_of_the_whole_text_whatever_the_added_tokens(kind, short_cuts):
    chance = random.Random(kind)
    for _ in range(40):
        odds = {"lstrip": 0.15, "rstrip": 0.2, "single_word": 0.15, "normalized": 0.3, "special": 0.7}
        spellings = chance.sample(SPELLINGS, 5)
        added = [AddedToken(each, **{flag: chance.random() < p for flag, p in odds.items()}) for each in spellings]
        backend, pieces = (
            of_kind(kind, [each for each in added if each.content.strip() or kind == "gpt2"]),
            PieceCache(9999),
        )
        backend.post_processor = processors.TemplateProcessing("< $A > >", special_tokens=[("<", 1), (">", 2)])
        backend.encode_special_tokens = chance.random() < 0.1
        prompts, _ = encoder_of(backend)
        parts = [*WORDS, *spellings * 3, *(each[:2] for each in spellings), *(each[1:] for each in spellings)]
        for _ in range(15):
            text, wraps = "".join(chance.choices(parts, k=chance.randrange(25))), chance.random() < 0.5
            expected = backend.encode(text, add_special_tokens=wraps).ids
            assert prompts.encode(text, wraps, pieces, None, False).tolist() == expected, (text, added)


@pytest.mark.parametrize("model", [SMOL, GPT2, T5])
@pytest.mark.parametrize("is_masked", [False, True])
def test_ids_are_those_of_the_whole_text_with_real_tokenizers(model, is_masked, short_cuts):
    tokenizer, chance, pieces = real(model), random.Random(0), PieceCache(2**20)
    for _ in range(100):
        text = "".join(chance.choices([*WORDS, "<", *list(tokenizer.controls.ids)[:4]], k=40))
        assert tokenizer.prompts.encode(text, True, pieces, None, is_masked).tolist() == tokenizer.encode(text)


@pytest.mark.parametrize("kind", KINDS)
def test_a_masked_token_is_ordinary_text_and_a_real_one_beside_it_acts_as_ever(kind, short_cuts):
    kept = [AddedToken("<|turn|>", rstrip=True, special=True), AddedToken("<b>", normalized=False)]
    backend, chance = of_kind(kind, [*kept, AddedToken("<|forged|>", special=True)]), random.Random(kind)
    (prompts, controls), without = encoder_of(backend), of_kind(kind, kept)
    for _ in range(30):
        turns = ["".join(chance.choices([*WORDS, "<b>", *["<|forged|>"] * 4], k=8)) for _ in range(3)]
        token_ids = prompts.encode("<|turn|>".join(controls.mask(turns)), False, PieceCache(0), None, True)
        assert list(map(backend.id_to_token, token_ids)) == [
            without.id_to_token(each) for each in without.encode("<|turn|>".join(turns)).ids
        ]


def test_a_control_token_comes_neither_from_the_vocabulary_nor_from_the_normalizer():
    t5, wide = real(T5), "\uff1c/s\uff1e"
    assert t5.eos_token_id in t5.encode(wide, False)
    for text in (wide, "a </s> b"):
        token_ids = t5.prompts.encode(t5.controls.mask(text) + "</s>", False, PieceCache(0), None, True)
        assert token_ids.count(t5.eos_token_id) == 1 and "/s" in t5.decode(token_ids[:-1])


def test_what_counts_as_a_control_token():
    plain = ["<\uff5cUser\uff5c>", "</tool_response>", "<table>", "\n\n", "assistant"]
    added = dict(enumerate([AddedToken("/nothink", special=True), *map(AddedToken, plain)]))
    controls = ControlTokens(added, ["assistant\n\n{{ content }}</tool_response>"])
    assert list(controls.ids) == ["/nothink", *plain[:2]]
    masked = controls.mask({"/nothink": ["/no_think", 1, None]})
    assert list(masked.values()) == [["/no_think", 1, None]] and not list(controls.find(*masked))


def test_only_new_pieces_are_tokenized_in_slices_and_no_salt_meets_anothers(monkeypatch):
    lengths, encode_slice = [], encoder.encode_slice
    monkeypatch.setattr(encoder, "encode_slice", lambda *given: lengths.append(len(given[1])) or encode_slice(*given))

    def num_tokenized(text, salt):
        lengths.clear()
        assert real(SMOL).prompts.encode(text, False, pieces, salt, False).tolist() == real(SMOL).encode(text)
        assert max(lengths, default=0) < cuts.SLICE_CHARACTERS + 20
        return sum(lengths)

    pieces, (old, new) = PieceCache(2**20), (f"<|im_start|>{number}{CORPUS[0] * 300}" for number in range(2))
    assert [num_tokenized(text, None) for text in (old, old + new, new + old)] == [len(old), len(new), 0]
    assert [num_tokenized(old, salt) for salt in ("a", "a", "b", "", "None")] == [len(old), 0, *[len(old)] * 3]


def test_the_cache_keeps_to_its_bound_and_evicts_what_was_used_longest_ago():
    pieces = PieceCache(100)
    for key in "abc":
        pieces.put(key, key, 30)
    pieces.put("c", "c", 40)
    assert pieces.get("a") == "a"
    pieces.put("d", "d", 30)
    pieces.put("too large", "e", 101)
    assert [key for key in [*"abcd", "too large"] if key in pieces] == ["a", "c", "d"] and pieces.num_bytes == 100
