import pytest
from msgspec import Raw

from tailrace.ipc import client, commands, control, pool, replicas
from tailrace.ipc.blame import Suspects
from tailrace.ipc.codec import Decoder, UndecodableError, encode
from tailrace.ipc.settings import Settings
from tailrace.ipc.sockets import Sent
from tailrace.workers.router.core import Router, Wires
from tests.rig import Rig

LONG = [[[300]] * 200]
BODY = {"prompt": "Hi", "max_tokens": 100}


class LoneRouter:
    """A router alone, with clients whose connections a test can block."""

    def __init__(self, **settings):
        self.outcomes, self.heard, self.to_workers, self.to_launcher = {}, {}, [], []
        self.to_scheduler = []
        wires = Wires(
            self._send,
            lambda _, message: self.to_workers.append(message),
            lambda _, message: self.to_scheduler.append(message),
            self.to_launcher.append,
        )
        self.router = Router(Settings(model="m", **settings), {}, "memory", wires)
        self.router.from_worker(b"w", pool.Join(0))

    def request(self, peer, request_id=0, version=1, body=b"{}", route="chat"):
        self.router.from_client(peer, client.Request(version, request_id, route, Raw(encode(body))))
        self.router.flush()

    def output(self, request_id, data):
        self.router.from_worker(b"w", pool.Output([], [request_id], [1], [data], []))
        self.router.flush()

    def statuses(self, peer):
        return [end.error.status for chunks in self.heard.get(peer, []) for end in chunks.ends]

    def _send(self, peer, frame):
        outcome = self.outcomes.get(peer, Sent.QUEUED)
        if outcome is Sent.QUEUED:
            self.heard.setdefault(peer, []).append(Decoder(client.ToClient).decode(frame))
        return outcome


@pytest.mark.parametrize(
    ("change", "status"), [({"version": 2}, 400), ({"body": b"x" * 200}, 413), ({"route": "x" * 2**18}, 431)]
)
def test_the_router_refuses_what_it_can_see_without_looking_inside(change, status):
    lone = LoneRouter(max_request_bytes=100)
    lone.request(b"a", **change)
    assert (lone.statuses(b"a"), lone.to_workers) == ([status], [])


@pytest.mark.parametrize(
    ("change", "ends"),
    [
        ({"route": 5}, [400]),
        ({7: 5}, [400]),
        ({"body": Raw(b"\x91" * 5000 + b"\0")}, [400]),
        ({"route": 5, "id": 0}, []),
        ({"id": -1}, []),
        ({"type": "x"}, []),
    ],
)
def test_a_malformed_request_is_ended_if_it_has_an_id_of_its_own(change, ends):
    lone = LoneRouter()
    lone.request(b"a", request_id=0)
    with pytest.raises(UndecodableError) as caught:
        Decoder(client.FromClient).decode(encode({"type": "request", "version": 1, "id": 1, "body": {}} | change))
    lone.router.from_unreadable_client(b"a", caught.value)
    lone.router.flush()
    unreadable, *chunks = sorted(lone.heard[b"a"], key=lambda message: isinstance(message, client.Chunks))
    assert (
        isinstance(unreadable, client.Unreadable) and [end.error.status for each in chunks for end in each.ends] == ends
    )


def test_responses_that_stalled_clients_leave_unread_are_counted_and_the_oldest_are_dropped():
    lone = LoneRouter(max_request_memory=2**20)
    for number in range(1, 9):
        lone.request(peer := b"%d" % number)
        lone.outcomes[peer] = Sent.FULL
        lone.output(number, b"x" * 100_000)
    lone.request(b"large", body=b"x" * 100_000), lone.request(b"small")
    assert (lone.statuses(b"large"), lone.statuses(b"small")) == ([429], [])
    for _ in range(41):
        lone.router.beat(), lone.router.flush()
    assert [mailbox.peer for mailbox in lone.router._mailboxes._stalled] == [b"7", b"8"] and len(lone.router._open) == 3
    lone.request(b"later", body=b"x" * 100_000)
    assert lone.statuses(b"later") == []


def test_a_full_queue_answers_429_and_evicts_nobody():
    lone = LoneRouter(max_num_seqs=1, max_queued_requests=1)
    for request_id in range(3):
        lone.request(b"a", request_id)
    assert lone.statuses(b"a") == [429]
    assert [type(message) for message in lone.to_workers] == [pool.Assign] * 2


