"""`quant_method: awq`. Codes and zeros are packed along the outputs, the even ones of a word first."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import torch
from torch import Tensor

from tailrace.engine.kernels.quantized import QuantizedWeight
from tailrace.engine.quantization.format import CheckpointFormat, all_but
from tailrace.engine.quantization.integers import WORD, PackedIntegers
from tailrace.engine.quantization.scheme import SCALES, GroupSize, Part, as_bytes, grouping

NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]
OLDER_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}
Layout = Literal["gemm", "GEMM"] | None


class Config(msgspec.Struct):
    bits: Literal[4] = 4
    group_size: GroupSize = 128
    zero_point: bool = True
    version: Layout = None
    format: Layout = None  # the same, by its other names
    checkpoint_format: Layout = None
    modules_to_not_convert: list[str] | None = None


@dataclass(frozen=True)
class Awq(PackedIntegers):
    def parts(self, outputs: int, inputs: int) -> dict[str, Part]:
        groups, words = grouping(self.group_size, inputs)[1], self.num_words(outputs)
        return {
            "qweight": Part((inputs, words), WORD, dummy=None),
            "qzeros": Part((groups, words), WORD, dummy=0x88888888),
            "scales": Part((groups, outputs), (torch.float16, *SCALES)),
        }

    def decode(self, tensors: dict[str, Tensor], inputs: int) -> QuantizedWeight:
        scales, pairs = tensors["scales"].T, as_bytes(tensors["qweight"])
        even, odd = pairs[: inputs - 1 : 2], pairs[1::2]
        # A byte on disk has two outputs of one input, and ours has two inputs of one output.
        packed = torch.stack([even & 15 | odd << 4, even >> 4 | odd & 240], dim=-1).flatten(1)
        packed, zeros = (_by_output(each)[: len(scales)] for each in (packed, self.unpack(tensors["qzeros"])))
        return self.weight(packed, scales, zeros, inputs)


def _by_output(by_nibble: Tensor) -> Tensor:
    return by_nibble.reshape(len(by_nibble), -1, 8)[..., NIBBLE_OF_OUTPUT].flatten(1).T


def parse(settings: dict[str, Any]) -> CheckpointFormat:
    config = msgspec.convert({OLDER_KEYS.get(key, key): value for key, value in settings.items()}, Config)
    return all_but(config.modules_to_not_convert, Awq(config.bits, config.group_size, not config.zero_point))
