"""Building transformers' modules from a checkpoint."""

from collections.abc import Callable
from typing import Any

import transformers
from torch import nn
from transformers.initialization import no_init_weights

from tailrace.engine.layers import Loader
from tailrace.engine.models.packing import pack_module, placeholder, quantized_linears


def read_config(raw: dict[str, Any]) -> Any:
    return transformers.CONFIG_MAPPING[raw["model_type"]].from_dict(raw, attn_implementation="sdpa")


def load_module(build: Callable[[], nn.Module], loader: Loader, *names: str, optional_level: str = "") -> nn.Module:
    """Each of its tensors is under the first of `names` that has it, with or without `model.` in front.

    Releases, and the versions of transformers that save them again, differ in that, and some lack an `optional_level`
    at the start of a tensor's name.
    """
    with no_init_weights():  # so the parameters' memory is never touched, and takes no room
        module = build()
    prefixes, views = [f"{root}{name}" for name in names for root in ("model.", "")], {}

    def places(key: str) -> list[str]:
        return [f"{prefix}.{own}" for prefix in prefixes for own in (key, key.removeprefix(optional_level))]

    quantized = quantized_linears(module, loader, places) if loader.weights.names else {}  # a dummy tower is floats
    for key, shell in module.state_dict().items():
        if key.removesuffix(".weight") in quantized:
            views[key] = placeholder(shell.shape, shell.dtype)
        else:
            name = next((each for each in places(key) if each in loader.weights.names), places(key)[0])
            views[key] = loader.weights.read(name, *shell.shape)
    module.eval().load_state_dict(views, assign=True)
    views.clear()
    pack_module(module, loader.backend, quantized, lambda done, total: None)
    return module