def test_two_clients_with_one_id_do_not_abort_each_other():
    lone = LoneRouter()
    lone.request(b"a", 7)
    lone.request(b"b", 7)
    lone.router.from_client(b"a", client.Abort(7))
    lone.output(2, b"for b")
    assert (lone.statuses(b"a"), lone.heard[b"b"][-1].data) == ([499], [b"for b"])


def test_results_find_their_clients_in_whatever_order_they_come():
    lone = LoneRouter()
    lone.router.from_scheduler(b"s", replicas.ReplicaState(0, 0))
    for peer in (b"a", b"b"):
        lone.router.from_client(peer, commands.ResetPrefixCache(id=7))
    for_a, for_b = (message.id for message in lone.to_scheduler)
    lone.router.from_scheduler(b"s", commands.Result(for_b, "no"))
    lone.router.from_scheduler(b"s", commands.Result(for_a))
    lone.router.flush()
    assert lone.heard == {b"a": [commands.Result(7)], b"b": [commands.Result(7, "no")]}


def test_an_id_that_is_used_again_gets_nothing_of_its_last_request():
    lone = LoneRouter()
    lone.request(b"a", 7)
    lone.router.from_client(b"a", client.Abort(7))
    lone.router.flush()
    lone.request(b"a", 7)
    lone.output(1, b"late")
    lone.output(2, b"new")
    assert [data for chunks in lone.heard[b"a"] for data in chunks.data] == [b"new"]
    assert lone.statuses(b"a") == [499]


def test_an_id_that_is_still_open_is_not_taken_over():
    lone = LoneRouter()
    lone.request(b"a", 7)
    lone.request(b"a", 7)
    assert "still open" in lone.heard[b"a"][0].message and len(lone.to_workers) == 1


def test_a_client_that_stops_reading_is_cut_off_at_its_limit_and_slows_nobody():
    lone = LoneRouter(max_unread_bytes=1000)
    lone.request(b"slow")
    lone.request(b"quick")
    lone.outcomes[b"slow"] = Sent.FULL
    for _ in range(100):
        lone.output(1, b"x" * 100)
        lone.output(2, b"x" * 100)
    assert pool.Cancel(1) in lone.to_workers and len(lone.heard[b"quick"]) == 100
    del lone.outcomes[b"slow"]
    lone.router.flush()
    assert lone.statuses(b"slow") == [408] and len(lone.heard[b"slow"]) < 15


def test_a_client_that_is_gone_is_found_out_even_while_its_request_is_silent():
    lone = LoneRouter()
    lone.request(b"a")
    lone.outcomes[b"a"] = Sent.GONE
    lone.router.beat()
    lone.router.flush()
    assert lone.to_workers[-1] == pool.Cancel(1) and not lone.router.has_unsent


def test_draining_refuses_new_work_and_ends_with_the_last_request():
    lone = LoneRouter()
    lone.request(b"a", 0)
    lone.router.from_launcher(control.Drain())
    lone.request(b"a", 1)
    assert (lone.statuses(b"a"), lone.to_launcher) == ([503], [])
    lone.router.from_worker(b"w", pool.Output(ends=[client.End(1)]))
    lone.router.flush()
    assert lone.to_launcher == [control.Drained()]


@pytest.mark.parametrize("at_once", [True, False])
def test_requests_spread_evenly_and_stay_where_they_are(at_once):
    rig = Rig(LONG, workers=3)
    rig.settle()
    for _ in range(12):
        (rig.submit if at_once else rig.ask)("/v1/completions", BODY)
    rig.settle()
    assert [worker.assigned for worker in rig.status().workers] == [4, 4, 4]


def test_a_request_blamed_for_two_deaths_fails_and_its_neighbour_does_not():
    rig = Rig(LONG)
    culprit, neighbour = (rig.submit("/v1/completions", BODY | {"stream": True}) for _ in range(2))
    for num_chunks in (5, 10):
        rig.run_until(lambda: len(culprit.chunks) > num_chunks)  # noqa: B023
        rig.kill_worker(next(iter(rig.workers)), Suspects(running=1))
        rig.add_worker()
    rig.settle()
    assert "killed or blocked two workers" in culprit.error.message
    assert (neighbour.error, len(neighbour.events())) == (None, 101)
