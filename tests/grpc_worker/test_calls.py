"""Every call of the service, from the real client to a server that replays a trace."""

import asyncio
import hashlib
import io
import os
import signal
import zipfile
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto.generated import common_pb2
from tokenizers import Tokenizer

from tailrace.gateways.grpc.about import About
from tailrace.gateways.grpc.cache import Cache
from tailrace.ipc.commands import Result
from tailrace.ipc.settings import Settings
from tailrace.ipc.status import BlockCounts, RequestCounts, Totals
from tests.grpc_worker.clients import SECONDS, engine, failure, request
from tests.servers import SMALL, model_folder, wait_for

EOS = 2
SERVICE = "vllm.grpc.engine.VllmEngine"
TRACE = [[[1000], [1001, 1002, 1003], [1004]], [[2000, 2001]], [[3000 + step] for step in range(8000)]]
FIRST, SECOND = [1000, 1001, 1002, 1003, 1004, EOS], [2000, 2001, EOS]
PROMPT = list(range(100, 140))


def endless(**options):
    return request(seed=2, stream=True, **options)


@pytest.fixture(scope="module")
def server():
    flags = ["--replay-step-ms", 10, "--max-num-seqs", 2, "--max-queued-requests", 1, "--kv-cache-tokens", 8192]
    with engine(*flags, trace=TRACE) as server:
        yield server


@pytest.fixture
def idle(server):
    yield server
    wait_for(server.is_idle)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_file(f"{model_folder()}/tokenizer.json")


def abort(server, *request_ids):
    server.stub.Abort(pb.AbortRequest(request_ids=request_ids))


def test_a_whole_answer_is_one_message_with_nothing_that_was_not_asked_for(idle):
    expected = pb.GenerateComplete(output_ids=FIRST, finish_reason="stop", prompt_tokens=3, completion_tokens=6)
    assert idle.complete(request(seed=0)) == expected


def test_a_stream_has_each_id_in_a_chunk_and_then_completes(idle):
    *chunks, last = idle.generate(request(seed=0, stream=True))
    steps = [*TRACE[0], [EOS]]
    assert [each.chunk for each in chunks] == [
        pb.GenerateStreamChunk(token_ids=ids, prompt_tokens=3, completion_tokens=len(ids)) for ids in steps
    ]
    assert last.complete == idle.complete(request(seed=0))


@pytest.mark.parametrize("stream", [False, True])
def test_each_of_several_choices_completes_as_it_finishes(idle, stream):
    responses = list(idle.generate(request(seed=0, n=2, stream=stream)))
    completes = [each.complete for each in responses if each.HasField("complete")]
    assert [(each.index, each.output_ids) for each in completes] == [(1, SECOND), (0, FIRST)]
    joined = [[token for each in responses if each.chunk.index == i for token in each.chunk.token_ids] for i in (0, 1)]
    assert joined == ([FIRST, SECOND] if stream else [[], []])


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({"max_tokens": 3}, {"output_ids": FIRST[:3], "finish_reason": "length"}),
        ({"max_tokens": 0}, {"output_ids": [], "finish_reason": "length"}),
        ({"max_tokens": 7, "ignore_eos": True}, {"output_ids": [*FIRST, EOS], "finish_reason": "length"}),
        ({"stop_token_ids": [1002]}, {"output_ids": FIRST[:3], "finish_reason": "stop", "matched_token_id": 1002}),
        ({"stop_token_ids": [1002], "min_tokens": 4}, {"output_ids": FIRST, "finish_reason": "stop"}),
    ],
)
def test_why_a_choice_ended(idle, sampling, expected):
    counts = {"prompt_tokens": 3, "completion_tokens": len(expected["output_ids"])}
    assert idle.complete(request(seed=0, **sampling)) == pb.GenerateComplete(**expected, **counts)


def test_a_stop_string_cuts_the_ids_inside_a_step(idle, tokenizer):
    stop = tokenizer.decode([1001, 1002])[1:]
    *chunks, last = idle.generate(request(seed=0, stream=True, stop=[stop]))
    assert [token for each in chunks for token in each.chunk.token_ids] == last.complete.output_ids == FIRST[:3]
    assert (last.complete.finish_reason, last.complete.matched_stop_str) == ("stop", stop)


