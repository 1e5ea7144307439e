"""The grammar of each dialect, compiled as the ranks do it: what it allows is a valid call, and it allows the usual."""

import json
import random
from functools import cache
from itertools import islice
from tempfile import TemporaryDirectory

import jsonschema
import numpy as np
import pytest
import tokenizers
from llguidance import LLMatcher

from tailrace.engine.executor.structured_output.matcher import _translate, compile_grammar
from tailrace.engine.executor.structured_output.vocabulary import Vocabulary
from tailrace.ipc.generation import Grammar, Sampling
from tailrace.ipc.model import ModelInfo
from tailrace.workers.parsers.constraints import AllowedCalls, constrain
from tailrace.workers.parsers.dialects.table import BARE_CALLS
from tests.workers.parsers.reading import CALLING, every_dialect, every_syntax, named, parse, tools_with

TEXT = {"type": "string"}
HOSE = {"properties": {"name": TEXT, "next": {"$ref": "#/$defs/Hose"}}, "required": ["name"], "type": "object"}
WATER = {
    "type": "object",
    "properties": {
        "bed": {"type": "string", "pattern": "^[a-c][0-9]$"},
        "day": {"type": "string", "format": "date"},
        "gently": {"type": "boolean"},
        "hose": {"$ref": "#/$defs/Hose"},
        "hours": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 23}, "maxItems": 2},
        "mode": {"enum": ["number", "mist", None]},
        "note": {"anyOf": [TEXT, {"type": "null"}]},
        "tag": {"type": "string", "minLength": 1, "maxLength": 3},
    },
    "required": ["bed", "hours"],
    "$defs": {"Hose": HOSE},
}
SCHEMAS = {"water": WATER, "water_all": {"properties": {}}, "log": {"type": "object"}}
GOOD = {"bed": "a1", "day": "2026-03-01", "gently": True, "hose": {"name": "x", "next": {"name": "é"}}, "hours": [6, 7]}
GOOD |= {"mode": "number", "note": 'a <b>\n"c"', "tag": "7"}
BAD = [
    {"hours": []}, {"bed": "d1", "hours": []}, {"bed": "a1", "hours": [24]}, {"bed": "a1", "hours": [1, 2, 3]},
    GOOD | {"day": "today"}, GOOD | {"mode": "jet"}, GOOD | {"tag": "long"}, GOOD | {"hose": {}}, GOOD | {"zeal": 1},
]  # fmt: skip
both_ways = pytest.mark.parametrize("has_tags", [True, False], ids=["tags as tokens", "tags as text"])


@cache
def tokenizer_and_vocabulary(has_tags):
    """Bytes, a few tokens that reach across a tag's edge, and perhaps every dialect's tags."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [("<", "/"), (">", "Ċ"), ('"', ">"), ('"', ":"), ("n", "u"), (")", "]"), ("{", '"'), ("Ċ", "</")]
    pieces = [*alphabet, *map("".join, merges)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tags = {
        tag for each in CALLING for tag in each.markers("tool") if "DSML｜" not in tag[:-5] and tag != "<]minimax[>"
    }
    tokenizer.add_special_tokens(["<eos>", *(sorted(tags) if has_tags else ())])
    with TemporaryDirectory() as folder:
        tokenizer.save(f"{folder}/tokenizer.json")
        sizes = {"vocab_size": tokenizer.get_vocab_size(), "max_model_len": 9, "eos_token_ids": [len(pieces)]}
        return tokenizer, Vocabulary(ModelInfo(folder=folder, tokenizer_folder=folder, **sizes))


class Held:
    """A model that is held to a grammar."""

    def __init__(self, grammar, has_tags=True, in_trial=False):
        self.tokenizer, self.vocabulary = tokenizer_and_vocabulary(has_tags)
        if in_trial:
            self.matcher = compile_grammar(grammar, self.vocabulary)
        else:  # which saves starting a process
            self.matcher = LLMatcher(self.vocabulary.tokenizer, _translate(grammar, self.vocabulary)[1], log_level=0)
        assert not self.matcher.is_error(), self.matcher.get_error()

    def allowed(self, matcher):
        mask = self.vocabulary.mask_of(matcher.compute_bitmask())
        return set(np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist())

    def allows(self, text):
        matcher = self.matcher.deep_copy()
        ids = [*self.tokenizer.encode(text).ids, *self.vocabulary.eos_token_ids]
        return all(
            matcher.compute_bitmask()[token // 8] >> token % 8 & 1 and matcher.consume_token(token) for token in ids
        )

    def babble(self, chance, liked):
        """Random tokens, mostly pieces of `liked`, so that a string comes to its end. None if it takes too long."""
        matcher, ids, liked, wanted = self.matcher.deep_copy(), [], self.tokenizer.encode(liked).ids, []
        while len(ids) < 600:
            allowed = self.allowed(matcher)
            assert not matcher.is_error(), self.tokenizer.decode(ids, False)
            if (eos := self.vocabulary.eos_token_ids[0]) in allowed and (len(allowed) == 1 or chance.random() < 0.5):
                return self.tokenizer.decode(ids, skip_special_tokens=False)
            allowed.discard(eos)
            if not wanted or wanted[0] not in allowed:
                places = [place for place, token in enumerate(liked) if token in allowed]
                start = chance.choice(places) if places and chance.random() < 0.9 else len(liked)
                wanted = liked[start : start + 30] or [chance.choice(sorted(allowed))]
            ids.append(wanted.pop(0))
            matcher.consume_token(ids[-1])
        return None


def grammar_of(syntax, schemas=SCHEMAS, several=True, answer=None, reasoning=None):
    calls = AllowedCalls(syntax, tools_with(**schemas), several, is_forced=answer is None)
    return constrain(Sampling(grammar=answer), reasoning, "", calls=calls).grammar


def written(syntax, *calls):
    """In Python's notation, a dict and a string with a pattern are forced as JSON."""
    return syntax.write(calls).replace(repr(GOOD["note"]), json.dumps(GOOD["note"])).replace("'", '"')


