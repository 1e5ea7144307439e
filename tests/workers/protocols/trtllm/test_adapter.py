import json

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.plugins.trtllm import Fields
from tests.rig import Rig
from tests.tailrace.replays import SENTENCE, THOUGHT, TOOLS, cut

SHARED = {"model": "m", "return_logprobs": True, "stream_options": {"include_usage": True}}
CHAT = {"role": "assistant", "tools": TOOLS, "reasoning_parser": "think", "tool_parser": "hermes", **SHARED}


def records(answer):
    assert answer.error is None, answer.error
    unpacker = msgpack.Unpacker()
    unpacker.feed(answer.data)
    return list(unpacker)


def submit(rig, name, args, **more):
    args_class = "ChatPostprocArgs" if name.startswith("chat") else "CompletionPostprocArgs"
    post = {
        "name": f"{name}_post_processor",
        "args_class": args_class,
        "args": args,
        "sampling_params": {"logprobs": 0},
    }
    body = {"prompt": "Hi", "seed": 0, "logprobs": 0, "stream": name.endswith("stream"), "post_processor": post}
    return rig.submit("generate", body | more)


def results(rig, *asked, **more):
    answer = submit(rig, *asked, **more)
    rig.settle()
    return [record["result"] for record in records(answer) if record["type"] == "postprocessed"]


def streamed(rig, *asked, **more):
    """Each choice's frames, and the usage."""
    *chunks, last = [json.loads(frame[5:]) for frames in results(rig, *asked, **more) for frame in frames]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    assert last["choices"] == []
    return [[choice for choice in choices if choice["index"] == index] for index in range(2)], last["usage"]


def split(text, sizes):
    ids, steps = cut(text, 999)[0], []
    for size in [*sizes, len(ids)]:
        steps, ids = [*steps, ids[:size]], ids[size:]
    return [step for step in steps if step]


SIZES = st.lists(st.integers(1, 6), max_size=30)
ENDINGS = st.sampled_from([{}, {"max_tokens": 4}, {"max_tokens": 30}, {"stop": ["dusk", "owls"]}])


@settings(derandomize=True, deadline=None, max_examples=25)
@given(SIZES, SIZES, ENDINGS)
def test_a_chat_stream_under_any_split_is_the_whole_response(first, second, ending):
    (whole,) = results(Rig([cut(THOUGHT, 1), cut(SENTENCE, 1)]), "chat_response", CHAT, n=2, **ending)
    choices, usage = streamed(Rig([split(THOUGHT, first), split(SENTENCE, second)]), "chat_stream", CHAT, n=2, **ending)
    assert usage == whole["usage"]
    for (role, *frames), expected in zip(choices, whole["choices"], strict=True):
        deltas, message = [frame["delta"] for frame in frames], expected["message"]
        arguments = [call["function"]["arguments"] for delta in deltas for call in delta.get("tool_calls", ())]
        assert role["delta"] == {"role": "assistant"}
        assert "".join(delta["content"] for delta in deltas) == message["content"]
        assert "".join(delta.get("reasoning", "") for delta in deltas) == (message["reasoning"] or "")
        assert "".join(arguments) == "".join(call["function"]["arguments"] for call in message["tool_calls"])
        assert [each for frame in frames for each in frame["logprobs"]["content"]] == expected["logprobs"]["content"]
        assert [frame["finish_reason"] for frame in frames] == [None] * (len(frames) - 1) + [expected["finish_reason"]]


@settings(derandomize=True, deadline=None, max_examples=15)
@given(SIZES, ENDINGS)
def test_a_completion_stream_under_any_split_is_the_whole_response(sizes, ending):
    args = SHARED | {"echo": True, "prompt": "Hi"}
    (whole,) = results(Rig([cut(SENTENCE, 1)]), "completion_response", args, n=2, **ending)
    choices, usage = streamed(Rig([split(SENTENCE, sizes)]), "completion_stream", args, n=2, **ending)
    assert usage == whole["usage"]
    for frames, expected in zip(choices, whole["choices"], strict=True):
        assert "".join(frame["text"] for frame in frames) == expected["text"]
        assert [each for frame in frames for each in frame["logprobs"]["tokens"]] == expected["logprobs"]["tokens"]
        assert frames[-1]["stop_reason"] == expected["stop_reason"]


def test_a_named_tool_takes_the_text_as_its_arguments():
    args = CHAT | {"tool_choice": {"type": "function", "function": {"name": "find"}}}
    (whole,) = results(Rig([cut('{"a": 1}', 2)]), "chat_response", args)
    assert whole["choices"][0]["message"]["tool_calls"][0]["function"] == {"name": "find", "arguments": '{"a": 1}'}


@pytest.mark.parametrize("size", [1, 3, 99])
def test_a_named_tool_is_opened_once_whoever_makes_the_call(size):
    named = {"type": "function", "function": {"name": "find"}}
    forced = {"prompt": None, "messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS, "tool_choice": named}
    for text, more in (('{"a": 1}', {}), ('{"name": "find", "arguments": {"a": 1}}', forced)):
        (frames, _), _ = streamed(Rig([cut(text, size)]), "chat_stream", CHAT | {"tool_choice": named}, **more)
        calls = [call["function"] for frame in frames for call in frame["delta"].get("tool_calls", ())]
        assert [call["name"] for call in calls if "name" in call] == ["find"]
        assert "".join(call["arguments"] for call in calls) == '{"a": 1}'


def test_the_arguments_tools_are_parsed_in_a_chat_that_has_a_reasoning_parser():
    rig, chat = Rig([cut(THOUGHT, 2)], reasoning_parser="think"), [{"role": "user", "content": "Hi"}]
    (whole,) = results(rig, "chat_response", CHAT, prompt=None, messages=chat)
    message = whole["choices"][0]["message"]
    assert (message["reasoning"], message["content"], len(message["tool_calls"])) == ("Look it up.", "Sure.", 1)


def test_a_response_can_be_edited_by_its_attributes():
    response = Fields(model="m", choices=[{"message": {"content": "a"}}])
    choices = response.choices
    response.model, response.choices[0].message.content = "other", "b"
    choices.append({})
    assert response.model_dump() == {"model": "other", "choices": [{"message": {"content": "b"}}, {}]}


def test_chunks_do_not_grow_and_survive_a_workers_death():
    rig = Rig([cut(" on" * 400, 1)], workers=1)
    answer = submit(rig, "chat_stream", CHAT)
    rig.run_until(lambda: len(answer.chunks) > 100)
    rig.kill_worker(next(iter(rig.workers)))
    rig.add_worker()
    rig.settle()
    assert len(answer.chunks) == 402 and len(set(answer.chunks[2:-1])) == 1


@pytest.mark.parametrize(
    ("post", "message"),
    [
        ({"name": "os:system"}, "no post-processor is named"),
        ({"name": "ChatPostprocArgs"}, "no post-processor is named"),
        ({"name": "chat_stream_post_processor", "args_class": "dict"}, "no subclass of PostprocArgs"),
        ({"name": "chat_stream_post_processor", "args_class": "ChatPostprocArgs"}, "lack `role`"),
    ],
)
def test_only_registered_names_are_taken(post, message):
    error = Rig().ask("generate", {"prompt": "Hi", "post_processor": post}).error
    assert error.status == 400 and message in error.message
