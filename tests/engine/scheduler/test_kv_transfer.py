"""Two engines in memory, with the test as the network between them."""

from functools import partial
from unittest.mock import Mock

import msgpack
import pytest

from tailrace.engine.scheduler.kv_transfer import sockets
from tailrace.engine.scheduler.kv_transfer.consumer import PATIENCE_SECONDS
from tailrace.engine.scheduler.kv_transfer.producer import LEASE_SECONDS
from tailrace.ipc import kv_transfer
from tailrace.ipc.codec import Decoder
from tailrace.ipc.plans import Capacity
from tailrace.ipc.settings import Settings
from tests.rig import Rig
from tests.toy_rank import ToyRank

PROMPT = list(range(260, 330))
BODY = {"prompt": PROMPT, "max_tokens": 8, "ignore_eos": True, "seed": 1}
CAPACITY = Capacity(num_blocks=20, max_num_batched_tokens=32)


def engine(**job_fields):
    def adapt(job):
        vars(job).update(job_fields)

    rig = Rig(capacity=CAPACITY, rank=partial(ToyRank, CAPACITY))
    for worker in rig.workers.values():
        worker._context.plugins.processors.append(lambda call, _: call.adapters.append(adapt))
    return rig


def outcome(answer):
    unpacker = msgpack.Unpacker()
    unpacker.feed(answer.data)
    records = list(unpacker)
    return [token for record in records for token in record.get("token_ids", [])], records[-1]["cached_tokens"]


def hand_over(lender, borrower, *, lose=None, body=BODY):
    answer = borrower.submit("generate", body)
    borrower.run_until(lambda: borrower.to_other_engines)
    lender.scheduler.desk.lender.from_borrower(b"b", Decoder(kv_transfer.Fetch).decode(borrower.to_other_engines.pop()))
    lender.settle()
    for number, frame in enumerate(lender.to_other_engines):
        if number != lose:
            borrower.scheduler.desk.borrower.from_lender("l", Decoder(kv_transfer.ToBorrower).decode(frame), 0)
    lender.to_other_engines.clear()
    return answer


def pass_time(rig, seconds):
    rig.scheduler.set_time(seconds)
    rig.scheduler.step()


def num_held(rig):
    rig.settle()
    return CAPACITY.num_blocks - rig.status().kv_blocks.free


@pytest.fixture
def lender():
    rig = engine(lends=True)
    rig.ask("generate", BODY | {"max_tokens": 1})
    assert num_held(rig) == 4
    return rig


@pytest.fixture
def borrower():
    return engine(borrows_from="l")


@pytest.fixture(scope="module")
def expected():
    return outcome(engine().ask("generate", BODY))[0]


def test_the_blocks_move_and_the_answer_is_a_single_engines(lender, borrower, expected):
    answer = hand_over(lender, borrower)
    assert (num_held(lender), num_held(borrower), outcome(answer)) == (0, 0, (expected, 64))


@pytest.mark.parametrize("lose", [0, 1])
def test_with_a_piece_missing_the_borrower_computes_everything(lender, borrower, expected, lose):
    answer = hand_over(lender, borrower, lose=lose)
    assert (num_held(borrower), outcome(answer)) == (0, (expected, 0))


def test_a_lease_is_good_for_its_own_prompt_alone(lender, borrower):
    answer = hand_over(lender, borrower, body=BODY | {"prompt": [*PROMPT, 300]})
    assert (num_held(lender), num_held(borrower), outcome(answer)[1]) == (4, 0, 0)


def test_an_unclaimed_lease_runs_out(lender):
    pass_time(lender, LEASE_SECONDS - 1)
    assert num_held(lender) == 4
    pass_time(lender, LEASE_SECONDS)
    assert num_held(lender) == 0


def test_leases_leave_half_of_the_cache_to_requests(lender):
    for first in range(9):
        lender.ask("generate", BODY | {"prompt": [first + 10, *PROMPT]})
    assert num_held(lender) == 8


@pytest.mark.parametrize("mishap", ["silence", "crash", "abort"])
def test_a_transfer_that_never_ends_holds_nothing(borrower, expected, mishap):
    answer = borrower.submit("generate", BODY)
    borrower.run_until(lambda: borrower.to_other_engines)
    if mishap == "silence":
        pass_time(borrower, PATIENCE_SECONDS + 1)
    elif mishap == "crash":
        borrower.replace_ranks()
    else:
        borrower.abort(0)
    assert num_held(borrower) == 0
    assert answer.error.status == 499 if mishap == "abort" else outcome(answer) == (expected, 0)


def test_a_request_that_scores_its_prompt_fetches_nothing_and_ends_the_lease(lender, borrower):
    answer = borrower.ask("generate", BODY | {"prompt_logprobs": 0})
    lender.scheduler.desk.lender.from_borrower(b"b", Decoder(kv_transfer.Fetch).decode(borrower.to_other_engines.pop()))
    assert (answer.error, num_held(lender), len(lender.to_other_engines)) == (None, 0, 1)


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
        sockets.HandoverSockets(Settings(model="m", key_file="", **settings))
