import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailrace.engine.replay.player import Player
from tailrace.ipc.event_log import Events, Failed
from tailrace.ipc.generation import Failure, Logprob
from tests.rig import Rig
from tests.servers import SMALL
from tests.workers.protocols.cases import (
    INVOCATIONS,
    MESSAGES,
    SENTENCE,
    cuts,
    invoke,
    lines,
    quickly,
    steps_of,
    texts,
    tokenizer,
    trace_of,
)

MODES = {"rolling": {}, "tgi": {"tgi_compat": True}, "async": {"lmi_dialect": "async"}}


class Scoring(Player):
    """Notes what it is asked for, and gives each token a logprob of -1."""

    def __init__(self, trace):
        super().__init__(trace, tokenizer().eos_token_id)
        self.asked = []

    def run(self, plan):
        self.asked += [new.sampling for new in plan.started]
        result = super().run(plan)
        for scores in result.logprobs.values():
            scores[:] = [Logprob(-1.0, 1, each.top_ids, each.top_logprobs) for each in scores]
        return result


@pytest.mark.parametrize("mode", MODES)
@quickly
@given(texts, cuts, st.integers(0, 14), st.sampled_from([[], ["dusk"], ["s\n"], ["🦉", "owls"]]))
def test_every_format_gives_the_same_bytes_under_any_split_and_ends_once(mode, text, at, limit, stop):
    answers = []
    for steps in (steps_of(text), steps_of(text, at)):
        rig = Rig([steps], **MODES[mode])
        asked = {"max_new_tokens": limit, "stop_sequences": stop, "details": True}
        names = ("json", "jsonlines", "sse", "none")
        answers.append({(n, s): invoke(rig, s, output_formatter=n, **asked) for n in names for s in (False, True)})
    assert {key: each.data for key, each in answers[0].items()} == {key: each.data for key, each in answers[1].items()}
    answer = answers[1]
    whole = answer["json", False].json()
    whole = whole[0] if mode == "tgi" else whole
    assert answer["none", True].data.decode() == whole["generated_text"]
    for name in ("jsonlines", "sse"):
        *running, last = records = lines(answer[name, True])
        assert answer[name, False].data == answer[name, True].data
        assert all(record.get("generated_text") is None for record in running)
        assert last["generated_text"] == whole["generated_text"] == "".join(r["token"]["text"] for r in records)
        assert [record["token"] for record in records] == whole["details"]["tokens"]


def test_the_default_formats():
    rig = Rig([steps_of(" owl")])
    [[owl], [eos]] = steps_of(" owl")
    whole, stream = invoke(rig), invoke(rig, True, details=True)
    assert (whole.content_type, whole.json()) == ("application/json", {"generated_text": " owl"})
    assert stream.content_type == "application/jsonlines"
    assert lines(stream) == [
        {"token": {"id": owl, "text": " owl", "log_prob": 0.0}},
        {
            "token": {"id": eos, "text": "", "log_prob": 0.0, "special_token": True},
            "generated_text": " owl",
            "details": {"finish_reason": "eos_token", "generated_tokens": 2, "inputs": "Hi"},
        },
    ]
    assert "🦉".encode() in invoke(Rig(trace_of())).data


@pytest.mark.parametrize(
    ("asked", "text", "reason"),
    [
        ({"max_new_tokens": 2}, " Owls", "length"),
        ({"max_new_tokens": 0}, "", "length"),
        ({"stop_sequences": ["at du"]}, " Owls 🦉 hunt ", "stop_sequence"),
        ({"return_full_text": True}, "Hi" + SENTENCE, "eos_token"),
    ],
)
def test_endings(asked, text, reason):
    whole = invoke(Rig(trace_of()), seed=2, details=True, **asked).json()
    assert (whole["generated_text"], whole["details"]["finish_reason"]) == (text, reason)


def test_prefill_and_top_tokens():
    parameters = {"details": True, "decoder_input_details": True, "top_n_tokens": 1, "seed": 1}
    body = {"inputs": "Where do owls hunt?", "parameters": parameters}
    details = Rig(trace_of()).ask(INVOCATIONS, body).json()["details"]
    assert "".join(token["text"] for token in details["prefill"]) == body["inputs"]
    assert [token["log_prob"] for token in details["prefill"][:2]] == [None, 0.0]
    assert [[each["id"] for each in top] for top in details["top_tokens"]] == [[t["id"]] for t in details["tokens"]]


