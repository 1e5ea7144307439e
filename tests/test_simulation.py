"""The real cores under random step sizes, aborts, preemptions, races, replicas, deaths, and greedy and slow clients.

Set SIMULATIONS to run more seeds than the quick default. `-rP` shows the worst pause and the peak memory of each.
"""

import io
import os
import random
from collections import Counter, defaultdict
from functools import partial

import msgpack
import pytest

from tailrace.engine.scheduler.waiting import share_of
from tailrace.ipc.plans import Capacity, Pacing
from tests.rig import Rig
from tests.toy_rank import ToyRank

NUM_SLOTS = 16
CONTEXT = 96


def random_request(chance):
    stem = [300 + chance.randrange(2)] * chance.choice([1, 15, 16, 17, 33, 48])  # shared, for the prefix cache
    n = chance.choice([1, 1, 2, 3])
    return {
        "prompt": stem + [chance.randrange(260, 330) for _ in range(chance.choice([0, 1, 9]))],
        "seed": chance.randrange(3),
        "n": n,
        "best_of": n + chance.choice([0, 0, 0, 2]),
        "stream": chance.random() < 0.8,
        "priority": chance.choice([0, 0, 0, -1, 5]),
        "max_tokens": chance.choice([0, 1, 2, 20, 60, None]),
        "ignore_eos": chance.random() < 0.5,
        "stop": chance.choice([[], ["he"], ["inin", " a t"]]),
        "stop_token_ids": chance.choice([[], [270]]),
        "logprobs": chance.choice([None, 0]),
        "prompt_logprobs": chance.choice([None, None, 0]),
        "grammar": chance.choice([None, None, {"kind": "regex", "text": ".*"}]),
    }


def gathered(answer):
    """All that a client can tell apart from the steps and the cache hits."""
    unpacker = msgpack.Unpacker()
    unpacker.feed(answer.data)
    records = list(unpacker)
    assert [record["type"] for record in records if record["type"] != "delta"] == ["start", "usage"]
    choices = defaultdict(dict)
    for record in records[1:-1]:
        choice = choices[record.pop("index")]
        assert record.pop("type") == "delta" and "finish_reason" not in choice
        for name, value in record.items():
            choice[name] = choice[name] + value if name in choice else value
    return dict(choices), records[-1]["prompt_tokens"], records[-1]["completion_tokens"]


def texts_so_far(answer):
    texts = defaultdict(str)
    for record in msgpack.Unpacker(io.BytesIO(answer.data)):
        if record["type"] == "delta":
            texts[record["index"]] += record.get("text", "")
    return texts


def alone(body):
    capacity = Capacity(num_blocks=1000, max_num_batched_tokens=1000)
    rig = Rig(capacity=capacity, rank=partial(ToyRank, capacity), max_model_len=CONTEXT)
    return gathered(rig.ask("generate", body | {"priority": 0}))


def disturb(rig, chance, aborted):
    fault = chance.random()
    if fault < 0.15 and rig.workers:
        rig.kill_worker(chance.choice(list(rig.workers)))
    elif fault < 0.35 and len(rig.workers) < 3:
        rig.add_worker()
    elif fault < 0.40:
        aborted.add(victim := chance.choice(list(rig.answers)))
        rig.abort(victim)


def random_rig(chance, seed, **settings):
    steps_in_flight, num_states = chance.choice([1, 2]), chance.choice([0, 0, 2, 5, 40])
    capacity = Capacity(
        num_blocks=chance.choice([6, 9, 40]),
        windows=chance.choice([(None,), (None,), (20,), (None, 7, 7), (None, 33, 16)]),
        num_states=num_states,
        max_num_batched_tokens=chance.choice([3, 16, 200]),
        steps_in_flight=steps_in_flight,
        max_drafts=0 if num_states and steps_in_flight > 1 else chance.choice([0, 1, 5]),
        max_idle_blocks=chance.choice([None, 2]),
        max_idle_states=chance.choice([None, 2]),
        drafts_need_grammar=seed % 4 > 1,
        pacing=Pacing(budget_seconds=[None, 0.001, 0.02][seed % 3], overlaps_short_decodes=steps_in_flight == 1),
    )
    return Rig(
        capacity=capacity,
        rank=partial(ToyRank, capacity, seed),
        race=seed,
        workers=2,
        max_model_len=CONTEXT,
        max_num_seqs=chance.choice([2, 256]),
        enable_prefix_caching=chance.random() < 0.8,
        scheduling_policy="priority",
        max_queue_time=chance.choice([None, 1e6]),
        **settings,
    )


def finish(rig, bodies):
    """Each request ends once, and unless it fails, with the answer that it gets alone. Returns the errors."""
    rig.add_worker()
    rig.settle()
    for number, body in enumerate(bodies):
        answer = rig.answers[number]
        assert len(answer.ends) == 1
        if answer.error is None:
            assert gathered(answer) == alone(body)
    return {number: answer.error for number, answer in rig.answers.items() if answer.error}


def check_nothing_leaks(rig):
    status = rig.status()
    assert status.kv_blocks.free == status.kv_blocks.total
    assert (status.requests.running, status.requests.waiting) == (0, 0)
    assert not any(replica.rank.running or replica.rank.grammars for replica in rig.replicas)
    assert status.records == {"router": 0, "scheduler": 0, "worker": 0}
    assert not any(worker._by_log for worker in rig.workers.values())
    assert not any(load.requests or load.num_choices.total() for load in rig.router._placements._balancer._loads)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SIMULATIONS", 40))))
