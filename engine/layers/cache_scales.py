"""The scales that a checkpoint was calibrated with for an FP8 cache, which holds keys and values over them."""

import torch
from torch import Tensor

from tailrace.engine.kernels.caches import FP8
from tailrace.engine.layers.loader import Loader

# As compressed-tensors, ModelOpt, Quark and AutoFP8 name them, within an attention module.
_KEYS = ("k_scale", "k_proj.k_scale", "k_proj.output_scale", "kv_scale")
_VALUES = ("v_scale", "v_proj.v_scale", "v_proj.output_scale", "kv_scale")
# For engines that also round queries and attention's weights to FP8. Here those keep their precision.
_UNUSED = ("q_scale", "q_proj.q_scale", "q_proj.output_scale", "q_zero_point", "prob_scale", "prob_output_scale")
_ZERO_POINTS = ("k_zero_point", "v_zero_point")


def read_cache_scales(loader: Loader, num_kv_heads: int) -> Tensor | None:
    """`AttentionSpec.cache_scales` for all of a layer's heads. None if it has none, or the cache is not FP8."""
    weights, prefix = loader.weights, f"{loader.module}."
    stored = {name for name in (*_KEYS, *_VALUES, *_UNUSED, *_ZERO_POINTS) if prefix + name in weights.names}
    weights.unread -= {prefix + name for name in stored}
    if loader.backend.cache_dtype != FP8 or stored.isdisjoint(_KEYS + _VALUES):
        return None
    for name in stored.intersection(_ZERO_POINTS):
        if weights.view(prefix + name).float().any():
            raise ValueError(f"--kv-cache-dtype fp8 has no zero points, but tensor {prefix + name} is not zero")

    scales = torch.ones(num_kv_heads, 2)
    for column, names in enumerate((_KEYS, _VALUES)):
        for name in [prefix + name for name in names if name in stored][:1]:
            given = weights.view(name).float().flatten()
            if len(given) not in (1, num_kv_heads) or not ((given > 0) & given.isfinite()).all():
                raise ValueError(f"tensor {name} must hold one positive scale, or one for each of {num_kv_heads} heads")
            scales[:, column] = given
    return scales


def skip_cache_scales(loader: Loader) -> None:
    """For a model that reads none. With an FP8 cache they would change its answers, so they stay to be refused."""
    if loader.backend.cache_dtype != FP8:
        endings = tuple(f".{name}" for name in (*_KEYS, *_VALUES, *_UNUSED, *_ZERO_POINTS))
        loader.weights.unread -= {name for name in loader.weights.unread if name.endswith(endings)}
