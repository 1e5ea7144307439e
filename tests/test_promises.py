"""What holds across all of the cores, in memory: nothing piles up, nothing slows down, and a seed means one thing."""

import gc
import json
import statistics
import tracemalloc
from functools import partial
from pathlib import Path

import pytest

from tailrace import Formatter
from tailrace.ipc.plans import Capacity
from tests.rig import Rig
from tests.servers import model_folder
from tests.toy_rank import ToyRank
from tests.workers.protocols.openai.answers import CHAT, COMPLETIONS, PARSERS, TOOLS, ask, body_for, steps_of

ENDLESS = {"prompt": "Hi", "max_tokens": 8000, "ignore_eos": True, "stream": True}


class Failing(Formatter):
    name = "failing"

    def format(self, delta):
        raise RuntimeError("as intended")


class Plain(Formatter):
    name = "plain"

    def format(self, delta):
        return delta.text.encode()


class Awaiting(Formatter):
    name = "awaiting"

    async def format(self, delta):
        return delta.text


def test_thousands_of_requests_of_every_fate_leave_nothing_and_evict_no_live_one(caplog):
    caplog.set_level("CRITICAL", "tailrace.workers")
    rig = Rig([[[300]] * 8000], plugins=[Failing], workers=2, max_queued_requests=0)
    live = rig.submit(COMPLETIONS, ENDLESS | {"max_tokens": 600})
    fates = [{"max_tokens": 2}, {"max_tokens": 2, "stop": "om"}, {"output_formatter": "failing"}, {"top_p": 7}, {}]

    def crowd(num_rounds):
        """How many objects there are afterwards."""
        for _ in range(num_rounds):
            first = len(rig.answers)
            answers = [rig.submit(COMPLETIONS, ENDLESS | fate) for fate in fates * 40]
            rig.run_until(lambda: answers[-1].chunks)  # noqa: B023 - it is called at once
            for number in range(first + len(fates) - 1, len(rig.answers), len(fates)):
                rig.abort(number)
            rig.run_until(lambda: all(answer.ends for answer in answers))  # noqa: B023
            assert [answer.error and answer.error.status for answer in answers] == [None, None, 500, 400, 499] * 40
            rig.answers |= dict.fromkeys(range(first, len(rig.answers)), answers[0])
        rig.settle()
        assert rig.status().records == {"router": 0, "scheduler": 0, "worker": 0}
        gc.collect()
        return len(gc.get_objects())

    before = crowd(5)
    assert "".join(event["choices"][0]["text"] for event in live.events()[:-1]) == "om" * 600
    assert crowd(5) - before < 200


@pytest.mark.parametrize(
    ("opening", "piece"),
    [("", " word"), ("", "<|im_start|>"), ("", None), ('<tool_call>{"name": "water", "arguments": {"bed": "', " word")],
    ids=["words", "skipped special tokens", "invalid bytes", "long arguments"],
)
def test_a_late_token_takes_no_more_scratch_memory_than_an_early_one(opening, piece):
    """Work that grows with the output shows as copies of it, and can be weighed where it could not be timed."""
    step = steps_of(piece)[0] if piece else steps_of("\N{GRINNING FACE}")[-1]
    rig = Rig([steps_of(opening) + [step] * 200 + [step * 20_000] + [step] * 200], max_model_len=30_000, **PARSERS)
    [worker], scratch = rig.workers.values(), []

    def weighed(handle, message):
        tracemalloc.start()
        handle(message)
        scratch.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    worker.handle = partial(weighed, worker.handle)
    body = body_for(CHAT, tools=TOOLS, stop=["never"], stream=True, max_tokens=None)
    assert rig.ask(CHAT, body).events()[-1] == "[DONE]"
    assert statistics.median(scratch[-150:]) < statistics.median(scratch[50:150]) + 500


@pytest.mark.parametrize("formatter", ["plain", "awaiting"])
def test_a_worker_beats_between_a_users_calls_even_while_it_rebuilds(formatter):
    rig = Rig([[[300]] * 200], plugins=[Plain, Awaiting])
    answer = rig.submit(COMPLETIONS, ENDLESS | {"max_tokens": 200, "output_formatter": formatter})
    rig.run_until(lambda: len(answer.chunks) >= 100)
    rig.kill_worker(*rig.workers)
    rig.num_beats = 0
    rig.add_worker()
    rig.settle()
    assert answer.data == b"om" * 200 and rig.num_beats >= 200


def test_every_eos_id_of_the_generation_config_stops_unless_it_is_early_or_ignored(tmp_path):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).symlink_to(Path(model_folder(), name))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 7, 9]}))
    rig = Rig([[[300], [eos], [300], [300]] for eos in (2, 7, 9)], model=str(tmp_path))

    def ending(**fields):
        [choice], usage = ask(rig, COMPLETIONS, max_tokens=4, **fields)
        return choice["text"], choice["finish_reason"], usage["completion_tokens"]

    for seed in range(3):
        assert ending(seed=seed) == ("om", "stop", 2)
        assert ending(seed=seed, ignore_eos=True) == ending(seed=seed, min_tokens=2) == ("om" * 3, "length", 4)


def test_no_eos_id_is_drawn_before_min_tokens():
    import torch

    from tailrace.engine.executor.input_batch import InputBatch
    from tailrace.engine.executor.sampling.sampler import Sampler
    from tailrace.engine.kernels import select_backend
    from tests.engine.executor.rig import new_sequence

    batch = InputBatch(2, 4)
    sampler = Sampler(select_backend("plain", num_threads=1), 2, 5, [0, 1, 2], reports_processed=False)
    for index, min_tokens in enumerate([0, 1]):
        new = new_sequence(index, [4], [], {"temperature": 0, "min_tokens": min_tokens})
        sampler.start(batch.add(new), new)
    drawn = sampler.sample(batch.next_rows([0, 1], [1, 1]), torch.tensor([[9.0, 8, 7, 6, 5]] * 2))
    assert drawn.token_ids.tolist() == [0, 3]


def test_a_seed_gives_the_same_tokens_on_both_endpoints_streamed_or_whole_with_any_pool():
    capacity = Capacity(num_blocks=100, max_num_batched_tokens=100)
    fields = {"max_tokens": 20, "ignore_eos": True, "return_token_ids": True}

    def token_ids(workers, route, seed):
        rig = Rig(capacity=capacity, rank=partial(ToyRank, capacity), workers=workers)
        prompt = rig.ask("/tokenize", {"messages": body_for(CHAT)["messages"]}).json()["tokens"]
        [choice], _ = ask(rig, route, seed=seed, **fields, **({} if route == CHAT else {"prompt": prompt}))
        return tuple(choice["token_ids"])

    outputs = {token_ids(workers, route, 5) for workers in (1, 3) for route in (CHAT, COMPLETIONS)}
    assert len(outputs) == 1 and token_ids(1, CHAT, 6) not in outputs
