"""NaN in any weight fails the request or the start, and never gives an answer."""

import pytest
import torch

from tailrace.engine.weights import RandomWeights
from tests.engine.executor.rig import Engine
from tests.gpu.families import family

PROMPT = list(range(3, 40))


def damage(monkeypatch, module):
    read = RandomWeights.read

    def read_damaged(self, name, *shape):
        tensor = read(self, name, *shape)
        if name.endswith(f"{module}.weight"):
            tensor.view(-1)[5] = torch.nan
        return tensor

    monkeypatch.setattr(RandomWeights, "read", read_damaged)


@pytest.mark.parametrize(
    "settings",
    [{}, {"quantization": "int4", "kv_cache_dtype": "fp8"}, {"quantization": "int8"}, {"backend": "plain"}],
    ids=str,
)
@pytest.mark.parametrize(
    ("case", "module"),
    [
        *(("qwen3", f"0.self_attn.{part}_proj") for part in "qkvo"),
        ("qwen3", "0.mlp.gate_proj"),
        ("qwen3", "lm_head"),
        ("qwen3 moe", "0.mlp.gate"),
        ("deepseek", "0.self_attn.kv_a_proj_with_mqa"),
        ("deepseek", "0.self_attn.kv_b_proj"),
    ],
)
def test_a_damaged_matrix_fails_every_request(monkeypatch, case, module, settings):
    damage(monkeypatch, module)
    engine = Engine(family(case), kv_cache_tokens=256, **settings)
    for temperature in (0, 1):
        output = engine.generate(PROMPT, temperature=temperature)
        assert "NaN" in (output.error or "") and not output.token_ids


def test_a_damaged_norm_is_refused_by_name(monkeypatch):
    damage(monkeypatch, "1.self_attn.k_norm")
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn\.k_norm\.weight holds NaN"):
        Engine(family("qwen3"))


def test_one_broken_row_fails_alone_among_chunks_and_drafts(monkeypatch):
    engine = Engine(family("qwen3"), kv_cache_tokens=256, max_num_batched_tokens=16, speculative="ngram")
    model, sampling = engine.rank.runner.model, {"max_tokens": 12, "logit_bias": {7: 100.0}}
    embed, work = model.embed, [([7] * 9, sampling), ([5, 200, 6], sampling), (PROMPT, sampling)]
    monkeypatch.setattr(model, "embed", lambda ids: embed(ids).masked_fill_(ids[:, None] == 200, torch.nan))
    first, broken, last = (output for [output] in engine.together(work))
    assert "NaN" in broken.error and first.token_ids == last.token_ids == [7] * 12
