"""KV blocks move between engines with real ranks. The same engines show what needs a model: scores and constraints."""

import json
import os
import re
import signal
import socket
from contextlib import ExitStack, closing
from dataclasses import dataclass

import pytest
import transformers
from smg_grpc_proto import vllm_engine_pb2 as pb
from tokenizers import Tokenizer

from tailrace.ipc.control import Address
from tailrace.ipc.curve import new_key
from tailrace.ipc.kv_transfer import Fetch, Fetched, ToConsumer
from tailrace.ipc.lifeline import WrongKeyError
from tailrace.ipc.settings import Settings
from tailrace.ipc.sockets import Hub, Link
from tailrace.launcher.model import resolve_model
from tailrace.launcher.multinode.model_copy import ModelCopy
from tests.grpc_worker.checkpoints import DECODER, ROUNDING, all_logprobs, assert_greedy, save
from tests.grpc_worker.clients import Engine, engine, gateway, request, scored, streamed_text
from tests.servers import free_port, model_folder, wait_for

CHAT = "/v1/chat/completions"
UNCLAIMED = list(range(9000, 9040))


@dataclass
class Fleet:
    """All hold one key. `stranger` is on the allow-list too, and holds another."""

    model: transformers.PreTrainedModel
    name: str
    one: Engine  # producer and consumer
    two: Engine  # the same, on two ranks
    decoder: Engine  # consumer
    key: str
    ports: dict[str, int]
    stranger: Hub
    unclaimed: str  # the parameters of a lease on `two`, taken first so that it runs out while the other tests run


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder, key_file = tmp_path_factory.mktemp("tiny"), tmp_path_factory.mktemp("key") / "key"
    model = save(transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER)), folder, model_folder())
    key_file.touch(0o600)
    key_file.write_text(new_key())
    ports = {name: free_port() for name in ("one", "two", "stranger")}
    common = ["--key-file", key_file, "--num-threads", 1, "--max-num-batched-tokens", 64]
    common += [word for port in ports.values() for word in ("--kv-transfer-peer", f"127.0.0.1:{port}")]
    with ExitStack() as stack:
        stranger = stack.enter_context(
            closing(Hub([Address(f"tcp://127.0.0.1:{ports['stranger']}", new_key())], Fetch))
        )
        two = stack.enter_context(engine(*common, "--kv-transfer-port", ports["two"], "-tp", 2, model=folder))
        unclaimed = prefill(two, UNCLAIMED)
        assert num_held(two) == 2
        one = stack.enter_context(engine(*common, "--kv-transfer-port", ports["one"], model=folder))
        decoder = stack.enter_context(engine(*common, model=folder))
        yield Fleet(model, str(folder), one, two, decoder, key_file.read_text(), ports, stranger, unclaimed)


def prefill(producer, prompt):
    leg = request(prompt, kv={"do_remote_decode": True, "do_remote_prefill": False}, max_tokens=1, ignore_eos=True)
    return producer.complete(leg).kv_transfer_params_json


def decode(server, prompt, kv=None, **options):
    return server.complete(request(prompt, kv=kv, **{"max_tokens": 12, "logprobs": 0, "ignore_eos": True} | options))


def num_held(server):
    blocks = server.status()["kv_blocks"]
    return blocks["total"] - blocks["free"]


def place(port):
    return {"do_remote_prefill": True, "remote_host": "127.0.0.1", "remote_port": port}


@pytest.mark.parametrize(("length", "num_moved"), [(5, 0), (16, 0), (17, 16), (500, 496)])
def test_the_blocks_move_and_the_answer_has_a_single_engines_bits(fleet, length, num_moved):
    prompt = list(range(length, 2 * length))
    kv = prefill(fleet.one, prompt)
    assert num_held(fleet.one) == num_moved // 16
    moved = decode(fleet.decoder, prompt, kv)
    wait_for(lambda: fleet.one.is_idle() and fleet.decoder.is_idle(), 20)  # well within the lease
    fleet.one.flush()
    assert (moved.cached_tokens, scored(moved)) == (num_moved, scored(decode(fleet.one, prompt)))


