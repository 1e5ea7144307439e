"""A random model is the hardest case: whatever is right in its output, the grammar put there."""

import json
import re
import select
import shutil
from functools import cache
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer

from tailrace.engine.executor.structured_output import budget
from tailrace.engine.executor.structured_output.compiler import Compiler
from tailrace.engine.executor.structured_output.matcher import MAX_GRAMMAR_BYTES
from tailrace.ipc.generation import Grammar, Thinking
from tailrace.ipc.plans import CompileGrammar
from tests.engine.executor.rig import EOS, Engine, encode, tiny_model

SCHEMA = {
    "type": "object",
    "properties": {"given_name": {"type": "string", "maxLength": 9}, "is_a_member": {"type": "boolean"}},
    "required": ["given_name", "is_a_member"],
    "additionalProperties": False,
}
PERSON = Grammar("json_schema", json.dumps(SCHEMA))
YES_OR_NO = Grammar("choice", '["yes", "no"]')


@cache
def engine():
    return Engine(tiny_model())


def chain_of_rules(name, count):
    rules = "".join(f'{name}{i}:{name}{i + 1} "a"\n' for i in range(count))
    return f'start: {name}0\n{rules}{name}{count}: "b"'


def favour(*texts):
    """Settings under which the model says each token of these once, in order, where it may."""
    token_ids = [token for text in texts for token in encode(text)]
    return {"logit_bias": {token: 90.0 - 9 * i for i, token in enumerate(token_ids)}, "presence_penalty": 200.0}


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        (PERSON, r'\{"given_name": ".*", "is_a_member": (true|false)\}'),
        (Grammar("regex", r"[A-F]{3}-\d{2}"), r"[A-F]{3}-[0-9]{2}"),
        (Grammar("choice", r'["süß 🙂", "a\"b"]'), 'süß 🙂|a"b'),
        (Grammar("grammar", 'start: "SELECT " ("a" | "b")'), "SELECT [ab]"),
        (Grammar("grammar", 'root ::= "(" [x-z] ")"'), r"\([x-z]\)"),
    ],
)
def test_the_output_follows_the_grammar_and_ends(grammar, pattern):
    for output in engine().together([("Hi", {"grammar": grammar, "n": 3, "max_tokens": 80})])[0]:
        assert re.fullmatch(pattern, output.text, re.DOTALL), output
        assert output.token_ids[-1] == EOS


TAG = {"begin": "@@call ", "end": "!"}
CONSTANT = {"const": {"a": 1}}


@pytest.mark.parametrize(
    "spec",
    [
        {"structures": [TAG | {"schema": CONSTANT}], "triggers": ["@@"]},
        {
            "type": "structural_tag",
            "format": {
                "type": "triggered_tags",
                "triggers": ["@@"],
                "tags": [TAG | {"content": {"type": "json_schema", "json_schema": CONSTANT}}],
            },
        },
    ],
)
def test_a_trigger_starts_its_tag_in_free_text(spec):
    output = engine().generate("Hi", grammar=Grammar("structural_tag", json.dumps(spec)), **favour("So", "@@"))
    assert output.text.startswith('So@@call {"a": 1}!')


