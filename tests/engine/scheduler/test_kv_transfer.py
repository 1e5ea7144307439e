"""Two engines in memory, with the test as the network between them."""

from functools import partial
from unittest.mock import Mock

import msgpack
import pytest
from msgspec.structs import replace

from tailrace.engine.scheduler.kv_transfer import sockets
from tailrace.engine.scheduler.kv_transfer.consumer import TIMEOUT_SECONDS
from tailrace.engine.scheduler.kv_transfer.producer import LEASE_SECONDS, LEAST_LEASE_SECONDS
from tailrace.engine.scheduler.ranks import Ranks
from tailrace.ipc import kv_transfer
from tailrace.ipc.codec import Decoder
from tailrace.ipc.plans import Capacity, RankHello
from tailrace.ipc.settings import Settings
from tests.rig import Rig
from tests.toy_rank import ToyRank

PROMPT = list(range(260, 330))
BODY = {"prompt": PROMPT, "max_tokens": 8, "ignore_eos": True, "seed": 1}
CAPACITY = Capacity(num_blocks=20, max_num_batched_tokens=32)


def engine(capacity=CAPACITY, **job_fields):
    def adapt(job):
        vars(job).update(job_fields)

    rig = Rig(capacity=capacity, rank=partial(ToyRank, capacity))
    for worker in rig.workers.values():
        worker._context.plugins.processors.append(lambda call, _: call.job_edits.append(adapt))
    return rig


def outcome(answer):
    unpacker = msgpack.Unpacker()
    unpacker.feed(answer.data)
    records = list(unpacker)
    return [token for record in records for token in record.get("token_ids", [])], records[-1]["cached_tokens"]


def transfer(producer, consumer, *, lose=None, body=BODY):
    answer = consumer.submit("generate", body)
    consumer.run_until(lambda: consumer.to_other_engines)
    producer.scheduler.kv_connector.producer.from_consumer(
        b"b", Decoder(kv_transfer.Fetch).decode(consumer.to_other_engines.pop())
    )
    producer.settle()
    for number, frame in enumerate(producer.to_other_engines):
        if number != lose:
            consumer.scheduler.kv_connector.consumer.from_producer(
                "l", Decoder(kv_transfer.ToConsumer).decode(frame), 0
            )
    producer.to_other_engines.clear()
    return answer


def pass_time(rig, seconds):
    rig.scheduler.set_time(seconds)
    rig.scheduler.step()


def num_held(rig):
    rig.settle()
    return CAPACITY.num_blocks - rig.status().kv_blocks.free


@pytest.fixture
def producer():
    rig = engine(is_kv_producer=True)
    rig.ask("generate", BODY | {"max_tokens": 1})
    assert num_held(rig) == 4
    return rig


@pytest.fixture
def consumer():
    return engine(kv_producer="l")


@pytest.fixture(scope="module")
def expected():
    return outcome(engine().ask("generate", BODY))[0]


def test_the_blocks_move_and_the_answer_is_a_single_engines(producer, consumer, expected):
    answer = transfer(producer, consumer)
    assert (num_held(producer), num_held(consumer), outcome(answer)) == (0, 0, (expected, 64))


