"""Models that wrap a decoder with towers for images or sound, and keep its keys one level down in config.json.

The launcher and the workers need a few of those keys, and cannot ask a family's file, which imports torch.
"""

from typing import Any

# By the wrapper's `model_type`: what transformers assumes where its `text_config` is silent. Gemma 3's releases rely
# on it even for the size of the vocabulary.
_TIED = {"tie_word_embeddings": True}
WRAPPERS: dict[str, dict[str, Any]] = {
    "gemma3": {"model_type": "gemma3_text", "vocab_size": 262208, "max_position_embeddings": 131072, **_TIED},
    "gemma4": {"model_type": "gemma4_text", **_TIED},
    "gemma4_unified": {"model_type": "gemma4_unified_text", **_TIED},
    "idefics3": {"model_type": "llama"},
    "kimi_k25": {"model_type": "deepseek_v3", **_TIED},
    "llama4": {"model_type": "llama4_text"},
    "mistral3": {"model_type": "mistral", **_TIED},
    "qwen2_5_vl": {"model_type": "qwen2_5_vl_text"},
    "qwen3_5": {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text"},
    "qwen3_vl": {"model_type": "qwen3_vl_text"},
    "qwen3_vl_moe": {"model_type": "qwen3_vl_moe_text"},
}


def unwrap(config: dict[str, Any]) -> dict[str, Any]:
    """The config that the decoder would have by itself. That of a model that is not a wrapper stays as it is."""
    if (defaults := WRAPPERS.get(str(config.get("model_type")))) is None:
        return config
    inner = config.get("text_config") or config  # Qwen2.5-VL's releases have all the keys on one level
    if not isinstance(inner, dict):
        raise ValueError("config.json: text_config is not an object")
    text = defaults | {key: value for key, value in inner.items() if key != "architectures"}
    if text["model_type"] == config["model_type"]:
        text["model_type"] = defaults["model_type"]
    # Releases put this key on either level. To say yes is safe: a stored head that differs is used all the same.
    tied = (defaults | config).get("tie_word_embeddings") or inner.get("tie_word_embeddings")
    return text | {"tie_word_embeddings": bool(tied)}