@pytest.mark.parametrize(
    ("kind", "text", "fault"),
    [
        ("json_schema", "{", "JSON schema cannot be used: EOF"),
        ("json_schema", '{"type": "colour"}', "colour"),
        ("json_schema", '{"type": "string", "pattern": "(?=a)("}', "regex parse error"),
        ("json_schema", '{"$ref": "#"}', "no text can complete it"),
        ("json_schema", json.dumps({"const": "x" * MAX_GRAMMAR_BYTES}), "the limit is 262,144"),
        ("regex", "(", "unclosed group"),
        ("regex", "(" * 9000, "regex cannot be used"),
        ("choice", "[]", "empty"),
        ("choice", "[1]", "Expected `str`"),
        ("grammar", "start: missing", "missing"),
        ("grammar", "root ::= " + "(" * 9000, "grammar cannot be used"),
        ("grammar", chain_of_rules("r", 14_000), "too complex"),
        ("grammar", chain_of_rules("R", 14_000), "too complex"),
        ("structural_tag", '{"structures": [{"begin": "<a>", "end": ""}], "triggers": ["<b"]}', "no trigger"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_grammar_is_answered_with_its_fault(kind, text, fault):
    error = engine().generate("Hi", grammar=Grammar(kind, text)).error
    assert fault in error
    assert len(error) < 2000


def test_a_grammar_survives_drafts_preemption_overlap_and_a_crash():
    thinking = Thinking("<think>", "</think>", is_open=True, max_tokens=3)
    sampling = {"grammar": PERSON, "max_tokens": 60, "logprobs": 1}
    requests = [("Hello there " * 4, sampling | {"seed": i, "thinking": thinking if i % 2 else None}) for i in range(4)]
    wanted = Engine(tiny_model(), async_scheduling=True).together(requests)
    squeezed = Engine(tiny_model(), speculative="ngram", kv_cache_tokens=96)
    outputs = [squeezed.submit(prompt, **each) for prompt, each in requests]
    squeezed.run(16)
    squeezed.replace_rank()
    squeezed.run()
    assert outputs == wanted
    assert squeezed.totals.preemptions


def test_a_grammar_that_is_slow_to_follow_fails_alone(monkeypatch):
    monkeypatch.setattr(budget, "_SECONDS_A_TOKEN", 0)
    monkeypatch.setattr(budget, "_RESERVE_SECONDS", 0.3)
    ambiguous = Grammar("grammar", "start: text\ntext: text text | /[a-z ]/")
    slow = {"grammar": ambiguous, "n": 8, "max_tokens": 200, "min_tokens": 200}
    [[failed, *_], [other]] = engine().together([("Hi", slow), ("Hi", {"grammar": PERSON, "max_tokens": 80})])
    assert "too complex: following it takes over" in failed.error
    assert json.loads(other.text).keys() == SCHEMA["properties"].keys()


def test_tokens_earn_a_grammar_its_time_but_it_cannot_save_up(monkeypatch):
    def lasts(costs):
        ours = budget.Budget()
        for seconds in costs:
            monkeypatch.setattr(budget, "time", SimpleNamespace(thread_time=iter([0, seconds]).__next__))
            ours.start()
            ours.stop(1)
        return not ours.is_spent

    assert lasts([0.9] + [0.02] * 1000)
    assert not lasts([0] * 1000 + [0.1] * 20 + [0] * 1000)


def test_with_eos_ignored_a_finished_grammar_allows_nothing_else():
    output = engine().generate("Hi", grammar=Grammar("choice", '["yes"]'), ignore_eos=True, max_tokens=6)
    assert (output.token_ids, output.error) == (encode("yes") + [EOS] * 5, None)


def test_a_tokenizer_may_list_a_token_that_the_model_lacks(tmp_path):
    shutil.copytree(tiny_model(), tmp_path, dirs_exist_ok=True)
    larger = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    larger.add_special_tokens(["<picture>"])
    larger.save(str(tmp_path / "tokenizer.json"))
    grammars = [YES_OR_NO, Grammar("grammar", 'start: "one two three" <picture>')]
    [[good], [stuck]] = Engine(str(tmp_path)).together([("Hi", {"grammar": grammar}) for grammar in grammars])
    assert good.text in ("yes", "no")
    assert "no token is left" in stuck.error


def test_forced_tokens_are_drafted():
    text = "The one and only sentence that this grammar allows."
    before = engine().totals.accepted_drafts
    assert engine().generate("Hi", grammar=Grammar("choice", json.dumps([text]))).text == text
    assert engine().totals.accepted_drafts - before >= len(encode(text)) - 2


@pytest.mark.parametrize("grammar", [None, YES_OR_NO])
@pytest.mark.parametrize("most", [0, 3])
def test_thinking_is_closed_at_its_budget(grammar, most):
    output = engine().generate("Hi", grammar=grammar, thinking=Thinking("<think>", "</think>", True, most))
    closing = encode("</think>")
    assert output.token_ids[most : most + len(closing)] == closing
    assert (output.text.partition("</think>")[2] in ("yes", "no")) == bool(grammar)


def test_the_grammar_starts_when_the_model_stops_thinking():
    thinking = Thinking("<think>", "[done]", is_open=False)
    output = engine().generate(
        "Hi", grammar=YES_OR_NO, thinking=thinking, **favour("<", " well", "[", "done", "].", "]")
    )
    assert re.fullmatch(r"<think> well\[done\](yes|no)", output.text)


def test_the_tags_of_thinking_may_be_special_tokens():
    thinking = Thinking("<repo_name>", "<file_sep>", is_open=False, max_tokens=2)
    output = engine().generate("Hi", grammar=YES_OR_NO, thinking=thinking, **favour("<repo_name>", " well", " then"))
    assert output.token_ids[:4] == encode("<repo_name> well then<file_sep>")
    assert output.text in (" well thenyes", " well thenno")


def test_a_model_may_answer_without_thinking():
    thinking = Thinking("<think>", "</think>", is_open=False)
    assert engine().generate("Hi", grammar=YES_OR_NO, thinking=thinking, **favour("no")).text == "no"
    tag = Grammar("choice", '["<b>"]')
    assert engine().generate("Hi", grammar=tag, thinking=thinking, **favour("<", "b")).text == "<b>"


def test_the_compiler_answers_every_order_that_stands():
    constraints = engine().rank.constraints
    compiler, answers = Compiler(constraints), {}
    orders = {-1: YES_OR_NO, -2: Grammar("regex", "("), -3: PERSON, -4: PERSON}
    for request_id, grammar in orders.items():
        compiler.accept(CompileGrammar(request_id, grammar))
    compiler.accept(CompileGrammar(-3, None))
    while len(answers) < 3:
        assert select.select([compiler], [], [], 60)[0]
        answers |= dict(compiler.finished())
    assert answers.keys() == {-1, -2, -4}
    assert (answers[-4], "unclosed group" in answers[-2]) == (None, True)
    assert {key for key in constraints.grammars if key < 0} == {key for key, error in answers.items() if not error}
