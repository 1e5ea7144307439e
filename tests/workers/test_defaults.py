"""What a model's files, and the operator, add to every request."""

import json
from functools import partial
from pathlib import Path

import pytest
from smg_grpc_proto import vllm_engine_pb2 as pb

from tailrace.ipc.checkpoint import weights_digest
from tailrace.ipc.plans import Capacity
from tailrace.ipc.settings import Settings
from tailrace.launcher.model import resolve_model
from tests.rig import Rig
from tests.servers import model_folder
from tests.toy_rank import ToyRank
from tests.workers.protocols.cases import CHAT, COMPLETIONS, MESSAGES, steps_of
from tests.workers.protocols.lmi.test_formats import Scoring


def resolve(folder=None, files=None, **settings):
    for name, content in (files or {}).items():
        (folder / name).write_text(json.dumps(content))
    return resolve_model(Settings(model=str(folder or model_folder()), replay="trace", **settings))


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"eos_token": "<e>", "added_tokens_decoder": {"7": {"content": "<e>"}}}},
        {
            "tokenizer_config.json": {"eos_token": "<e>"},
            "tokenizer.json": {"added_tokens": [{"id": 7, "content": "<e>"}]},
        },
        {"special_tokens_map.json": {"eos_token": {"content": "<e>"}}, "added_tokens.json": {"<e>": 7}},
        {"tokenizer_config.json": {"eos_token": "<e>"}, "vocab.json": {"<e>": 7}},
    ],
)
def test_the_tokenizers_eos_ends_a_turn_however_it_was_saved(tmp_path, files):
    base = {"config.json": {"vocab_size": 9, "eos_token_id": 1}, "generation_config.json": {"eos_token_id": None}}
    assert resolve(tmp_path, base | files).eos_token_ids == [1, 7]


def test_the_operators_generation_config_wins_over_the_models(tmp_path):
    own = {"temperature": 0.5, "top_k": 9, "top_p": 0.5, "eos_token_id": 3, "max_new_tokens": 5}
    files = {"config.json": {"vocab_size": 9}, "generation_config.json": own}
    model = resolve(tmp_path, files, override_generation_config={"top_k": -1, "top_p": None, "presence_penalty": 1})
    assert model.sampling_defaults == {"temperature": 0.5, "top_k": 0, "presence_penalty": 1}
    assert (model.eos_token_ids, model.max_new_tokens) == ([3], None)
    neutral = resolve(tmp_path, generation_config="vllm", override_generation_config={"min_p": 0.5})
    assert (neutral.sampling_defaults, neutral.eos_token_ids) == ({"min_p": 0.5}, [3])
    named = resolve(generation_config=str(tmp_path))
    assert (named.sampling_defaults["top_k"], named.max_new_tokens) == (9, 5)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"override_generation_config": {"num_beams": 4}}, "--override-generation-config.*num_beams"),
        ({"override_generation_config": {"top_p": 2}}, "--override-generation-config.*top_p`"),
        ({"generation_config": "/nowhere"}, "--generation-config must be"),
    ],
)
def test_a_default_that_cannot_be_honoured_stops_the_launch(settings, words):
    with pytest.raises(ValueError, match=words):
        resolve(**settings)


def test_a_default_variable_that_each_request_sets_stops_the_launch():
    with pytest.raises(ValueError, match="may not set messages"):
        Rig(default_chat_template_kwargs={"messages": []})


def test_a_request_wins_over_the_overrides_but_for_the_limits():
    rank = Scoring([steps_of("a b c d e")])
    rig = Rig(rank=lambda: rank, max_logprobs=2, override_generation_config={"top_k": 5, "max_new_tokens": 3})
    for fields in ({}, {"top_k": 7, "max_tokens": 99}, {"max_tokens": 2}):
        rig.ask(CHAT, {"messages": MESSAGES, **fields}).json()
    assert rig.ask("_grpc/Generate", {"protobuf": pb.GenerateRequest(text="Hi").SerializeToString()}).error is None
    assert [(each.top_k, each.max_tokens) for each in rank.asked] == [(5, 3), (7, 3), (5, 2), (0, 3)]
    for name in ("logprobs", "prompt_logprobs"):
        assert [rig.ask(COMPLETIONS, {"prompt": "Hi", name: count}).status for count in (2, 3)] == [200, 400]


def test_an_override_of_the_rope_lengthens_the_context():
    assert resolve(hf_overrides={"rope_scaling": {"rope_type": "yarn", "factor": 4}}).max_model_len == 4 * 8192


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "False False calm"),
        ({"chat_template_kwargs": {"mood": "glad", "thinking": True}}, "False True glad"),
        ({"reasoning_effort": "low"}, "True True calm"),
        ({"enable_thinking": True}, "True True calm"),
    ],
)
def test_a_request_wins_over_the_templates_default_variables(fields, expected):
    defaults = {"enable_thinking": False, "mood": "calm"}
    rig = Rig(chat_template="{{ enable_thinking }} {{ thinking }} {{ mood }}", default_chat_template_kwargs=defaults)
    assert rig.tokenizer.decode(rig.ask("/tokenize", {"messages": MESSAGES, **fields}).json()["tokens"]) == expected


@pytest.mark.parametrize(("form", "expected"), [("string", "True"), ("openai", "False")])
def test_the_operator_may_choose_the_form_of_a_messages_content(form, expected):
    rig = Rig(chat_template="{{ messages[0].content is string }}", chat_template_content_format=form)
    assert rig.tokenizer.decode(rig.ask("/tokenize", {"messages": MESSAGES}).json()["tokens"]) == expected


def test_copies_of_a_prompt_are_sampled_apart_unless_the_request_has_a_seed():
    capacity = Capacity(num_blocks=100, max_num_batched_tokens=100)
    rig = Rig(capacity=capacity, rank=partial(ToyRank, capacity))
    body = {"prompt": ["Hi"] * 3, "n": 2, "max_tokens": 8, "ignore_eos": True}
    free, seeded = (
        [c["text"] for c in rig.ask(COMPLETIONS, body | more).json()["choices"]] for more in ({}, {"seed": 1})
    )
    assert len(set(free)) == 6 and seeded == seeded[:2] * 3


def test_the_digest_of_weights_tells_a_fine_tune_from_a_copy(tmp_path):
    def digest(name, second):
        Path(tmp_path, name).mkdir()
        for shard, data in (("a", bytes(2**20)), ("b", second)):
            Path(tmp_path, name, f"{shard}.safetensors").write_bytes(data)
        return weights_digest(tmp_path / name)

    tuned = bytes(2**19) + b"\1" * 2**16 + bytes(2**19 - 2**16)
    assert digest("base", bytes(2**20)) == digest("copy", bytes(2**20)) != digest("tuned", tuned)
