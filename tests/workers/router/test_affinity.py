import json
import random

import pytest
from msgspec import Raw

from tailrace.ipc.codec import encode
from tailrace.ipc.pool import Assign, Output
from tailrace.workers.router.pool import Pool
from tests.rig import Rig


def text(seed, num_bytes=6000):
    return random.Random(str(seed)).randbytes(num_bytes // 2).hex()


def chat(name, num_turns, **fields):
    turns = [{"role": "user", "content": text((name, turn))} for turn in range(num_turns)]
    return {"seed": num_turns, "messages": [{"role": "system", "content": "Be brief."}, *turns], **fields}


def responses(name, num_turns):
    """A long run of tools' results, in which no item has a role."""
    items = [
        {"type": "function_call_output", "call_id": "1", "output": text((name, turn))} for turn in range(num_turns)
    ]
    return {"input": [{"role": "user", "content": "Go on."}, *items]}


def messages(name, num_turns):
    """The mark for Anthropic's cache moves to the last block each turn."""
    blocks = [{"type": "text", "text": text((name, turn))} for turn in range(num_turns)]
    blocks[-1]["cache_control"] = {"type": "ephemeral"}
    return {"messages": [{"content": [block], "role": "user"} for block in blocks], "system": "Be brief."}


class Placer:
    def __init__(self, num_workers=3, cache_bytes=2**24):
        self.pool, self.num_requests = Pool(self._sent, cache_bytes), 0
        for index in range(num_workers):
            self.pool.join(b"%d" % index, index)

    def place(self, body, *, ends=True):
        self.num_requests += 1
        self.pool.place(Assign(self.num_requests, "any", Raw(encode(body)), {}, "", 0))
        if ends:
            self.pool.remove(self.num_requests, tell_worker=False)
        return self.worker

    def _sent(self, name, _):
        self.worker = name


@pytest.mark.parametrize(
    ("build", "write"),
    [(chat, json.dumps), (chat, dict), (responses, json.dumps), (messages, lambda body: json.dumps(body, indent=1))],
)
def test_conversations_spread_over_the_workers_and_each_returns_to_its_own(build, write):
    placer, chance, names = Placer(), random.Random(0), list("abcdef")
    homes = {name: placer.place(write(build(name, 3))) for name in names}
    assert sorted(homes.values()) == [b"0", b"0", b"1", b"1", b"2", b"2"]
    for num_turns in range(4, 9):
        chance.shuffle(names)
        assert {name: placer.place(write(build(name, num_turns))) for name in names} == homes


@pytest.mark.parametrize("write", [json.dumps, dict])
def test_the_same_text_under_another_salt_is_another_conversation(write):
    placer = Placer()
    workers = [placer.place(write(chat("a", 4 + turn, cache_salt=salt, n=turn))) for turn, salt in enumerate("xyyx")]
    assert workers == [b"0", b"1", b"1", b"0"]


def test_a_conversation_leaves_a_worker_that_is_far_busier_or_has_died():
    placer = Placer(2)
    workers = [placer.place(chat("a", 10), ends=False) for _ in range(3)]
    assert set(workers) == {b"0", b"1"}
    placer.pool.lose(b"0")
    placer.pool.join(b"2", 0)
    assert placer.place(chat("b", 10)) == b"2"


def test_requests_avoid_a_worker_until_it_has_prepared_its_long_one():
    placer = Placer(2)
    assert placer.place(chat("a", 50), ends=False) == b"0"
    assert {placer.place({"prompt": "Hi"}, ends=False) for _ in range(5)} == {b"1"}
    placer.pool.hear_from(b"0", Output(prepared=[1]))
    assert placer.place({"prompt": "Hi"}) == b"0"


def test_the_router_forgets_what_the_worker_has_had_to_evict():
    placer = Placer(2, cache_bytes=100_000)
    assert [placer.place(chat(name, 8)) for name in "abcda"] == [b"0", b"1", b"0", b"1", b"0"]
    assert placer.place(chat("c", 8)) == b"1"


@pytest.mark.parametrize("caches", [True, False])
def test_a_whole_engine_keeps_a_conversation_on_one_worker_unless_it_caches_nothing(caches):
    rig = Rig([[[300]] * 50], workers=2, max_model_len=2**16, enable_prefix_caching=caches)
    rig.settle()
    for num_turns in range(3, 7):
        answer = rig.submit("/v1/chat/completions", chat("a", num_turns, stream=True))
        rig.run_until(lambda: answer.chunks)  # noqa: B023
        assert not any(member.num_unprepared_bytes for member in rig.router._pool._members.values())
        rig.settle()
    assert sorted(worker.assigned for worker in rig.status().workers) == ([0, 4] if caches else [2, 2])
    assert any(worker._context.piece_cache.num_bytes for worker in rig.workers.values()) == caches
