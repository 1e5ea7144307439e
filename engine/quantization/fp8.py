"""`quant_method: fp8`: by block, as DeepSeek, Qwen and MiniMax release it, or by tensor or channel."""

from typing import Any, Literal

import msgspec

from tailrace.engine.kernels.caches import FP8
from tailrace.engine.quantization.format import CheckpointFormat, all_but
from tailrace.engine.quantization.scaled import BY_CHANNEL, BY_TENSOR, Block, ScaledBytes

SCALE_NAMES = ("weight_scale_inv", "weight_scale")  # despite its name, the first multiplies too


class Config(msgspec.Struct):
    fmt: Literal["e4m3"] | None = None
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    weight_block_size: Block | None = None
    expert_dtype: Literal["fp8"] | None = None
    store_dtype: Literal["fp8"] | None = None
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None


def parse(settings: dict[str, Any]) -> CheckpointFormat:
    config = msgspec.convert(settings, Config)
    blocks = [config.weight_block_size] if config.weight_block_size else [BY_TENSOR, BY_CHANNEL]
    schemes = (ScaledBytes(FP8, block, scale) for block in blocks for scale in SCALE_NAMES)
    return all_but(config.modules_to_not_convert or config.ignored_layers, *schemes)
