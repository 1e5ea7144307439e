"""Speculation and structured output as clients see them."""

import io
import json
from collections import defaultdict
from functools import cache
from typing import Literal
from unittest.mock import patch

import msgpack
import msgspec
import openai
import pydantic
import pytest
import torch
from smg_grpc_proto import vllm_engine_pb2 as pb

from tailrace.engine.executor import startup
from tailrace.engine.executor.spec_decode.drafter import StepCost
from tailrace.ipc.frames import unframe
from tests.engine.executor.rig import start_for, tiny_model, tokenizer
from tests.rig import Rig
from tests.servers import SMALL, serve

PROMPT = "One, two, three."
SAMPLING = {"temperature": 0, "max_tokens": 30}
CHAT = {"messages": [{"role": "user", "content": PROMPT}], "logprobs": True, "top_logprobs": 2, **SAMPLING}
COMPLETION = {"prompt": PROMPT, "logprobs": 1, **SAMPLING}


def inputs(**parameters):
    return {"inputs": PROMPT, "parameters": {"max_new_tokens": 30, "details": True, "do_sample": False, **parameters}}


FORMATS = {
    "completions": ("/v1/completions", COMPLETION | {"return_token_ids": True, "echo": True}, {}),
    "chat": ("/v1/chat/completions", CHAT, {}),
    "native": ("generate", COMPLETION, {}),
    "tgi": ("/", inputs(), {}),
    "lmi, chat": ("/invocations", CHAT, {}),
    "lmi, tgi": ("/invocations", inputs(), {"lmi_dialect": "rolling-batch", "tgi_compat": True}),
    **{
        f"lmi, {dialect}, {name}": ("/invocations", inputs(output_formatter=name), {"lmi_dialect": dialect})
        for dialect in ("rolling-batch", "async")
        for name in ("json", "jsonlines", "sse")
    },
    **{
        f"lmi, {name}": ("/invocations", inputs(output_formatter=name), {})
        for name in ("json_chat", "jsonlines_chat", "sse_chat", "none")
    },
}
OF_THE_REQUEST = {"created", "id"}
IN_EVERY_CHUNK = {"object", "model", "index", "type"}


@cache
def rank(has_drafts):
    """The model drafts for itself, as if that cost nothing."""
    start = start_for(tiny_model(), device="cpu", num_threads=1, speculative=tiny_model() if has_drafts else None)
    with patch.object(startup, "measure_step_cost", side_effect=[StepCost(1, 0.01), StepCost(0, 0)]):
        return startup.load_rank(start, lambda done, total: None)


@torch.inference_mode()
def both_answers(route, body, **settings):
    answers = []
    for ours in (rank(False), rank(True)):
        rig = Rig(rank=lambda executor=ours.executor: executor, capacity=ours.capacity, **settings)
        answers.append(rig.ask(route, body))
        assert answers[-1].error is None
    assert rig.scheduler.totals.accepted_drafts
    return answers


def gathered(answer):
    """What the chunks add up to, field by field, wherever they were cut."""
    if "msgpack" in answer.content_type:
        records = list(msgpack.Unpacker(io.BytesIO(answer.data), strict_map_key=False))
    elif "text/plain" in answer.content_type:
        records = [answer.data.decode()]
    else:
        records = [json.loads(line.removeprefix(b"data:")) for line in answer.data.split(b"\n") if b"{" in line]
    sums = defaultdict(list)

    def add(path, value):
        if isinstance(value, dict):
            for key in value.keys() - IN_EVERY_CHUNK:
                if key not in OF_THE_REQUEST or "token" in path or "tokens" in path:
                    add((*path, key), value[key])
        elif isinstance(value, list):
            for item in value:
                add(path, item)
        elif value not in (None, ""):
            sums[path] += value if isinstance(value, str) else [value]

    add((), records)
    return sums


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_answers_the_same_with_speculation(name, stream):
    route, body, settings = FORMATS[name]
    plain, drafted = map(gathered, both_answers(route, body | {"stream": stream}, **settings))
    assert plain == drafted != {}


def test_a_stop_string_inside_accepted_drafts_cuts_at_the_same_place():
    text = both_answers("/v1/completions", COMPLETION)[0].json()["choices"][0]["text"]
    plain, drafted = both_answers("/v1/completions", COMPLETION | {"stop": text[40:50]})
    assert gathered(plain) == gathered(drafted)
    assert drafted.json()["choices"][0]["stop_reason"] == text[40:50]


@pytest.mark.parametrize("stream", [False, True])
def test_grpc_answers_the_same_with_speculation(stream):
    request = pb.GenerateRequest(text=PROMPT, sampling_params=SAMPLING | {"logprobs": 1}, stream=stream)
    body = msgspec.Raw(msgpack.packb({"protobuf": request.SerializeToString()}))
    completes = []
    for answer in both_answers("_grpc/Generate", body):
        *chunks, last = (pb.GenerateResponse.FromString(message) for message, _ in unframe(answer.data))
        assert [token for each in chunks for token in each.chunk.token_ids] == list(last.complete.output_ids) * stream
        completes.append(last.complete)
    assert completes[0] == completes[1]
    assert len(completes[0].output_logprobs.token_logprobs) == 30


class Country(pydantic.BaseModel):
    capital: str
    continent: Literal["Africa", "Asia", "Europe"]
    has_a_coast: bool


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Paris"]


GREEDY = {"model": SMALL, "temperature": 0, "max_tokens": 80}


@pytest.fixture(scope="module")
def server():
    with serve() as server:
        yield server


@pytest.fixture
def chat(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        yield client.chat.completions


def test_the_openai_client_parses_a_pydantic_model(server, chat):
    messages = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    assert "Paris" in chat.parse(messages=messages, response_format=Country, **GREEDY).choices[0].message.parsed.capital
    assert 0 < server.status()["acceptance_rate"] <= 1


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}], ids=str)
def test_the_openai_client_makes_a_tool_call_and_gets_an_answer_from_its_result(chat, choice):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    asked = GREEDY | {"messages": messages, "tools": [openai.pydantic_function_tool(Place, name="weather")]}
    message = chat.parse(tool_choice=choice, parallel_tool_calls=False, **asked).choices[0].message
    [call] = message.tool_calls
    assert (call.function.name, call.function.parsed_arguments) == ("weather", Place(city="Paris"))
    with chat.stream(tool_choice=choice, parallel_tool_calls=False, **asked) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments

    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees in Paris."}]
    answer = chat.create(**asked | {"max_tokens": 24}, extra_body={"return_token_ids": True})
    assert "It is 17 degrees in Paris." in tokenizer().decode(answer.prompt_token_ids)
    assert "Paris" in answer.choices[0].message.content
    assert not answer.choices[0].message.tool_calls


def test_the_openai_client_is_told_what_is_wrong_with_a_grammar(chat):
    with pytest.raises(openai.BadRequestError, match="unclosed group"):
        chat.create(messages=CHAT["messages"], extra_body={"guided_regex": "("}, **GREEDY)