@pytest.mark.parametrize(("producer", "consumer", "first"), [("one", "two", 1000), ("two", "one", 2000)])
def test_the_engines_may_have_different_numbers_of_ranks(fleet, producer, consumer, first):
    prompt = list(range(first, first + 100))
    moved = decode(getattr(fleet, consumer), prompt, prefill(getattr(fleet, producer), prompt))
    assert moved.cached_tokens == 96
    assert_greedy(fleet.model, prompt, *scored(moved))


def test_fetched_blocks_join_those_that_the_decoder_has(fleet):
    prompt = list(range(3000, 3100))
    decode(fleet.decoder, prompt[:40])
    moved = decode(fleet.decoder, prompt, prefill(fleet.one, prompt))
    assert (moved.cached_tokens, scored(moved)) == (96, scored(decode(fleet.one, prompt)))


def test_many_transfers_at_once(fleet):
    prompts = [list(range(first, first + 70)) for first in range(4000, 4012)]
    legs = [request(each, kv=prefill(fleet.one, each), max_tokens=4, logprobs=0) for each in prompts]
    for prompt, call in zip(prompts, [fleet.two.generate(leg) for leg in legs], strict=True):
        (response,) = call
        assert response.complete.cached_tokens == 64
        assert_greedy(fleet.model, prompt, *scored(response.complete))


def test_the_older_parameters_work_too(fleet):
    prompt = list(range(5000, 5040))
    prefill(fleet.one, prompt)
    older = {"kv_transfer_params": {"remote_host": "127.0.0.1", "remote_port": fleet.ports["one"]}}
    assert decode(fleet.decoder, prompt, fields=older).cached_tokens == 32


def test_through_the_gateway(fleet):
    roles = [each.stub.GetServerInfo(pb.GetServerInfoRequest()).kv_role for each in (fleet.one, fleet.decoder)]
    assert roles == ["kv_both", "kv_consumer"]
    legs = ["--prefill", f"grpc://{fleet.one.target}", "--decode", f"grpc://{fleet.decoder.target}"]
    with gateway("--pd-disaggregation", *legs, num_workers=2) as front:
        for streams in (False, True):
            body = {"model": fleet.name, "messages": [{"role": "user", "content": "Go on. " * 30}], "temperature": 0}
            body |= {"max_tokens": 8, "min_tokens": 8, "response_format": {"type": "json_object"} if streams else None}
            fleet.decoder.flush()
            before = fleet.decoder.total("cached_tokens")
            if streams:
                text = streamed_text(front.events(CHAT, body))
            else:
                text = front.call(CHAT, body)["choices"][0]["message"]["content"]
            alone = fleet.one.call(CHAT, body)
            assert text == alone["choices"][0]["message"]["content"]
            assert fleet.decoder.total("cached_tokens") - before == (alone["usage"]["prompt_tokens"] - 1) // 16 * 16


def test_output_top_and_prompt_logprobs_are_those_of_transformers(fleet):
    prompt = list(range(6000, 6100))
    *chunks, last = fleet.decoder.generate(request(prompt, stream=True, max_tokens=4, logprobs=5, prompt_logprobs=2))
    inputs, outputs = last.complete.input_logprobs, last.complete.output_logprobs
    assert [top for each in chunks for top in each.chunk.output_logprobs.top_logprobs] == list(outputs.top_logprobs)
    token_ids = [*inputs.token_ids, *outputs.token_ids]
    assert token_ids == [*prompt, *last.complete.output_ids]
    values = [*(each.value for each in inputs.token_logprobs[1:]), *outputs.token_logprobs]
    tops = [*inputs.top_logprobs[1:], *outputs.top_logprobs]
    assert [len(top.token_ids) for top in tops] == [2] * 99 + [5] * 4
    rows = all_logprobs(fleet.model, token_ids[:-1])
    for row, token_id, value, top in zip(rows, token_ids[1:], values, tops, strict=True):
        assert [value, *top.values] == pytest.approx(row[[token_id, *top.token_ids]].tolist(), abs=ROUNDING)
        assert list(top.values) == pytest.approx(row.topk(len(top.values)).values.tolist(), abs=ROUNDING)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"choice": {"choices": ["yes", "no"]}}, "yes|no"),
        ({"grammar": 'root ::= "a" "b"'}, "ab"),
        ({"json_schema": json.dumps({"type": "boolean"})}, "true|false"),
        ({"json_object": True, "max_tokens": 1}, r"\{.*"),
    ],
)
def test_a_constraint_holds(fleet, constraint, pattern):
    output_ids = fleet.decoder.complete(request(**{"max_tokens": 20} | constraint)).output_ids
    assert re.fullmatch(pattern, Tokenizer.from_file(f"{fleet.name}/tokenizer.json").decode(output_ids), re.DOTALL)