@pytest.mark.parametrize("num_known", [0, 20, 50])
@pytest.mark.parametrize("length", [64, 65, 70])
def test_windows_move_too_whatever_the_consumer_has_already(num_known, length):
    capacity, body = replace(CAPACITY, windows=(None, 18, 18), max_drafts=15), BODY | {"prompt": PROMPT[:length]}
    producer, consumer = engine(capacity, is_kv_producer=True), engine(capacity, kv_producer="l")
    wanted = outcome(producer.ask("generate", body))[0]
    consumer.ask("generate", BODY | {"prompt": [*PROMPT[:num_known], 7], "prompt_logprobs": 0})
    consumer.to_other_engines.clear()
    answer = transfer(producer, consumer, body=body)
    assert (num_held(producer), num_held(consumer), outcome(answer)) == (0, 0, (wanted, (length - 1) // 16 * 16))


@pytest.mark.parametrize("lose", [0, 1])
def test_with_a_piece_missing_the_consumer_computes_everything(producer, consumer, expected, lose):
    answer = transfer(producer, consumer, lose=lose)
    assert (num_held(consumer), outcome(answer)) == (0, (expected, 0))


def test_a_lease_is_good_for_its_own_prompt_alone(producer, consumer):
    answer = transfer(producer, consumer, body=BODY | {"prompt": [*PROMPT, 300]})
    assert (num_held(producer), num_held(consumer), outcome(answer)[1]) == (4, 0, 0)


@pytest.mark.parametrize(("theirs", "num_moved"), [("base", 64), ("fine-tune", 0), ("", 64)])
def test_blocks_do_not_move_between_checkpoints_that_are_known_to_differ(
    producer, consumer, expected, caplog, theirs, num_moved
):
    producer.scheduler.kv_connector.producer._checkpoint = "base"
    consumer.scheduler.kv_connector.consumer._checkpoint = theirs
    answer = transfer(producer, consumer)
    assert (num_held(producer), num_held(consumer), outcome(answer)) == (0, 0, (expected, num_moved))
    assert ("has other weights" in caplog.text) == (num_moved == 0)


def test_an_unclaimed_lease_runs_out(producer):
    pass_time(producer, LEASE_SECONDS - 1)
    assert num_held(producer) == 4
    pass_time(producer, LEASE_SECONDS)
    assert num_held(producer) == 0


def test_a_lease_soon_makes_way_for_a_request_that_needs_its_blocks(producer):
    answer = producer.submit("generate", BODY | {"prompt": [9] * 16 * 17, "max_tokens": 1})
    producer.run(100)
    pass_time(producer, LEAST_LEASE_SECONDS - 0.1)
    producer.run(100)
    assert not answer.ends
    pass_time(producer, LEAST_LEASE_SECONDS)
    producer.settle()
    assert answer.error is None


def test_fetched_blocks_wait_in_a_small_prefix_cache_for_their_requests_turn():
    capacity = replace(CAPACITY, num_blocks=100, max_idle_blocks=2)
    producer, consumer = engine(capacity, is_kv_producer=True), engine(capacity, kv_producer="l")
    unblock, held = consumer.scheduler._batcher.unblock, []
    consumer.scheduler._batcher.unblock = lambda sequences, first: held.extend(sequences)
    answers = []
    for first in range(10, 15):
        producer.ask("generate", body := BODY | {"prompt": [first, *PROMPT]})
        answers.append(transfer(producer, consumer, body=body))
        consumer.run(100)
    consumer.scheduler._batcher.unblock = unblock
    unblock(held, first=False)
    consumer.scheduler.step()
    consumer.settle()
    assert [outcome(answer)[1] for answer in answers] == [64] * 5 and not consumer.scheduler._kv_cache._pool.awaited


def test_leases_leave_half_of_the_cache_to_requests(producer):
    for first in range(9):
        producer.ask("generate", BODY | {"prompt": [first + 10, *PROMPT]})
    assert num_held(producer) == 8


@pytest.mark.parametrize("mishap", ["silence", "crash", "abort"])
def test_a_transfer_that_never_ends_holds_nothing(consumer, expected, mishap):
    answer = consumer.submit("generate", BODY)
    consumer.run_until(lambda: consumer.to_other_engines)
    if mishap == "silence":
        pass_time(consumer, TIMEOUT_SECONDS + 1)
    elif mishap == "crash":
        consumer.replace_ranks()
    else:
        consumer.abort(0)
    assert num_held(consumer) == 0
    assert answer.error.status == 499 if mishap == "abort" else outcome(answer) == (expected, 0)


def test_a_request_that_scores_its_prompt_fetches_nothing_and_ends_the_lease(producer, consumer):
    answer = consumer.ask("generate", BODY | {"prompt_logprobs": 0})
    producer.scheduler.kv_connector.producer.from_consumer(
        b"b", Decoder(kv_transfer.Fetch).decode(consumer.to_other_engines.pop())
    )
    assert (answer.error, num_held(producer), len(producer.to_other_engines)) == (None, 0, 1)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"host": "0.0.0.0", "kv_transfer_port": 5600}, "needs a key"),
        ({"kv_transfer_peer": ["prefill.invalid:5600"]}, "needs a key"),
        ({"kv_transfer_peer": ["127.0.0.1"]}, "not HOST:PORT"),
        ({"kv_transfer_port": 0}, "cannot be 0"),
        ({"kv_transfer_port": 5600, "replay": "trace"}, "--replay"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(monkeypatch, settings, cause):
    monkeypatch.setattr(sockets, "Hub", Mock())
    monkeypatch.setattr(sockets, "Link", Mock())
    with pytest.raises(ValueError, match=cause):
        sockets.KvTransferSockets(Settings(model="m", key_file="", **settings))


@pytest.mark.parametrize(
    ("layer", "kv_head", "holders"),
    [(0, 0, [b"0"]), (0, 1, [b"0", b"1"]), (0, 2, [b"1"]), (1, 0, [b"0", b"1"]), (0, 3, []), (2, 0, []), (-1, 0, [])],
)
def test_a_piece_goes_only_to_the_ranks_that_hold_its_head(layer, kv_head, holders):
    ranks = Ranks(2, send := Mock())
    for rank, heads in enumerate([[(0, 2), (0, 1)], [(1, 3), (0, 1)]]):
        ranks.greet(b"%d" % rank, RankHello(0, rank, CAPACITY, heads))
    ranks.tell_holders(layer, kv_head, kv_transfer.EndWrite(0))
    assert [call.args[0] for call in send.call_args_list] == holders
