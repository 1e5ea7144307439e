import json
import math
from pathlib import Path

import pytest

from tailrace.engine.replay.player import Player
from tailrace.ipc.generation import Logprob
from tailrace.plugins.parser import Content, Parser
from tests.rig import Rig
from tests.workers.protocols.openai.answers import CHAT, COMPLETIONS, HELLO, PARSERS, ask, body_for, saying, steps_of
from tests.workers.text.vocabularies import SMOL, real


def test_logprob_bytes_rebuild_split_characters():
    [choice], _ = ask(saying("an 🦉 庭"), CHAT, logprobs=True, top_logprobs=1)
    entries = choice["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == "an 🦉 庭<|im_end|>"
    assert all(entry["top_logprobs"][0]["bytes"] == entry["bytes"] for entry in entries)


@pytest.mark.parametrize("score", [-math.inf, math.inf, math.nan])
@pytest.mark.parametrize(
    ("route", "fields"), [(CHAT, {"logprobs": True, "top_logprobs": 1}), (COMPLETIONS, {"logprobs": 1})]
)
def test_logprobs_are_always_finite_numbers(score, route, fields):
    class Scoring(Player):
        def run(self, plan):
            result = super().run(plan)
            result.logprobs.update({row: [Logprob(score, 1, [7], [score])] for row in result.logprobs})
            return result

    [choice], _ = ask(Rig(rank=lambda: Scoring([steps_of("owl")], 2)), route, max_tokens=1, **fields)
    if route == CHAT:
        [entry] = choice["logprobs"]["content"]
        scores = [entry["logprob"], entry["top_logprobs"][0]["logprob"]]
    else:
        scores = [*choice["logprobs"]["token_logprobs"], *choice["logprobs"]["top_logprobs"][0].values()]
    assert all(map(math.isfinite, scores))


def test_echo_with_logprobs_sends_each_prompt_once_and_scores_all_but_its_first_token():
    rig = saying(" at dusk")
    choices, usage = ask(rig, COMPLETIONS, prompt=["An owl 🦉", "Bats"], n=2, echo=True, logprobs=1, max_tokens=2)
    assert [choice["text"] for choice in choices] == ["An owl 🦉 at dusk"] * 2 + ["Bats at dusk"] * 2
    assert usage["prompt_tokens"] == len(real(SMOL).encode("An owl 🦉") + real(SMOL).encode("Bats"))
    assert choices[0]["logprobs"] == choices[1]["logprobs"]
    logprobs = choices[0]["logprobs"]
    assert logprobs["tokens"] == ["An", " owl", "bytes:\\x20\\xf0\\x9f", "bytes:\\xa6", "bytes:\\x89", " at", " dusk"]
    assert logprobs["text_offset"] == [0, 2, 6, 8, 8, 8, 11]
    assert logprobs["token_logprobs"] == [None] + [0.0] * 6
    assert logprobs["top_logprobs"][:2] == [None, {" owl": 0.0}]


@pytest.mark.parametrize("text", ["An", "An owl"])
def test_a_prompt_of_ids_is_scored_without_generating(text):
    ids = real(SMOL).encode(text)
    [choice], _ = ask(saying("no"), COMPLETIONS, prompt=[ids], echo=True, logprobs=0, max_tokens=0)
    assert (choice["text"], choice["logprobs"]["token_logprobs"]) == (text, [None, 0.0][: len(ids)])


def test_prompt_logprobs_come_in_vllms_form():
    owl = real(SMOL).encode(" owl")[0]
    [choice] = saying("no").ask(COMPLETIONS, {"prompt": "An owl", "prompt_logprobs": 1}).json()["choices"]
    assert choice["prompt_logprobs"] == [None, {str(owl): {"logprob": 0.0, "rank": 1, "decoded_token": " owl"}}]


def test_token_ids_come_under_vllms_and_fastdeploys_names():
    rig, text = saying("<think>a</think>b", **PARSERS), real(SMOL).render_chat(HELLO)
    ids, prompt_ids = [*real(SMOL).encode("<think>a</think>b"), 2], real(SMOL).encode(text)
    whole = rig.ask(CHAT, body_for(CHAT, return_token_ids=True)).json()
    message = whole["choices"][0]["message"]
    assert whole["choices"][0]["token_ids"] == message["completion_token_ids"] == ids
    assert whole["prompt_token_ids"] == message["prompt_token_ids"] == prompt_ids
    assert (message["prompt_tokens"], message["completion_tokens"]) == (text, "<think>a</think>b")
    chunks = rig.ask(CHAT, body_for(CHAT, return_token_ids=True, stream=True)).events()[:-1]
    assert ["prompt_tokens" in chunk["choices"][0]["delta"] for chunk in chunks] == [True] + [False] * len(ids)


def test_cached_tokens_are_counted_and_a_salt_keeps_them_apart():
    rig = saying("yes")

    def cached(**fields):
        usage = rig.ask(COMPLETIONS, {"prompt": list(range(100, 140)), **fields}).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached(), cached(cache_salt="mine")] == [0, 32, 0]


