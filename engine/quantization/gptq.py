"""`quant_method: gptq`. Codes are packed along the inputs, and zeros along the outputs."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import torch
from torch import Tensor

from tailrace.engine.kernels.quantized import QuantizedWeight
from tailrace.engine.quantization.format import CheckpointFormat, Rule
from tailrace.engine.quantization.integers import WORD, PackedIntegers
from tailrace.engine.quantization.scheme import SCALES, Bits, GroupSize, Part, as_bytes, grouping

ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}


class Config(msgspec.Struct):
    bits: Bits
    group_size: GroupSize = -1
    sym: bool = True
    desc_act: bool | None = False
    static_groups: bool | None = False  # with this, `desc_act` leaves no trace in the tensors
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    format: Literal["gptq", "gptq_v2"] | None = None  # the same, by its other name
    pack_dtype: Literal["int32"] = "int32"
    is_marlin_format: bool = False
    adapter: object = None
    rotation: object = None
    dynamic: dict[str, dict[str, Any]] | None = None  # by regex: other settings, or none if it starts with "-:"

    def __post_init__(self) -> None:
        for key in ("is_marlin_format", "adapter", "rotation"):
            if getattr(self, key):
                raise ValueError(f"it has {key}")

    @property
    def scheme(self) -> "Gptq":
        return Gptq(self.bits, self.group_size, self.sym, (self.checkpoint_format or self.format) != "gptq_v2")


@dataclass(frozen=True)
class Gptq(PackedIntegers):
    has_lowered_zeros: bool  # the first version stores each zero less 1

    @property
    def _lowering(self) -> int:
        """Tools take it from a whole word, so a zero of 0 borrows from its neighbour."""
        return ONE_IN_EACH_CODE[self.bits] * self.has_lowered_zeros

    def parts(self, outputs: int, inputs: int) -> dict[str, Part]:
        groups, middles = grouping(self.group_size, inputs)[1], ONE_IN_EACH_CODE[self.bits] << self.bits - 1
        return {
            "qweight": Part((self.num_words(inputs), outputs), WORD, dummy=None),
            "qzeros": Part((groups, self.num_words(outputs)), WORD, dummy=middles - self._lowering),
            "scales": Part((groups, outputs), (torch.float16, *SCALES)),
            "g_idx": Part((inputs,), (torch.int32, torch.int64), is_optional=True),
        }

    def decode(self, tensors: dict[str, Tensor], inputs: int) -> QuantizedWeight:
        scales = tensors["scales"].T
        zeros = self.unpack(tensors["qzeros"] + self._lowering).T[: len(scales)]
        return self.weight(as_bytes(tensors["qweight"].T), scales, zeros, inputs, tensors.get("g_idx"))


def parse(settings: dict[str, Any]) -> CheckpointFormat:
    config, rules = msgspec.convert(settings, Config), []
    for pattern, changes in (config.dynamic or {}).items():
        scheme = None if pattern.startswith("-:") else msgspec.convert(settings | changes, Config).scheme
        rules.append(Rule(pattern.removeprefix("-:").removeprefix("+:"), scheme))
    return CheckpointFormat([*rules, Rule("", config.scheme)], bool(config.desc_act and not config.static_groups))
