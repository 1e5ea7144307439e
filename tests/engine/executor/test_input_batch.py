"""What a forward pass is given, whichever sequences come and go."""

import random

import numpy as np
import pytest
import torch

from tailrace.engine.executor import block_table
from tailrace.engine.executor.block_table import BlockTable, DeviceBlockTable
from tailrace.engine.executor.cache_layout import TableView
from tailrace.engine.executor.input_batch import InputBatch, RowStates
from tailrace.engine.executor.input_buffers import InputBuffers
from tests.engine.executor.rig import REQUESTS, Engine, new_sequence
from tests.engine.executor.test_executor import expected, pad

CPU = torch.device("cpu")
ONE_VIEW = [TableView(0, 1)]


def test_the_device_table_follows_any_changes_of_blocks_slots_and_rows():
    chance, source, blocks = random.Random(0), BlockTable(5, 300, num_groups=2), [([], []) for _ in range(5)]
    views = [TableView(1, 1), TableView(0, 2), TableView(1, 3)]
    table = DeviceBlockTable(source, views, 5, CPU)
    for step in range(300):
        if chance.random() < 0.3:
            source.clear(slot := chance.randrange(5))
            blocks[slot] = [], []
        source.append(slot := chance.randrange(5), [step], group := chance.randrange(2))
        blocks[slot][group].append(step)
        if step % 3 == 0:
            slots = np.array(chance.sample(range(5), chance.randint(1, 5)))
        table.update(slots)
        for (group, stride), rows in zip(views, table.tensor, strict=True):
            for row, slot in zip(rows, slots, strict=False):
                assert row[: len(blocks[slot][group])].tolist() == [block * stride for block in blocks[slot][group]]


def test_only_a_new_block_is_sent_to_the_device(monkeypatch):
    source, slots, sent = BlockTable(2, 100), np.array([1, 0]), []
    table = DeviceBlockTable(source, ONE_VIEW, 2, CPU)
    source.append(0, list(range(99)))
    table.update(slots)
    monkeypatch.setattr(block_table, "upload", lambda array, _: sent.append(array.tolist()) or torch.from_numpy(array))
    table.update(slots)
    source.append(0, [7])
    table.update(slots)
    assert sent == [[199], [7]]


def test_a_padded_pass_keeps_each_row_one_sequence_and_writes_its_padding_to_the_spare_block():
    batch = InputBatch(2, 32)
    for index, prompt in enumerate([[3, 4, 5], [6]]):
        batch.block_table.append(batch.add(new_sequence(index, prompt, [], {})), [index + 1])
    rows = batch.next_rows([0, 1], [3, 1])
    rows.states = RowStates(np.array([0, 4]), np.array([(0, 3, 5), (1, 1, 4), (1, 2, 6), (1, 3, 7), (1, 4, 8)]).T)
    rows.add_drafts(1, [7, 8])
    buffers = InputBuffers(8, 8, DeviceBlockTable(batch.block_table, ONE_VIEW, 8, CPU), spare_block=9)
    buffers.load(rows)
    paged = buffers.paged_batch(8)
    assert buffers.token_ids.tolist() == [3, 4, 5, 6, 7, 8, 0, 0]
    assert paged.query_starts.tolist() == [0, 3, *[6] * 7]
    assert paged.context_lengths.tolist() == [3, 3, *[0] * 6]
    assert paged.slots[0].tolist() == [16, 17, 18, 32, 33, 34, 144, 144]
    assert (paged.state_sources.tolist(), paged.state_targets.tolist()) == ([0, 4, *[0] * 6], [0, 0, 5, 4, 6, 7, 0, 0])
    rows.states = None  # as in a warm-up
    buffers.load(rows)
    assert not paged.state_sources.any() and not paged.state_targets.any()


@pytest.mark.parametrize("max_num_seqs", [1, 3])
def test_a_slot_that_is_reused_while_its_last_step_is_in_flight_keeps_nothing_of_it(max_num_seqs):
    engine = Engine(prepare=pad, max_num_seqs=max_num_seqs, async_scheduling=True)
    stops_early = ([5], {"logit_bias": {9: 50.0}, "presence_penalty": 1.0, "stop_token_ids": [9]})
    outputs = engine.together([each for request in REQUESTS for each in (stops_early, request)])
    assert outputs[1::2] == expected()
    assert all(output.token_ids == [9] for [output] in outputs[::2])