def test_every_request_ends_once_with_the_right_bytes_and_nothing_leaks(seed):
    rig = random_rig(chance := random.Random(seed), seed)
    bodies, aborted = [random_request(chance) for _ in range(12)], set()
    crashes = chance.sample(range(len(bodies)), 2)  # a third, under a suspect that runs alone, would fail it
    for number, body in enumerate(bodies):
        rig.submit("generate", body)
        for _ in range(4):
            rig.run(chance.choice([1, 5, 40]))
            disturb(rig, chance, aborted)
        if number in crashes or chance.random() < 0.3:
            rig.replace_ranks(has_crashed=number in crashes)
    for number, error in finish(rig, bodies).items():
        assert (error.status, number in aborted) == (499, True)
    check_nothing_leaks(rig)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SIMULATIONS", 40))))
def test_requests_outlive_replicas_and_schedulers_or_fail_clearly_if_their_worker_died_too(seed):
    chance, kills_workers = random.Random(seed), seed % 2
    rig = random_rig(chance, seed, data_parallel_size=chance.choice([1, 2, 3]))
    bodies, aborted = [random_request(chance) for _ in range(10)], set()
    crashes, indices = chance.sample(range(len(bodies)), 2), range(len(rig.replicas))
    for number, body in enumerate(bodies):
        rig.submit("generate", body)
        for _ in range(4):
            rig.run(chance.choice([1, 5, 40]))
            if (fault := chance.random()) < 0.12:
                rig.kill_scheduler(chance.choice(indices))
            elif fault < 0.24:
                rig.kill_ranks(chance.choice(indices))
            elif fault < 0.65:
                rig.start(chance.choice(indices))
            elif kills_workers:
                disturb(rig, chance, aborted)
        if number in crashes:
            rig.kill_ranks(chance.choice(indices), has_crashed=True)
    for index in indices:
        rig.start(index)
    for number, error in finish(rig, bodies).items():
        if number not in aborted:
            assert kills_workers and error.status == 503 and "died together" in error.message
            whole = alone(bodies[number])[0]
            for index, text in texts_so_far(rig.answers[number]).items():
                assert whole[index].get("text", "").startswith(text)
    check_nothing_leaks(rig)


def greedy_request(chance):
    return {
        "prompt": [chance.randrange(260, 330) for _ in range(chance.choice([1, 60]))],
        "n": chance.choice([40, 100, 256]),
        "max_tokens": chance.choice([1, 30]),
        "ignore_eos": chance.random() < 0.3,
        "stream": chance.random() < 0.5,
        "logprobs": chance.choice([None, 0]),
        "prompt_logprobs": chance.choice([None, None, 0]),
    }


class Gauges:
    """The most that the budget counted, and the most steps in a row that a request of one choice had to sit out.

    A step does not count if the engine is full and nobody is above its share: that is an ordinary wait in the queue.
    """

    def __init__(self, rig):
        self.peak_bytes = self.worst_pause = 0
        self._rig, self._plan, self._pauses = rig, rig.scheduler._batcher.plan, {}
        rig.scheduler._batcher.plan = self._plan_and_measure

    def _plan_and_measure(self, *arguments):
        self.peak_bytes = max(self.peak_bytes, self._rig.router._budget.num_used)
        plan, batcher = self._plan(*arguments), self._rig.scheduler._batcher
        held = Counter(sequence.request for sequence in batcher.running.values())
        if plan and (held.total() < NUM_SLOTS or max(held.values()) > share_of(NUM_SLOTS)):
            waiting = [each for each in batcher.waiting if len(each.sequences) == 1]
            self._pauses = {request.id: self._pauses.get(request.id, 0) + 1 for request in waiting}
            self.worst_pause = max([self.worst_pause, *self._pauses.values()])
        return plan


@pytest.mark.parametrize("seed", range(int(os.environ.get("SIMULATIONS", 40)) // 5))
def test_greedy_and_slow_clients_cost_an_ordinary_request_no_byte_and_little_time(seed):
    chance, budget = random.Random(seed), 2**20
    capacity = Capacity(num_blocks=200, max_num_batched_tokens=200, steps_in_flight=chance.choice([1, 2]))
    limits = {"max_model_len": CONTEXT, "max_num_seqs": NUM_SLOTS, "max_request_memory": budget}
    rig = Rig(capacity=capacity, rank=partial(ToyRank, capacity, seed), race=seed, workers=2, **limits)
    gauges, ordinary, greedy = Gauges(rig), [], []
    for _ in range(6):
        greedy.append(rig.submit("generate", greedy_request(chance)))
        rig.run(chance.choice([5, 40]))
        body = random_request(chance) | {"n": 1, "best_of": 1, "priority": 0}
        ordinary.append((rig.submit("generate", body), body))
        rig.is_stalled = chance.random() < 0.3
        rig.run(chance.choice([5, 100]))
        if chance.random() < 0.3:
            rig.kill_worker(chance.choice(list(rig.workers)))
            rig.add_worker()
    rig.is_stalled = False
    rig.router.flush()
    rig.settle()

    print(f"worst pause: {gauges.worst_pause} steps; peak memory: {gauges.peak_bytes:,} of {budget:,} bytes")
    assert all(len(answer.ends) == 1 and gathered(answer) == alone(body) for answer, body in ordinary)
    assert all(len(each.ends) == 1 and (each.error is None or each.error.status in (400, 429)) for each in greedy)
    assert gauges.worst_pause <= 12 and gauges.peak_bytes <= budget and rig.router._budget.num_used == 0
    assert rig.status().records == {"router": 0, "scheduler": 0, "worker": 0}