@every_syntax
@both_ways
def test_the_grammar_allows_valid_calls_as_the_template_writes_them_and_no_others(dialect, syntax, has_tags):
    model, one = Held(grammar_of(syntax), has_tags), Held(grammar_of(syntax, several=False), has_tags)

    assert one.allows(written(syntax, ("water", GOOD))) and one.allows(written(syntax, ("log", {"any": 1})))
    assert one.allows(written(syntax, ("water", {"bed": "c9", "hours": [], "mode": None, "note": None})))
    if syntax.separator is not None:
        two = written(syntax, ("water_all", {}), ("water", GOOD))
        assert model.allows(two) and not one.allows(two)
    assert not any(
        model.allows(text)
        for text in ["", "No.", written(syntax, ("sing", {})), written(syntax, ("water_all", {"a": 1}))]
    )
    assert [arguments for arguments in BAD if model.allows(written(syntax, ("water", arguments)))] == []


@every_dialect
@both_ways
def test_whatever_the_grammar_allows_is_read_as_valid_calls(dialect, has_tags):
    syntax, chance = dialect.calls[0], random.Random(0)
    model = Held(grammar_of(syntax), has_tags)
    liked = written(syntax, ("water", GOOD | {"note": "a"})) + written(syntax, ("log", {"a": 1}))
    texts = list(islice(filter(None, (model.babble(chance, liked) for _ in range(50))), 3))
    assert len(texts) == 3
    for text in texts:
        content, _, calls = parse(dialect, [text], tools=tools_with(**SCHEMAS))
        assert calls and not content, text
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), SCHEMAS[name])


@pytest.mark.parametrize("dialect", [*CALLING, BARE_CALLS], ids=lambda dialect: (*dialect.names, "bare")[0])
@both_ways
def test_beside_a_format_the_model_may_call_or_answer(dialect, has_tags):
    syntax, thought = dialect.calls[0], dialect.thought or named("think", "reasoning").thought
    person = {"type": "object", "properties": {"name": TEXT}, "required": ["name"], "additionalProperties": False}
    answer = Grammar("json_schema", json.dumps({"anyOf": [person, {"type": "array", "items": person}]}))
    reasoning = dialect if dialect.thought else named("think", "reasoning")
    model = Held(grammar_of(syntax, answer=answer, reasoning=reasoning), has_tags)
    gap = "" if thought.before_answer else "\n\n"
    assert model.allows(gap + written(syntax, ("water", {"bed": "a1", "hours": []})))
    assert all(model.allows(gap + thought.before_answer + text) for text in ('{"name": "Ada"}', '[{"name": "water"}]'))
    assert not any(model.allows(thought.before_answer + text) for text in ("Ada", '{"name": 1}', "{}"))


@pytest.mark.parametrize(
    "answer",
    [Grammar("regex", "y(es)?"), Grammar("choice", '["yes", "yes!"]'), Grammar("grammar", 'root ::= "y" [a-z]+')],
)
def test_any_kind_of_format_stands_beside_calls(answer):
    syntax = named("hermes").calls[0]
    model = Held(grammar_of(syntax, answer=answer), in_trial=True)
    assert model.allows("yes") and model.allows(syntax.write([("water_all", {})])) and not model.allows("no")