def test_a_prompt_may_be_text_and_may_be_truncated(idle, tokenizer):
    text = "The capital of France is"
    scores = idle.complete(request(text, seed=0, prompt_logprobs=0, truncate_prompt_tokens=3)).input_logprobs
    assert scores.token_ids == tokenizer.encode(text).ids[-3:]


def test_logprobs_of_zero_are_the_chosen_tokens_alone(idle):
    complete = idle.complete(request(seed=0, logprobs=0))
    assert complete.output_logprobs == pb.OutputLogProbs(token_ids=FIRST, token_logprobs=[0] * 6)
    assert not complete.HasField("input_logprobs")


def test_prompt_logprobs_come_in_each_choices_first_chunk_and_again_at_its_end(idle):
    responses = list(idle.generate(request(seed=0, n=2, stream=True, prompt_logprobs=1)))
    tops = [{}, {"token_ids": [11], "values": [0]}, {"token_ids": [12], "values": [0]}]
    values = [{}, {"value": 0}, {"value": 0}]
    expected = pb.InputLogProbs(token_ids=[10, 11, 12], token_logprobs=values, top_logprobs=tops)
    messages = [getattr(each, each.WhichOneof("response")) for each in responses]
    for index in (0, 1):
        first, *middle, last = (message for message in messages if message.index == index)
        assert first.input_logprobs == last.input_logprobs == expected
        assert middle and not any(message.HasField("input_logprobs") for message in middle)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (request([]), "the prompt is empty"),
        (request([10**6]), "token id 1000000"),
        (request([10] * 9000), "maximum context length"),
        (request(temperature=float("nan")), "temperature"),
        (request(top_p=2), "top_p"),
        (request(n=10**9), "n must be"),
        (request(logprobs=-1), "logprobs must be from 0"),
        (request(logit_bias={5: 101}), "logit_bias"),
        (request(stop=[""]), "stop string"),
        (request(truncate_prompt_tokens=0), "truncate_prompt_tokens"),
        (request(fields={"data_parallel_rank": 1}), "data_parallel_rank"),
        (request(fields={"media_refs": {"items": [{"url": "data:,"}]}}), "media_refs"),
        (request(fields={"mm_inputs": {"im_token_id": 1}}), "takes no images"),
        (request(fields={"mm_inputs": {"modality": "VIDEO"}}), "only media"),
        (request(kv={"do_remote_decode": True}), "--kv-transfer-port"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_an_invalid_argument(idle, message, cause):
    code, details = idle.refusal(message)
    assert code == "INVALID_ARGUMENT" and cause in details


def test_bytes_that_are_no_request_are_an_invalid_argument(idle):
    call = idle.channel.unary_stream(f"/{SERVICE}/Generate")
    assert failure(lambda: list(call(b"\xff\xff\xff")))[0] == "INVALID_ARGUMENT"


def test_other_calls_are_unimplemented(idle):
    assert failure(lambda: idle.stub.Embed(pb.EmbedRequest()))[0] == "UNIMPLEMENTED"


def test_abort_ends_every_choice_of_its_request_alone(idle):
    doomed, spared = idle.generate(endless(request_id="a", n=2)), idle.generate(endless(request_id="b"))
    next(doomed), next(spared)
    abort(idle, "unknown", "a")
    ends = {each.complete.index: each.complete for each in doomed if each.HasField("complete")}
    assert set(ends) == {0, 1} and (ends[0].finish_reason, ends[0].prompt_tokens) == ("abort", 3)
    abort(idle, "a")
    assert idle.status()["requests"]["running"] == 1
    spared.cancel()


def test_a_full_queue_is_resource_exhausted_and_shows_in_the_loads(idle):
    with ExitStack() as calls:
        for _ in range(3):
            calls.callback(idle.generate(endless()).cancel)
        wait_for(lambda: idle.status()["requests"] == {"running": 2, "waiting": 1})
        assert idle.refusal(request())[0] == "RESOURCE_EXHAUSTED"
        (load,) = idle.stub.GetLoads(pb.GetLoadsRequest()).loads
        assert (load.num_running_reqs, load.num_waiting_reqs, load.max_total_num_tokens) == (2, 1, 8192)
        assert 0 < load.token_usage == load.num_used_tokens / 8192
        assert idle.stub.GetServerInfo(pb.GetServerInfoRequest()).active_requests == 3
        assert idle.stub.HealthCheck(pb.HealthCheckRequest()).healthy


def test_a_stream_outlives_its_worker(idle):
    stream = idle.generate(endless(max_tokens=100, logprobs=1))
    first = next(stream)
    os.kill(idle.pids("worker")[0], signal.SIGKILL)
    *chunks, last = first, *stream
    ids = [token for each in chunks for token in each.chunk.token_ids]
    assert ids == last.complete.output_ids == last.complete.output_logprobs.token_ids == list(range(3000, 3100))


def test_the_death_of_the_grpc_process_ends_its_streams_and_another_takes_its_port(idle):
    stream = idle.generate(endless())
    next(stream)
    states, old = [], idle.pids("gateway")
    idle.channel.subscribe(states.append)
    os.kill(old[-1], signal.SIGKILL)
    assert failure(lambda: list(stream))[0] == "UNAVAILABLE"
    # gRPC's client fails the open streams before it drops the dead connection. A call made in between is written to
    # that connection, and fails despite `wait_for_ready`.
    wait_for(lambda: set(states) - {grpc.ChannelConnectivity.READY})
    idle.channel.unsubscribe(states.append)
    wait_for(lambda: set(idle.pids("gateway")) - set(old))
    (response,) = idle.stub.Generate(request(seed=0), wait_for_ready=True, timeout=SECONDS)
    assert response.complete.output_ids == FIRST


@pytest.mark.parametrize("state", ["starting", "ready", "full", "recovering", "draining", "failed"])
def test_an_engine_is_healthy_only_while_a_new_request_would_not_wait_for_a_process(state):
    about = About(None, Mock(health=AsyncMock(return_value=state)))
    own = asyncio.run(about.health_check(None, None))
    standard = asyncio.run(about.standard_check(health_pb2.HealthCheckRequest(), None))
    assert own.healthy == (standard.status == standard.SERVING) == (state in ("ready", "full"))


def test_replicas_are_one_engine_with_the_room_of_those_that_serve_and_no_kv_events():
    replicas = [Mock(health=health) for health in ("ready", "failed", "ready")]
    status = Mock(kv_blocks=BlockCounts(), requests=RequestCounts(), totals=Totals(), replicas=replicas)
    connection = Mock(status=AsyncMock(return_value=status), command=AsyncMock(return_value=Result(0, "several", 501)))
    about = About(Mock(settings=Settings(model="m", data_parallel_size=3, max_num_seqs=10)), connection)
    info, loads = asyncio.run(about.server_info(None, None)), asyncio.run(about.loads(pb.GetLoadsRequest(), None))
    assert (info.data_parallel_size, info.max_num_seqs) == (1, 30)
    assert [load.max_running_requests for load in loads.loads] == [20]

    async def subscribe():
        return [batch async for batch in Cache(connection).subscribe(common_pb2.SubscribeKvEventsRequest(), context)]

    context = AsyncMock()
    assert asyncio.run(subscribe()) == []
    context.abort.assert_awaited_once_with(grpc.StatusCode.UNIMPLEMENTED, "several")


def test_standard_health(idle):
    health = health_pb2_grpc.HealthStub(idle.channel)
    for service in ("", SERVICE):
        assert health.Check(health_pb2.HealthCheckRequest(service=service)).status == 1
    assert failure(lambda: health.Check(health_pb2.HealthCheckRequest(service="other")))[0] == "NOT_FOUND"


def test_the_model_and_the_server_are_described(idle):
    model = idle.stub.GetModelInfo(pb.GetModelInfoRequest())
    assert (model.served_model_name, model.model_type, model.eos_token_ids) == (SMALL, "llama", [EOS])
    assert (model.max_context_length, model.vocab_size, model.supports_vision) == (8192, 49152, False)
    assert Path(model.tokenizer_path, "tokenizer.json").is_file()
    info = idle.stub.GetServerInfo(pb.GetServerInfoRequest())
    assert (info.block_size, info.max_num_seqs) == (16, 2)
    assert not (info.kv_connector or info.shm_namespace_id or info.mm_processor)


def test_the_tokenizer_comes_as_a_zip_with_its_digest(idle):
    chunks = list(idle.stub.GetTokenizer(common_pb2.GetTokenizerRequest()))
    data = b"".join(chunk.data for chunk in chunks)
    assert [chunk.sha256 for chunk in chunks] == [""] * (len(chunks) - 1) + [hashlib.sha256(data).hexdigest()]
    archive = zipfile.ZipFile(io.BytesIO(data))
    assert archive.read("tokenizer.json") == Path(model_folder(), "tokenizer.json").read_bytes()
    assert "tokenizer_config.json" in archive.namelist() and "model.safetensors" not in archive.namelist()


def test_flushing_empties_the_prefix_cache(idle):
    counts = []
    for _ in range(2):
        idle.flush()
        counts += [idle.complete(request(PROMPT, seed=0)).cached_tokens for _ in range(2)]
    assert counts == [0, 32, 0, 32]


def subscribe(server):
    batches = server.stub.SubscribeKvEvents(common_pb2.SubscribeKvEventsRequest(), timeout=SECONDS)
    for number, batch in enumerate(batches, 1):
        assert batch.sequence_number == number
        yield from batch.events


def test_kv_events_begin_with_what_is_held_and_follow_the_cache(idle):
    idle.flush()
    idle.complete(request(PROMPT, seed=0))
    events = subscribe(idle)
    cleared, first, second = (next(events) for _ in range(3))
    assert cleared.HasField("cleared") and not first.stored.HasField("parent_block_hash")
    (head,), (tail,) = first.stored.blocks, second.stored.blocks
    assert (head.token_ids, tail.token_ids, tail.block_size) == (PROMPT[:16], PROMPT[16:32], 16)
    assert second.stored.parent_block_hash == head.block_hash

    idle.complete(request([7] * 8191, seed=0))  # takes every block
    assert [next(events).removed.block_hashes for _ in range(2)] == [[tail.block_hash], [head.block_hash]]
    assert all(next(events).stored.blocks[0].token_ids == [7] * 16 for _ in range(511))
    idle.flush()
    assert next(events).HasField("cleared")


def test_kv_events_cannot_resume(idle):
    batches = idle.stub.SubscribeKvEvents(common_pb2.SubscribeKvEventsRequest(start_sequence_number=5))
    assert failure(lambda: next(batches))[0] == "OUT_OF_RANGE"


def test_the_api_key_guards_all_but_health_and_a_shutdown_is_unavailable():
    key = [("authorization", "Bearer secret")]
    with engine("--replay-step-ms", 10, "--api-key", "secret", "--drain-timeout", 3, trace=TRACE) as server:
        assert server.refusal(request())[0] == "UNAUTHENTICATED"
        assert failure(server.flush)[0] == "UNAUTHENTICATED"
        assert server.stub.HealthCheck(pb.HealthCheckRequest()).healthy
        watch = health_pb2_grpc.HealthStub(server.channel).Watch(health_pb2.HealthCheckRequest(), timeout=SECONDS)
        stream = server.stub.Generate(endless(), metadata=key, timeout=SECONDS)
        assert next(stream).chunk.token_ids and next(watch).status == health_pb2.HealthCheckResponse.SERVING
        server.process.terminate()
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert failure(lambda: list(server.stub.Generate(request(), metadata=key)))[0] == "UNAVAILABLE"
        assert failure(lambda: list(stream))[0] == "UNAVAILABLE"


def test_the_headers_of_priority_reach_the_worker_as_metadata(server):
    with pytest.raises(grpc.RpcError, match="x-tailrace-background must be 0 or 1"):
        list(server.stub.Generate(request(), metadata=[("x-tailrace-background", "2")], timeout=SECONDS))