@pytest.mark.parametrize(("asked", "others"), [({"best_of": 3}, 2), ({"n": 3}, 2), ({"best_of": 3, "n": 2}, 1)])
def test_the_likeliest_sequence_comes_first(asked, others):
    trace = [steps_of(" a b c"), steps_of(" a"), steps_of(" a b", ())]
    whole = invoke(Rig(rank=lambda: Scoring(trace)), do_sample=True, **asked).json()
    assert whole["generated_text"] == " a"
    rest = whole["details"]["best_of_sequences"]
    assert [each["generated_text"] for each in rest] == [" a b", " a b c"][:others]
    assert set(rest[0]) == {"finish_reason", "generated_tokens", "tokens", "generated_text"}


def test_tgi_mode():
    rig = Rig(trace_of(), tgi_compat=True)
    [whole], stream = invoke(rig).json(), invoke(rig, True)
    assert whole["details"]["tokens"][-1] == {"id": 2, "text": "", "logprob": 0.0, "special": True}
    assert stream.content_type == "text/event-stream"
    assert stream.events()[-1]["details"]["finish_reason"] == "eos_token"
    assert invoke(rig, details=False).json() == [{"generated_text": SENTENCE}]


def test_async_mode():
    rig = Rig(trace_of(), lmi_dialect="async")
    parameters = {"details": True, "decoder_input_details": True, "stop": ["dusk"], "seed": 1}
    details = rig.ask(INVOCATIONS, {"inputs": "A B C", "parameters": parameters}).json()["details"]
    assert (details["finish_reason"], details["seed"]) == ("dusk", 1)
    assert [token["text"] for token in details["prefill"]] == [" B", " C"]
    assert invoke(rig, details=True).json()["details"]["finish_reason"] is None
    records = lines(invoke(rig, True, details=True, top_n_tokens=2, max_new_tokens=2))
    assert {key: records[0][key] for key in ("generated_text", "details")} == {"generated_text": None, "details": None}
    ending = {"finish_reason": "length", "seed": 0, "generated_tokens": 2, "input_length": 1}
    assert {r["index"]: r["details"] for r in records if r["generated_text"]} == {0: ending, 1: ending}


@pytest.mark.parametrize(
    ("mode", "asked", "expected"),
    [
        ("rolling", {}, {"temperature": 0, "max_tokens": 30}),
        ("rolling", {"temperature": 0.5, "top_k": -1}, {"temperature": 0.5, "top_k": 0}),
        ("rolling", {"do_sample": True, "min_length": 2}, {"temperature": 1, "top_p": 1, "min_tokens": 2}),
        ("rolling", {"do_sample": False, "temperature": 0.5}, {"temperature": 0}),
        ("rolling", {"ignore_eos_token": True, "watermark": True, "top_p": None}, {"ignore_eos": True}),
        ("async", {}, {"temperature": 1, "max_tokens": 30}),
        ("async", {"do_sample": False, "max_tokens": 4}, {"temperature": 0, "max_tokens": 4}),
    ],
)
def test_sampling_parameters(mode, asked, expected):
    rig = Rig(rank=lambda: Scoring(trace_of()), **MODES[mode])
    rig.ask(INVOCATIONS, {"inputs": "Hi", "parameters": asked}).json()
    assert {name: getattr(rig.rank.asked[0], name) for name in expected} == expected


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "not valid JSON"),
        ({}, "inputs, messages and prompt"),
        ({"inputs": ""}, "inputs"),
        ({"inputs": ["a"]}, "inputs"),
        ({"inputs": "a " * 9000}, "context"),
        ({"inputs": "a", "parameters": []}, "parameters"),
        ({"inputs": "a", "parameters": {"max_new_tokens": -2}}, "max_new_tokens"),
        ({"inputs": "a", "parameters": {"max_new_tokens": "x"}}, "max_new_tokens"),
        ({"inputs": "a", "parameters": {"num_beams": 2}}, "num_beams"),
        ({"inputs": "a", "parameters": {"best_of": 2}, "stream": True}, "best_of"),
        ({"inputs": "a", "parameters": {"output_formatter": "json:dumps"}}, "jsonlines"),
        ({"inputs": "a", "adapters": "mine"}, "adapters"),
    ],
)
def test_bad_input_is_a_424_that_names_the_cause(body, cause):
    answer = Rig().ask(INVOCATIONS, body)
    error = json.loads(answer.data)
    assert answer.status == error.pop("code") == 424
    assert error["error"].startswith("Input Parsing failed. ") and cause in error.pop("error") and not error


