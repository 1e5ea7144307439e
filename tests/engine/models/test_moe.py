"""How experts are stored, and how ranks share them."""

import pytest
import torch

from tests.engine.models import rig
from tests.engine.models.rig import assert_close, reference_logits, save_tiny

EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 40}


def save_stacked(folder, reference):
    rig.edit_tensors(folder, lambda _: {name: tensor.contiguous() for name, tensor in reference.state_dict().items()})


@pytest.mark.parametrize("is_stacked", [False, True])
@pytest.mark.parametrize("expert_parallel", [False, True])
def test_experts_are_read_and_shared_either_way(tmp_path, is_stacked, expert_parallel):
    reference = save_tiny(tmp_path, "qwen3_moe", **EXPERTS)
    if is_stacked:
        save_stacked(tmp_path, reference)
    assert_close(rig.sharded_logits(tmp_path, 3, expert_parallel=expert_parallel), reference_logits(reference))


def test_with_expert_parallel_a_rank_reads_only_its_own_experts(tmp_path):
    save_tiny(tmp_path, "qwen3_moe", **EXPERTS)
    stray = "model.layers.1.mlp.experts.4.up_proj.bias"
    rig.edit_tensors(tmp_path, lambda tensors: tensors | {stray: torch.zeros(40)})
    first, second = rig.on_ranks(2, lambda group: group)
    rig.load(tmp_path, group=first, expert_parallel=True)
    with pytest.raises(ValueError, match=stray):
        rig.load(tmp_path, group=second, expert_parallel=True)


def test_expert_parallel_needs_an_expert_for_each_rank(tmp_path):
    save_tiny(tmp_path, "qwen3_moe", **EXPERTS)
    with pytest.raises(ValueError, match="cannot share 5 experts among 6 ranks"):
        rig.sharded_logits(tmp_path, 6, expert_parallel=True)