def test_reasoning_that_the_template_opens_and_that_a_request_hides():
    rig = saying("Dry.</think>Water.", chat_template="{{ messages[0].content }}<think>\n")
    assert [(c["reasoning"], c["text"]) for c in ask(rig, CHAT)[0]] == [("Dry.", "Water.")]
    assert [(c["reasoning"], c["text"]) for c in ask(rig, CHAT, include_reasoning=False)[0]] == [("", "Water.")]


def test_a_users_parser_sees_its_special_marker_and_its_failure_is_an_error_event():
    class Fragile(Parser):
        name, kind, markers = "fragile", "reasoning", ("<file_sep>",)

        def feed(self, text):
            assert text != " boom", "it broke"
            return [Content(text)]

    rig = saying("a<filename><file_sep>", "a boom", plugins=[Fragile], reasoning_parser="fragile")
    *_, last = rig.ask(CHAT, body_for(CHAT, seed=1, stream=True)).events()
    assert (last["error"]["code"], last["error"]["type"]) == (500, "server_error")
    assert "it broke" in last["error"]["message"]
    assert ask(rig, CHAT)[0][0]["text"] == "a<file_sep>"


def test_text_that_looks_like_the_frames_own_placeholder_is_just_text():
    rig = saying("TEXT TEXT %d")
    rig.settings.served_model_name.append("TEXT")
    chunks = rig.ask(COMPLETIONS, body_for(COMPLETIONS, model="TEXT", stream=True)).events()[:-1]
    assert {chunk["model"] for chunk in chunks} == {"TEXT"}
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "TEXT TEXT %d"


def test_tokenize_and_detokenize_agree_with_generation():
    rig = saying("yes")
    counted = rig.ask("/tokenize", {"messages": HELLO, "return_token_strs": True}).json()
    assert counted["tokens"] == rig.ask(CHAT, body_for(CHAT, return_token_ids=True)).json()["prompt_token_ids"]
    assert (counted["count"], counted["token_strs"][0]) == (len(counted["tokens"]), "<|im_start|>")
    tokens = rig.ask("/tokenize", {"prompt": "An owl 🦉"}).json()["tokens"]
    assert json.loads(rig.ask("/detokenize", {"tokens": tokens}).data) == {"prompt": "An owl 🦉"}
    assert rig.ask("/detokenize", {"tokens": [-1]}).status == rig.ask("/tokenize", {}).status == 400


def test_the_parser_in_the_docs_works():
    page = (Path(__file__).parents[4] / "docs/plugins.md").read_text()
    example = {"__name__": "example"}
    exec(page.split("```python")[-1].partition("```")[0], example)
    rig = saying("Dry.\nWater\nnow.", size=2, plugins=[example["FirstLine"]], reasoning_parser="first-line")
    assert [(choice["reasoning"], choice["text"]) for choice in ask(rig, CHAT)[0]] == [("Dry.", "Water\nnow.")]
