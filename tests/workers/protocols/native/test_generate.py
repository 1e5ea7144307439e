import pytest

from tests.rig import Rig
from tests.tailrace.replays import SENTENCE, cut
from tests.workers.protocols.trtllm.test_adapter import records


def test_a_whole_response_has_one_delta_a_choice():
    body = {"prompt": "Hi", "stream": False, "n": 2, "logprobs": 0, "prompt_logprobs": 0}
    start, *deltas, usage = records(Rig([cut(SENTENCE, 2)]).ask("generate", body))
    assert [(delta["index"], delta["text"]) for delta in deltas] == [(0, SENTENCE), (1, SENTENCE)]
    assert all(len(delta["logprobs"]) == len(delta["token_ids"]) for delta in deltas)
    assert len(deltas[0]["prompt_logprobs"]) == len(start["prompt_token_ids"]) - 1
    assert usage["completion_tokens"] == 2 * len(deltas[0]["token_ids"])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "either prompt or messages"),
        ({"prompt": "a", "messages": []}, "either prompt or messages"),
        ({"prompt": "a", "max_token": 1}, "unknown field `max_token`"),
        ({"prompt": "a", "tools": []}, "unknown field `tools`"),
        ({"prompt": "a", "echo": True}, "unknown field `echo`"),
        ({"prompt": ["a"]}, "prompt"),
        ({"prompt": []}, "empty"),
        ({"prompt": "a", "stream_interval": 0}, "stream_interval"),
        ({"prompt": "a", "grammar": {"kind": "choice", "text": "{"}}, "grammar"),
    ],
)
def test_bad_bodies_are_refused_with_their_cause(body, message):
    error = Rig().ask("generate", body).error
    assert error.status == 400 and message in error.message
