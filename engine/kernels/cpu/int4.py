"""`--quantization int4`: ordinary weights as 4.25 bits each, with no calibration.

1. Each input's weights are divided by their typical size, and its activations are multiplied by it. A model tends to
   have small weights where its activations are large, and those are the weights whose errors matter most.
2. Each group of 64 inputs is turned by a Hadamard matrix, after which its weights are close to normally distributed.
3. Each turned group takes the best of a few scales, and each weight the nearest of 16 values made for such groups.
"""

import struct
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from tailrace.engine.kernels.quantized import Weight4

TURNED_GROUP = 64
# Fitted to normally distributed groups by Lloyd's algorithm, for these places of a group's largest weight. The table is
# lopsided on purpose, since a negative scale then gives a second table. The error is 8.2% of a weight's typical size.
TABLE = (-68, -54, -43, -34, -26, -19, -12, -5, 1, 8, 14, 21, 28, 36, 46, 59)
PEAKS = (-72, -67, -62, -57, 57, 63)
CODEBOOK = struct.pack("16i6f", *TABLE, *PEAKS)  # see csrc/int4.h
BAND_ROWS = 64
LEAST_INPUT_SCALE = 1 / 16  # for an input whose weights are all but zero


def quantize_int4(native: ModuleType, pool: object, weights: Sequence[Tensor]) -> tuple[list[Weight4], Tensor]:
    """Contiguous bfloat16 weights of one shape as turned ones, and the scales of the inputs that they share."""
    outputs, inputs = weights[0].shape
    shares = torch.zeros(len(weights), -(-outputs // BAND_ROWS), inputs)
    for weight, sums in zip(weights, shares, strict=True):
        native.sum_input_shares(pool, weight.data_ptr(), outputs, inputs, BAND_ROWS, sums.data_ptr())
    input_scales = _typical_sizes(shares.flatten(0, 1))

    factors, groups, turned = 1 / input_scales, -(-inputs // TURNED_GROUP), []
    for weight in weights:
        codes, scales = (
            torch.empty(outputs, groups * TURNED_GROUP // 2, dtype=torch.uint8),
            torch.empty(outputs, groups),
        )
        source = weight.data_ptr(), factors.data_ptr(), outputs, inputs
        native.quantize_int4(pool, CODEBOOK, *source, codes.data_ptr(), scales.data_ptr())
        turned.append(
            Weight4(codes=codes, scales=scales, group_size=TURNED_GROUP, inputs=groups * TURNED_GROUP, table=TABLE)
        )
    return turned, input_scales


def _typical_sizes(shares: Tensor) -> Tensor:
    """From `[bands, inputs]` squares, by a harmonic mean, in which a band with small weights for an input prevails.

    Of attention's fused matrix, only the values' rows are small where activations are large, and nearly all of the loss
    is theirs. A plain mean would follow the queries and keys.
    """
    totals = shares.mean(1, keepdim=True)
    relative = (shares / totals).where(totals > 0, 1).clamp_min(LEAST_INPUT_SCALE**2)
    squares = 1 / (1 / relative).mean(0)
    return (squares / squares.mean()).sqrt().clamp_min(LEAST_INPUT_SCALE)
