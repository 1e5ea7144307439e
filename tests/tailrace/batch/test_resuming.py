"""The runner and its files, against an engine that answers when and how a test tells it to."""

import json
import random
import threading
from contextlib import suppress
from itertools import islice

import pytest

from tailrace.batch import pending
from tailrace.batch.items import read_items
from tailrace.batch.provenance import Served
from tailrace.batch.results import open_results
from tailrace.batch.runner import run_items
from tailrace.errors import EngineError
from tailrace.ipc.client import Error
from tailrace.ipc.fingerprint import difference, fingerprint
from tailrace.ipc.model import ModelInfo
from tailrace.ipc.settings import Settings
from tailrace.launcher.model import resolve_model
from tests.rig import Rig
from tests.servers import model_folder

SERVED = Served(["m"], "a-b-c-d")


class Batch:
    def __init__(self, folder, count):
        self.source, self.out, self.pending = folder / "in", folder / "out", folder / "out.pending"
        self.source.write_text("".join(f"{number}\n" for number in range(1, count + 1)))
        self.answered = []

    def answer(self, item, done, **more):
        self.answered.append(item.number)
        done(json.dumps({"model": "m", "text": item.prompt, **more}, indent=1).encode())

    def run(self, send=None, served=SERVED, max_open=4, retry=False, overwrite=False):
        with open_results(str(self.out), str(self.source), overwrite) as results:
            results.read_finished(read_items(str(self.source), None, None), retry)
            results.begin(served)
            items = islice(read_items(str(self.source), None, None), results.num_rows, None)
            run_items(items, send or self.answer, results, max_open, None)

    def texts(self):
        rows = map(json.loads, self.out.read_bytes().splitlines())
        return [row["error"]["code"] if row["error"] else row["response"]["body"]["text"] for row in rows]

    def is_whole(self):
        return self.texts() == self.source.read_text().split() and not self.pending.exists()


def test_a_slow_row_holds_up_no_other_and_an_interrupt_loses_none_of_them(tmp_path):
    batch = Batch(tmp_path, 300)

    def send(item, done):
        if item.number == 300:
            raise KeyboardInterrupt
        if item.number != 2:
            batch.answer(item, done)

    with pytest.raises(KeyboardInterrupt):
        batch.run(send, max_open=2)
    assert batch.texts() == ["1"] and len(batch.answered) == 298
    batch.run()
    assert batch.is_whole() and batch.answered[298:] == [2, 300]