def test_only_the_top_level_stream_counts():
    answer = Rig(trace_of()).ask(INVOCATIONS, {"inputs": "Hi", "parameters": {"stream": True}})
    assert answer.json() == {"generated_text": SENTENCE}


@pytest.mark.parametrize(("name", "status"), [(SMALL, 200), (f"{SMALL}/1", 200), ("other", 404)])
def test_the_model_in_the_path(name, status):
    answer = Rig().ask(INVOCATIONS, {"inputs": "Hi"}, {"model": name})
    assert answer.status == json.loads(answer.data).get("code", 200) == status


@pytest.mark.parametrize("mode", ["rolling", "async"])
def test_the_body_picks_the_schema(mode):
    rig = Rig(trace_of(), **MODES[mode])
    assert rig.ask(INVOCATIONS, {"messages": MESSAGES}).json()["choices"][0]["message"]["content"] == SENTENCE
    assert rig.ask(INVOCATIONS, {"prompt": "Hi", "max_tokens": 99}).json()["choices"][0]["text"] == SENTENCE
    stream = rig.ask(INVOCATIONS, {"messages": MESSAGES, "stream": True})
    assert stream.content_type == "application/jsonlines" and b"data:" not in stream.data
    assert "".join(line["choices"][0]["delta"].get("content", "") for line in lines(stream)) == SENTENCE
    events = rig.ask(INVOCATIONS, {"messages": MESSAGES, "stream": True, "output_formatter": "sse_chat"}).events()
    assert events.index("[DONE]") == len(events) - 1


@pytest.mark.parametrize("seed", range(3))
def test_the_chat_formats_end_once(seed):
    rig = Rig(trace_of())
    whole = invoke(rig, seed=seed, output_formatter="json_chat").json()
    assert whole["choices"][0]["message"]["content"] == SENTENCE
    *chunks, done = invoke(rig, True, seed=seed, output_formatter="sse_chat").events()
    assert done == "[DONE]"
    for records in (chunks, lines(invoke(rig, True, seed=seed, output_formatter="jsonlines_chat"))):
        assert [c["finish_reason"] for r in records for c in r["choices"] if c["finish_reason"]] == ["stop"]
        assert "".join(record["choices"][0]["delta"].get("content", "") for record in records) == SENTENCE


@pytest.mark.parametrize("stream", [False, True])
def test_an_engine_failure_ends_the_response_in_its_own_format(stream):
    rig = Rig([steps_of(" owl" * 200)])
    answer = rig.submit(INVOCATIONS, {"inputs": "Hi", "parameters": {"max_new_tokens": 999}, "stream": stream})
    [worker] = rig.workers.values()
    rig.run_until(lambda: len(answer.chunks) > 3 if stream else worker._responses)
    worker.handle(Events([Failed(next(iter(worker._responses)), Failure(503, "the ranks are gone"))]))
    rig.settle()
    *running, last = lines(answer)
    assert (last["details"], last["code"], last["error"]) == ({"finish_reason": "error"}, 503, "the ranks are gone")
    if stream:
        assert (last["token"]["id"], last["generated_text"]) == (-1, " owl" * len(running))
    else:
        assert (answer.status, last["generated_text"]) == (503, None)


@pytest.mark.parametrize("flags", [{"output_formatter": "3p"}, {"tgi_compat": True, "lmi_dialect": "async"}])
def test_settings_that_cannot_be_honoured_stop_the_launch(flags):
    with pytest.raises(ValueError, match=r"3p|tgi-compat"):
        Rig(**flags)


def test_bare_text_is_refused_for_several_sequences():
    body = {"prompt": ["Hi", "Ho"], "output_formatter": "none"}
    error = Rig([steps_of(SENTENCE)]).ask(INVOCATIONS, body).error
    assert error.status == 400 and "one sequence" in error.message