@pytest.mark.parametrize("constraint", [{"regex": "("}, {"json_schema": "{"}, {"structural_tag": "7"}, {"choice": {}}])
def test_a_constraint_that_cannot_be_enforced_is_refused(fleet, constraint):
    assert fleet.decoder.refusal(request(stream=True, **constraint))[0] == "INVALID_ARGUMENT"


@pytest.mark.parametrize(
    "options",
    [
        *({"kv": text} for text in ("", "{", "[]", "null", '{"do_remote_prefill": true}', '{"do_remote_decode": 1}')),
        *({"kv": place(port)} for port in (0, 65536, "80")),
        {"fields": {"kv_transfer_params": {"remote_host": "127.0.0.1"}}},
        {"fields": {"kv_transfer_params": {"remote_port": 80}}},
    ],
)
def test_malformed_parameters_are_refused(fleet, options):
    code, details = fleet.decoder.refusal(request(**options))
    assert code == "INVALID_ARGUMENT" and "kv_transfer_params" in details and "127.0.0.1" not in details


def test_a_peer_that_is_not_on_the_list_is_neither_dialled_nor_named(fleet):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        code, details = fleet.decoder.refusal(request(list(range(40)), kv=place(port)))
        assert code == "INVALID_ARGUMENT" and "--kv-transfer-peer" in details
        assert not re.search(rf"127\.0|{port}", details) and f":{port}" not in fleet.decoder.log
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("key", [None, new_key()], ids=["none", "another"])
def test_a_producer_admits_only_holders_of_its_key(fleet, key):
    with pytest.raises(WrongKeyError):
        Link(Address(f"tcp://127.0.0.1:{fleet.ports['one']}", key), ToConsumer, once=True)


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_a_producer_knows_its_checkpoint_and_tells_a_consumer_with_another(fleet, load_format):
    settings = Settings(model=fleet.name, load_format=load_format)
    checkpoint = ModelCopy(resolve_model(settings), settings).exact_digest()
    with closing(Link(Address(f"tcp://127.0.0.1:{fleet.ports['one']}", fleet.key), ToConsumer, once=True)) as link:
        link.send(Fetch(7, b"prompt", 0, checkpoint))
        assert wait_for(lambda: list(link.receive())) == [Fetched(7, has_other_checkpoint=load_format == "dummy")]


def test_a_producer_with_another_key_hears_nothing_and_the_decoder_prefills(fleet):
    prompt = list(range(7000, 7040))
    alone = decode(fleet.decoder, prompt, place(fleet.ports["stranger"]))
    assert (alone.cached_tokens, scored(alone)) == (0, scored(decode(fleet.one, prompt)))
    assert not list(fleet.stranger.receive())
    assert "did not arrive" in fleet.decoder.log
    assert not any(f":{port}" in fleet.decoder.log for port in fleet.ports.values())


def test_when_the_producers_rank_dies_the_decoder_prefills_and_later_transfers_work(fleet):
    prompt = list(range(8000, 8040))
    kv = prefill(fleet.one, prompt)
    os.kill(fleet.one.pids("rank")[0], signal.SIGKILL)
    alone = decode(fleet.decoder, prompt, kv)
    fleet.decoder.flush()
    moved = decode(fleet.decoder, prompt, prefill(fleet.one, prompt))
    assert (alone.cached_tokens, moved.cached_tokens, scored(alone)) == (0, 32, scored(moved))


def test_an_unclaimed_lease_runs_out_and_a_late_decoder_prefills(fleet):
    wait_for(fleet.two.is_idle)
    late = decode(fleet.decoder, UNCLAIMED, fleet.unclaimed)
    assert late.cached_tokens == 0
    assert_greedy(fleet.model, UNCLAIMED, *scored(late))
