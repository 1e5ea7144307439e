"""The formats in which a checkpoint may store its matrices: a file for each, and a line of `FORMATS`."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from tailrace.engine.kernels.select import QUANTIZATIONS
from tailrace.engine.quantization import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from tailrace.engine.quantization.format import CheckpointFormat

__all__ = ["FORMATS", "CheckpointFormat", "quantization_at_load", "select_format"]

FORMATS: dict[str, Callable[[dict[str, Any]], CheckpointFormat]] = {  # by `quant_method`
    "awq": awq.parse,
    "compressed-tensors": compressed_tensors.parse,
    "fbgemm_fp8": fp8.parse,
    "fp8": fp8.parse,
    "gptq": gptq.parse,
    "modelopt": modelopt.parse,
    "mxfp4": mxfp4.parse,
}


def select_format(settings: dict[str, Any]) -> CheckpointFormat:
    """`settings` are from `quantization_config` of ipc/checkpoint.py."""
    if not settings:
        return CheckpointFormat()
    if (method := settings["quant_method"]) not in FORMATS:
        raise ValueError(f"checkpoints quantized by {method} are not supported; these are: {', '.join(FORMATS)}")
    try:
        return FORMATS[method](settings)
    except (ValueError, msgspec.ValidationError, re.error) as error:
        raise ValueError(f"this variant of {method} is not supported: {error}") from None


def quantization_at_load(asked: str | None, settings: dict[str, Any]) -> str | None:
    """What is left to do of `--quantization`. As in vLLM, the flag may just name the format that a checkpoint has."""
    if asked is None or (not settings and asked in QUANTIZATIONS):
        return asked
    method = settings.get("quant_method")
    if method is None:
        raise ValueError(f"--quantization {asked} needs a checkpoint in that format, and this one is not quantized")
    if asked not in FORMATS or FORMATS[asked] is not FORMATS.get(method):
        raise ValueError(f"the checkpoint is already quantized, by {method}: leave out --quantization {asked}")
    return None