@pytest.mark.parametrize("seed", range(20))
def test_under_any_order_and_any_failures_each_row_is_answered_once(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(pending, "_MIN_BYTES_TO_COMPACT", 0)
    batch, chance, max_open = Batch(tmp_path, 60), random.Random(seed), 6

    def send(item, done):
        held.append((item, done))
        assert len(held) <= max_open
        if len(held) == max_open or item.number == 60:
            if (fate := chance.random()) < 0.05:
                raise KeyboardInterrupt
            item, done = held.pop(chance.randrange(len(held)))
            if fate < 0.1:
                done(Error(503, "gone"))
            elif fate < 0.2:
                done(Error(500, "failed"))
            else:
                batch.answer(item, done)

    def items_then_stop():
        yield from islice(read_items(str(batch.source), None, None), results.num_rows, None)
        raise KeyboardInterrupt

    for _ in range(6):
        held = []
        with (
            suppress(KeyboardInterrupt, EngineError),
            open_results(str(batch.out), str(batch.source), False) as results,
        ):
            results.read_finished(read_items(str(batch.source), None, None), chance.random() < 0.5)
            results.begin(SERVED)
            run_items(items_then_stop(), send, results, max_open + 1, None)
        for path in filter(lambda path: path.exists() and chance.random() < 0.5, (batch.out, batch.pending)):
            path.write_bytes(path.read_bytes() + b'{"id":"batch_req_12')  # as a kill leaves it
    batch.run(retry=True)
    assert batch.is_whole() and sorted(batch.answered) == list(range(1, 61))


def test_no_more_requests_are_open_than_allowed(tmp_path):
    batch, waiting = Batch(tmp_path, 30), []

    def send(item, done):
        waiting.append(item.number - len(batch.answered))
        threading.Timer(0.002, batch.answer, (item, done)).start()

    batch.run(send, max_open=3)
    assert batch.is_whole() and max(waiting) <= 3


def test_error_rows_are_tried_again_only_when_asked_and_their_lines_may_be_mended(tmp_path):
    batch = Batch(tmp_path, 4)
    batch.run(lambda item, done: done(Error(400, "no")) if item.number == 2 else batch.answer(item, done))
    batch.run()
    assert batch.texts() == ["1", "invalid_request_error", "3", "4"]
    batch.source.write_text("1\nmended\n3\n4\n")
    batch.run(retry=True)
    assert batch.is_whole() and batch.answered == [1, 3, 4, 2]


@pytest.mark.parametrize("retry", [False, True])
def test_results_of_other_input_are_left_alone(tmp_path, retry):
    (batch := Batch(tmp_path, 2)).run()
    for other in ("1\nb", "1"):
        batch.source.write_text(other)
        with pytest.raises(ValueError, match="row 2"):
            batch.run(retry=retry)
    assert batch.texts() == ["1", "2"]
    with open_results(str(batch.out), str(batch.source), False), pytest.raises(ValueError, match="another `tailrace"):
        batch.run()
    with pytest.raises(ValueError, match="is the input"), open_results(str(batch.source), str(batch.source), True):
        pass


@pytest.mark.parametrize("answered", [1, 2], ids=["written", "pending"])
@pytest.mark.parametrize(
    ("before", "after", "part"),
    [
        (SERVED, Served(["m"], "a-x-c-d"), "quantization"),
        (SERVED, Served(["m"]), "server"),
        (Served(["m"], "a-b-c-d-e-f"), Served(["base", "m"], "a-b-c-d-e-f", {"m": "a-b-c-d-e-x"}), "LoRA adapter"),
        (Served(["m"]), Served(["other"], "a-b-c-d"), "model"),  # rows with no fingerprint, as the first release's
    ],
)
def test_a_file_never_gets_the_rows_of_two_models(tmp_path, answered, before, after, part):
    batch = Batch(tmp_path, 3)

    def send(item, done):
        if item.number == answered:
            batch.answer(item, done)
        elif item.number == 3:
            done(Error(503, "gone"))

    with pytest.raises(EngineError):
        batch.run(send, before)
    with pytest.raises(ValueError, match=f"another {part}"):
        batch.run(served=after)
    assert batch.answered == [answered]
    batch.run(served=after, overwrite=True)
    assert batch.is_whole() and batch.answered == [answered, 1, 2, 3]


def test_a_run_stops_when_the_servers_weights_are_replaced(tmp_path):
    batch = Batch(tmp_path, 3)
    with pytest.raises(ValueError, match="weights have been replaced"):
        batch.run(lambda item, done: batch.answer(item, done, weight_versions=["0" if item.number < 3 else "1"]))
    assert batch.texts() == ["1", "2"]


def test_the_fingerprint_has_what_changes_an_answer_and_nothing_else():
    def of(**settings):
        return Rig(**settings).ask("/v1/models", {}).json()["data"][0]["fingerprint"]

    changes = [
        {},
        {"hf_overrides": {"rope_theta": 5}},
        {"kv_cache_dtype": "fp8"},
        {"default_chat_template_kwargs": {"a": 1}},
        {"override_generation_config": {"top_k": 5}},
    ]
    assert len({of(**each) for each in changes}) == len(changes)
    assert of(max_num_seqs=3, max_model_len=99) == of()


def test_an_adapters_fingerprint_follows_its_weights(tmp_path):
    settings = Settings(model=model_folder(), replay="trace", enable_lora=True, lora_modules=[f"a={tmp_path}"])
    (tmp_path / "adapter_config.json").write_text("{}")

    def of(weights):
        (tmp_path / "adapter_model.safetensors").write_bytes(weights)
        model = resolve_model(settings)
        return fingerprint(settings, model, [], model.adapters["a"])

    assert (difference(of(b"1"), of(b"1")), difference(of(b"1"), of(b"2"))) == (None, "LoRA adapter")


def test_an_adapters_rows_carry_its_fingerprint(tmp_path):
    (batch := Batch(tmp_path, 0)).source.write_text('{"body": {"prompt": "", "model": "a"}}\n{"body": {}}')
    batch.run(served=Served(["m", "a"], "base", {"a": "adapted"}))
    assert [json.loads(line)["fingerprint"] for line in batch.out.read_text().splitlines()] == ["adapted", "base"]


def test_the_first_releases_error_rows_for_routes_that_it_lacked_still_resume(tmp_path):
    lines = {"url": "/v1/embeddings", "body": {"input": "a"}}, {"body": {"input": "a"}}, {"body": {"prompt": "a"}}
    (batch := Batch(tmp_path, 0)).source.write_text("\n".join(map(json.dumps, lines)))
    rows = (
        {"id": f"batch_req_{digest}", "error": {}}
        for digest in ("ec0024b062b3b7f615521011cd23d069", "becc87c8ebd63d1f7744f9b8703b8c1e")
    )
    batch.out.write_text("".join(json.dumps(row) + "\n" for row in rows))
    batch.run()
    assert batch.answered == [3]


def test_a_fingerprint_that_results_have_stored_is_still_computed():
    model = ModelInfo(folder="", tokenizer_folder="", vocab_size=1, max_model_len=2, eos_token_ids=[], digest="d")
    assert fingerprint(Settings(model="m"), model, ["t", "t"]).startswith("d457ad61-69c5bc9b-7b9f99d9-b88924b8-")
