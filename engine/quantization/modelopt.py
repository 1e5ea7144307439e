"""`quant_method: modelopt`, as NVIDIA's Model Optimizer writes it: FP8, NVFP4, or some modules in each."""

from typing import Any, Literal

import msgspec

from tailrace.engine.kernels.caches import FP8
from tailrace.engine.quantization.format import CacheScheme, CheckpointFormat, Rule, named
from tailrace.engine.quantization.nvfp4 import Nvfp4
from tailrace.engine.quantization.scaled import BY_CHANNEL, BY_TENSOR, ScaledBytes
from tailrace.engine.quantization.scheme import Scheme

NVFP4 = Nvfp4("weight", "weight_scale_2", divides=False)
SCHEMES: dict[str, Scheme] = {  # by `quant_algo`
    "FP8": ScaledBytes(FP8, BY_TENSOR),
    "W8A16_FP8": ScaledBytes(FP8, BY_TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": ScaledBytes(FP8, BY_CHANNEL),
    "FP8_PB_WO": ScaledBytes(FP8, (128, 128)),
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}


class Recipe(msgspec.Struct):
    """The algorithm that config.json names, for the model or for one module."""

    quant_algo: str | None = None  # None if only the KV cache is quantized

    @property
    def scheme(self) -> Scheme | None:
        if self.quant_algo and self.quant_algo.upper() not in SCHEMES:
            raise ValueError(f"quant_algo {self.quant_algo} is not one of {', '.join(SCHEMES)}")
        return SCHEMES[self.quant_algo.upper()] if self.quant_algo else None


class Config(Recipe):
    quantized_layers: dict[str, Recipe] = {}
    ignore: list[str] | None = None
    exclude_modules: list[str] | None = None
    kv_cache_quant_algo: Literal["FP8", "fp8"] | None = None
    kv_cache_scheme: CacheScheme | Literal["FP8"] | None = None


def parse(settings: dict[str, Any]) -> CheckpointFormat:
    config = msgspec.convert(settings.get("quantization", settings), Config)
    rules = [Rule(named(name), None) for name in config.ignore or config.exclude_modules or ()]
    if config.quant_algo != "MIXED_PRECISION":
        return CheckpointFormat([*rules, Rule("", config.scheme)])
    # The predicting layers are never read, so they may be in any scheme.
    recipes = {name: recipe for name, recipe in config.quantized_layers.items() if "mtp" not in name.split(".")}
    return CheckpointFormat([*rules, *(Rule(named(name), recipe.scheme) for name, recipe in recipes.items())])
