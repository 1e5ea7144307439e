import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.workers.text.detokenizer import Detokenizer
from tailrace.workers.text.tokenizer import Tokenizer
from tests.workers.text import vocabularies
from tests.workers.text.vocabularies import SMOL, T5, real, save

quick = settings(derandomize=True, deadline=None, max_examples=120)
TRAINED = ("byte_fallback", "unusual_byte_fallback", "word_piece", "word_suffix")


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    trained = {name: save(getattr(vocabularies, name)(), tmp_path_factory.mktemp(name)) for name in TRAINED}
    return {"byte_level": real(SMOL), "metaspace": real(T5)} | {name: Tokenizer(at) for name, at in trained.items()}


def pieces(tokenizer, prompt_ids, ids, skip=True, keep=()):
    detokenizer = Detokenizer(tokenizer, prompt_ids, skip, keep)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


def added_text(tokenizer, prompt_ids, ids, skip):
    before, after = tokenizer.decode(prompt_ids, skip), tokenizer.decode(prompt_ids + ids, skip)
    assert after.startswith(before)
    return after[len(before) :]


@pytest.mark.parametrize("kind", ["byte_level", "metaspace", "word_piece", "word_suffix"])
@quick
@given(data=st.data(), skip=st.booleans())
def test_any_ids_give_what_decoding_at_once_gives(kinds, kind, data, skip):
    tokenizer = kinds[kind]
    ids = data.draw(st.lists(st.integers(0, 260) | st.integers(0, tokenizer.vocab_size + 9), max_size=30))
    prompt_ids = tokenizer.encode("the beds", add_special_tokens=False)
    assert "".join(pieces(tokenizer, prompt_ids, ids, skip)) == added_text(tokenizer, prompt_ids, ids, skip)


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback", "unusual_byte_fallback"])
@quick
@given(text=st.text(st.sampled_from("the rose,é庭🦉\n"), max_size=20))
def test_valid_text_comes_back_with_no_broken_character(kinds, kind, text):
    tokenizer = kinds[kind]
    prompt_ids, ids = tokenizer.encode("the"), tokenizer.encode(text)
    output = "".join(pieces(tokenizer, prompt_ids, ids))
    assert output == added_text(tokenizer, prompt_ids, ids, True)
    assert "\ufffd" not in output


@quick
@given(data=st.binary(max_size=20))
def test_fallback_bytes_decode_as_utf8_does(kinds, data):
    tokenizer = kinds["byte_fallback"]
    ids = [tokenizer.token_id(f"<0x{byte:02X}>") for byte in data]
    assert "".join(pieces(tokenizer, [], ids)) == data.decode(errors="replace")
    assert b"".join(map(tokenizer.token_bytes, ids)) == data


def test_common_kinds_decode_by_table(kinds):
    by_table = {name for name, tokenizer in kinds.items() if tokenizer.decodes_by_token}
    assert by_table == {"byte_level", "metaspace", "byte_fallback"}


@pytest.mark.parametrize("kind", ["metaspace", "byte_fallback", "word_piece"])
def test_a_word_keeps_its_space_after_the_prompt_and_after_skipped_tokens(kinds, kind):
    tokenizer = kinds[kind]
    word, skipped = tokenizer.encode("the", add_special_tokens=False), [tokenizer.eos_token_id] * 20
    assert "".join(pieces(tokenizer, word + skipped, word + skipped + word)) == " the the"


def test_half_a_character_in_the_prompt_stays_out_of_the_output():
    tokenizer = real(SMOL)
    assert "".join(pieces(tokenizer, tokenizer.encode("🦉")[:-1], tokenizer.encode(" rain"))) == " rain"


def test_a_kept_marker_shows_while_other_special_tokens_are_skipped(kinds):
    tokenizer = kinds["byte_fallback"]
    ids = [tokenizer.token_id("<s>"), tokenizer.token_id("[TOOL_CALLS]")]
    assert "".join(pieces(tokenizer, [], ids, keep=["[TOOL_CALLS]", "[ARGS]"])) == "[TOOL_CALLS]"
    assert "".join(pieces(tokenizer, [], ids)) == ""


@pytest.mark.parametrize("kind", ["byte_fallback", "unusual_byte_fallback"])
def test_a_run_of_invalid_bytes_is_released_as_it_comes_and_never_piles_up(kinds, kind, monkeypatch):
    tokenizer, lengths = kinds[kind], [0]
    decode = tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids: lengths.append(len(ids)) or decode(ids))
    output = pieces(tokenizer, tokenizer.encode("the"), [tokenizer.token_id("<0xF0>"), 1] * 500)
    assert "".join(output) == "\ufffd" * 500
    assert max(map(len, output)) < 4
    assert max(lengths) <= 8
