"""Every native family in a tiny shape, on the CUDA back end against plain torch: real, interpreted or pretended."""

import zlib
from functools import cache

import pytest
import torch
import transformers

from tailrace.engine.weights import RandomWeights
from tests.engine.executor.rig import new_folder
from tests.engine.models import test_attention_families, test_deepseek, test_native, test_recurrent
from tests.engine.models.rig import TINY

_ROTARY = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 3, 3]}}
_EXAMPLES = {
    test_native: ["llama, biases", "mistral", "qwen2", "qwen3", "mixtral", "qwen3 moe"],
    test_attention_families: [case for case in test_attention_families.CASES if case not in ("gemma 4", "llama 4")],
    test_recurrent: ["qwen3.5", "qwen3.5 moe", "qwen3-next", "nemotron, latent experts", "granite", "lfm2", "lfm2 moe"],
}
CASES = {case: module.CASES[case] for module, cases in _EXAMPLES.items() for case in cases} | {
    "deepseek": ("deepseek_v3", test_deepseek.BASE),
    "glm-4.7-flash": ("glm4_moe_lite", test_deepseek.BASE | test_deepseek.CASES["glm"][1]),
    "qwen2.5-vl": ("qwen2_5_vl_text", _ROTARY),
    "qwen3-vl": ("qwen3_vl_text", _ROTARY),
    "qwen3-vl moe": ("qwen3_vl_moe_text", _ROTARY | test_native.EXPERTS),
}
every_family = pytest.mark.parametrize("case", CASES)


@cache
def family(case, **changes):
    """A folder with a config alone, for `use_lively_weights`."""
    (model_type, options), folder = CASES[case], new_folder()
    transformers.AutoConfig.for_model(model_type, **TINY | options | changes).save_pretrained(folder)
    return folder


def use_lively_weights(monkeypatch):
    """Dummy weights are so small that attention is flat and a gate is idle. These are also alike on every device."""

    def read(self, name, *shape, dtypes=None):
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))) / 8
        if name.endswith(("A_log", "dt_bias")):
            return noise - 1.5  # states fade slowly, or a wrong one would hardly show
        return noise + (len(shape) == 1 and "bias" not in name)

    monkeypatch.setattr(RandomWeights, "read", read)


def requests(*lengths, max_tokens):
    """The bias decides every token by far more than rounding could, and the penalty makes each a new one."""
    sampling = {"temperature": 0, "logit_bias": {token: 900.0 - 30 * token for token in range(3, 3 + max_tokens)}}
    sampling |= {"presence_penalty": 2000.0, "max_tokens": max_tokens, "logprobs": 0, "prompt_logprobs": 0}
    return [([(7 * length + 13 * at) % 200 + 3 for at in range(length)], sampling) for length in lengths]


def logprobs(outputs):
    assert not any(output.error for [output] in outputs)
    return torch.tensor([each.logprob for [one] in outputs for each in (one.prompt_logprobs or []) + one.logprobs])
