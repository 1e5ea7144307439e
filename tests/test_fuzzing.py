"""Damaged input on every route gives an answer or a refusal, and never a 500. Set FUZZINGS for a longer run.

The dialects' readers are fuzzed in workers/parsers/test_table.py, and the messages between processes in ipc/.
"""

import base64
import copy
import io
import json
import os
import random

import pytest
from PIL import Image
from smg_grpc_proto import vllm_engine_pb2 as pb

from tailrace.workers.images import pictures
from tailrace.workers.images.idefics3 import Idefics3
from tests.protocol_samples import SAMPLES
from tests.workers.protocols.agents import TURN, saying

NUM_ROUNDS = int(os.environ.get("FUZZINGS", 150))
ODD_VALUES = [
    None,
    True,
    0,
    -1,
    2**31,
    2**63,
    1e308,
    0.5,
    "",
    "x",
    "\0",
    "🦉",
    "{",
    [],
    [[]],
    [None],
    [{}],
    {},
    {"": {}},
]


def places_in(value):
    """Every (container, key) under it."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [place for key, inner in items for place in [(value, key), *places_in(inner)]]


def mutated(body, chance):
    body = copy.deepcopy(body)
    for _ in range(chance.choice([1, 1, 2, 3])):
        places = places_in(body)
        (container, key), (other, other_key) = chance.choice(places), chance.choice(places)
        if (kind := chance.random()) < 0.2 and len(places) > 20:
            del container[key]
        else:
            container[key] = copy.deepcopy(chance.choice(ODD_VALUES) if kind < 0.75 else other[other_key])
    return body


def mangled(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 2, 8])):
        at = chance.randrange(len(data))
        data[at : at + chance.choice([0, 1, 1, 1, 4])] = chance.choice([chance.randbytes(1), b"\xff" * 4, b"\0"])
    return bytes(data)


def assert_survives(rig, route, sample, damage):
    assert rig.ask(route, sample).error is None
    for seed in range(NUM_ROUNDS):
        error = rig.ask(route, body := damage(random.Random(seed))).error
        assert error is None or error.status < 500, (error.message, body)
    assert not any(rig.status().records.values())


@pytest.mark.parametrize("number", range(len(SAMPLES)), ids=lambda number: SAMPLES[number][0])
def test_a_body_with_any_value_in_any_place(number):
    route, sample = SAMPLES[number]
    assert_survives(saying(TURN, max_model_len=600), route, sample, lambda chance: mutated(sample, chance))


def test_a_body_with_damaged_bytes():
    route, sample = SAMPLES[0]
    data = json.dumps(sample).encode()
    assert_survives(saying("Hi"), route, data, lambda chance: mangled(data, chance))


def test_a_damaged_grpc_request():
    sampling = {"max_tokens": 3, "n": 2, "stop": ["x"], "logprobs": 1, "logit_bias": {5: 1}, "regex": "a", "top_p": 0.5}
    request = pb.GenerateRequest(tokenized={"input_ids": [300, 301]}, sampling_params=sampling, stream=True)
    data, route = request.SerializeToString(), "_grpc/Generate"
    assert_survives(saying("Hi"), route, {"protobuf": data}, lambda chance: {"protobuf": mangled(data, chance)})


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("kind", pictures.FORMATS)
def test_a_damaged_image_is_read_or_refused(kind):
    processor = Idefics3({"vision_config": {"image_size": 32, "patch_size": 16}}, {"size": {"longest_edge": 32}})
    Image.frombytes("RGB", (9, 7), random.Random(0).randbytes(189)).save(file := io.BytesIO(), kind)
    outcomes = set()
    for seed in range(NUM_ROUNDS):
        url = "data:image/any;base64," + base64.b64encode(mangled(file.getvalue(), random.Random(seed))).decode()
        try:
            picture = pictures.open_url(url, max_pixels=10_000)
            outcomes.add(pictures.cut_tiles(picture, processor)[1].dtype)
        except ValueError:
            outcomes.add("refused")
    assert outcomes == {"uint8", "refused"}