def test_a_required_call_makes_up_no_argument_unless_its_schema_invites_them():
    bed, syntax = {"type": "object", "properties": {"bed": TEXT}}, BARE_CALLS.calls[0]
    plant = {"properties": {"beds": {"type": "array", "items": bed}, "notes": {"type": "object"}}}
    schemas = {"plant": plant, "log": bed | {"additionalProperties": True}, "dig": bed | {"required": ["depth"]}}
    model = Held(grammar_of(syntax, schemas))
    calls = ("plant", {"beds": [{"bed": "a"}], "notes": {"any": 1}}), ("log", {"more": 1}), ("dig", {"depth": 1})
    assert model.allows(syntax.write(calls))
    assert not any(model.allows(syntax.write([("plant", each)])) for each in ({"more": 1}, {"beds": [{"more": 1}]}))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ({"name": "water all"}, "cannot name 'water all'"),
        ({"name": "a", "parameters": {"properties": {"<b>": TEXT}}}, "named '<b>'"),
        ({"name": "a", "strict": True, "parameters": {"properties": {"b": TEXT | {"pattern": "(?=a)"}}}}, "pattern"),
    ],
)
def test_what_a_dialect_cannot_force_is_refused_by_name(function, cause):
    with pytest.raises(ValueError, match=cause):
        constrain(
            Sampling(), None, "", calls=AllowedCalls(named("glm47").calls[0], [{"function": function}], True, True)
        )


def test_a_keyword_that_llguidance_lacks_is_refused_only_for_a_strict_tool(caplog):
    def held(**more):
        parameters = {"properties": {"beds": {"type": "array", "items": TEXT, "uniqueItems": True}}}
        calls = AllowedCalls(
            named("glm47").calls[0], [{"function": {"name": "a", "parameters": parameters} | more}], True, True
        )
        return Held(constrain(Sampling(), None, "", calls=calls).grammar, in_trial=True)

    assert held().allows(named("glm47").calls[0].write([("a", {"beds": ["b"]})]))
    with pytest.raises(ValueError, match=r"strict.*uniqueItems"):
        held(strict=True)
    with pytest.raises(ValueError, match="for the tool 'secret', which is strict"):
        held(
            name="secret", parameters=(unenforceable := {"properties": {"b": TEXT | {"pattern": "(?=a)"}}}), strict=True
        )
    held(name="secret", parameters=unenforceable)
    assert "pattern cannot be enforced" in caplog.text and "secret" not in caplog.text


def tag(begin, end, **content):
    return {
        "begin": begin,
        "content": content or {"type": "json_schema", "json_schema": {"type": "integer"}},
        "end": end,
    }


LISTED = tag("[TOOL_CALLS] [", "]", type="tags_with_separator", tags=[tag("a", ";"), tag("ab", ";")], separator=", ")
TRIGGERED = {
    "type": "triggered_tags",
    "triggers": ["[TOOL_CALLS]", "<f"],
    "tags": [LISTED, tag("<f=a>", ["</f>", "."])],
}
THOUGHT = {"type": "tag"} | tag("", "</tool_call>", type="any_text", excludes=["no"])
LETTER = {"type": "regex", "pattern": "[ab]"}


@pytest.mark.parametrize(
    ("format_", "allowed", "refused"),
    [
        (TRIGGERED, ["", "So <f=a>1. and [TOOL_CALLS] [a1;, ab2;] <g"], ["<f=b>", "[TOOL_CALLS]", "<f=a>1"]),
        (TRIGGERED | {"at_least_one": True}, ["<f=a>1</f> and <f=a>2."], ["", "So <f=a>1."]),
        (TRIGGERED | {"stop_after_first": True}, ["So", "So <f=a>1."], ["<f=a>1. and"]),
        (TRIGGERED | {"at_least_one": True, "stop_after_first": True}, ["<f=a>1."], ["So <f=a>1.", "<f=a>1.."]),
        ({"type": "sequence", "elements": [THOUGHT, LETTER]}, ["a<b</tool_call>a"], ["no</tool_call>a", "ab"]),
        ({"type": "repeat", "content": LETTER, "min": 1, "max": 2}, ["a", "ba"], ["", "aba"]),
        ({"type": "plus", "content": {"type": "token", "token": "a"}}, ["a", "aa"], ["", "b"]),
    ],
)
@both_ways
def test_the_formats_of_structural_tags(format_, allowed, refused, has_tags):
    model = Held(Grammar("structural_tag", json.dumps({"format": format_})), has_tags)
    assert [text for text in allowed + refused if model.allows(text)] == allowed


@pytest.mark.parametrize("dialect", [each for each in CALLING if each.style], ids=lambda dialect: dialect.style)
def test_a_structural_tag_may_ask_for_a_dialects_notation(dialect):
    styled = tag("(", ")", type="json_schema", json_schema=WATER, style=dialect.style)
    asked = Grammar("structural_tag", json.dumps({"format": {"type": "tag"} | styled}))
    model, write = Held(constrain(Sampling(grammar=asked), None, "").grammar), dialect.calls[0].notation.write
    assert model.allows(f"({write(GOOD)})") and not model.allows(f"({write(BAD[0])})")
