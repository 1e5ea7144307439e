"""Vision towers: transformers' modules, with their matrices on our kernels, in front of a native decoder."""

# By the wrapper's `model_type`: a module of this package with a `load(raw, loader, decoder)`. It is imported only when
# it is used, since transformers takes seconds. `workers/images/reader.py` has the same families' image processors.
TOWERS = {
    "gemma3": "gemma3",
    "gemma4": "gemma4",
    "gemma4_unified": "gemma4_unified",
    "idefics3": "idefics3",
    "qwen2_5_vl": "qwen_vl",
    "qwen3_5": "qwen_vl",
    "qwen3_5_moe": "qwen_vl",
    "qwen3_vl": "qwen_vl",
    "qwen3_vl_moe": "qwen_vl",
}
