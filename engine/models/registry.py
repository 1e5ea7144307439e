"""The native families. Each is a module of this package with a `Config` and a `load(config, loader)`.

A model that wraps its decoder with a vision tower, as `qwen3_5` does, is listed in `ipc/wrappers.py`, which gives the
decoder's `model_type`.
"""

import importlib
from typing import Any, NamedTuple

from tailrace.engine.layers import Loader
from tailrace.engine.models.model import Model


class Family(NamedTuple):
    """Where a `model_type` has its code."""

    module: str  # imported only when it is used, since one with a vision tower needs transformers, which takes seconds
    architecture: str | None  # the class that config.json must name, if it names one; None accepts any

    @property
    def code(self) -> Any:
        return importlib.import_module(f"{__package__}.{self.module}")

    def load(self, raw: dict[str, Any], loader: Loader) -> Model:
        model: Model = self.code.load(self.code.Config.parse(raw), loader)
        return model


FAMILIES = {  # by `model_type`
    "deepseek_v3": Family("deepseek_v3", "DeepseekV3ForCausalLM"),
    "gemma3_text": Family("gemma3_text", "Gemma3ForCausalLM"),
    "gemma4_text": Family("gemma4_text", "Gemma4ForCausalLM"),
    "gemma4_unified_text": Family("gemma4_unified_text", "Gemma4UnifiedForCausalLM"),
    "glm4_moe": Family("glm4_moe", "Glm4MoeForCausalLM"),
    "glm4_moe_lite": Family("glm4_moe_lite", "Glm4MoeLiteForCausalLM"),
    "gpt_oss": Family("gpt_oss", "GptOssForCausalLM"),
    "granitemoehybrid": Family("granitemoehybrid", "GraniteMoeHybridForCausalLM"),
    "kimi_k2": Family("deepseek_v3", "DeepseekV3ForCausalLM"),
    "lfm2": Family("lfm2", "Lfm2ForCausalLM"),
    "lfm2_moe": Family("lfm2_moe", "Lfm2MoeForCausalLM"),
    "llama": Family("llama", "LlamaForCausalLM"),
    "llama4_text": Family("llama4_text", "Llama4ForCausalLM"),
    "minimax_m2": Family("minimax_m2", "MiniMaxM2ForCausalLM"),
    "ministral3": Family("ministral3", "Ministral3ForCausalLM"),
    "mistral": Family("mistral", "MistralForCausalLM"),
    "mixtral": Family("mixtral", "MixtralForCausalLM"),
    "nemotron_h": Family("nemotron_h", "NemotronHForCausalLM"),
    "phi3": Family("phi3", "Phi3ForCausalLM"),
    "qwen2": Family("qwen2", "Qwen2ForCausalLM"),
    "qwen2_5_vl_text": Family("qwen2_5_vl_text", None),
    "qwen3": Family("qwen3", "Qwen3ForCausalLM"),
    "qwen3_5_moe_text": Family("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
    "qwen3_5_text": Family("qwen3_5_text", "Qwen3_5ForCausalLM"),
    "qwen3_moe": Family("qwen3_moe", "Qwen3MoeForCausalLM"),
    "qwen3_next": Family("qwen3_next", "Qwen3NextForCausalLM"),
    "qwen3_vl_moe_text": Family("qwen3_vl_moe_text", None),
    "qwen3_vl_text": Family("qwen3_vl_text", None),
}


def find_family(raw: dict[str, Any]) -> Family | None:
    """A model that borrows a family's `model_type` for a class of its own is not of that family."""
    family = FAMILIES.get(str(raw.get("model_type")))
    if family and family.architecture and architecture(raw, family.architecture).lower() != family.architecture.lower():
        return None
    return family


def architecture(raw: dict[str, Any], default: str) -> str:
    names = raw.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else default
