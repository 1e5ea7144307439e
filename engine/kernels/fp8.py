"""`--quantization fp8`: an ordinary weight as e4m3, with a scale for each output."""

import torch
from torch import Tensor

from tailrace.engine.kernels.caches import FP8
from tailrace.engine.kernels.quantized import Weight8

BAND_WEIGHTS = 1 << 20  # so many are widened to float32 at a time


def quantize_fp8(weight: Tensor) -> Weight8:
    outputs, inputs = weight.shape
    codes = torch.empty(outputs, inputs, dtype=FP8, device=weight.device)
    scales = torch.empty(outputs, 1, device=weight.device)
    rows = -(-BAND_WEIGHTS // inputs)
    for start in range(0, outputs, rows):
        band = slice(start, start + rows)
        values = weight[band].to(torch.float32, copy=True)
        scales[band] = values.abs().amax(1, keepdim=True).clamp_min(1e-30) / torch.finfo(FP8).max
        codes[band] = values.div_(scales[band])
    return Weight8(codes=codes, scales=scales, group_size=inputs, inputs=inputs)
