"""The formats in which a checkpoint may store its matrices: a file for each, and a line of `FORMATS`."""

from typing import Any

from tailrace.engine.quantization.format import CheckpointFormat
from tailrace.engine.quantization.unquantized import Unquantized

__all__ = ["FORMATS", "CheckpointFormat", "select_format"]

FORMATS: dict[str | None, type[CheckpointFormat]] = {  # by `quant_method`
    None: Unquantized,
}


def select_format(config: dict[str, Any]) -> CheckpointFormat:
    """The format that config.json names."""
    for key in ("quantization_config", "compression_config", "quantization"):
        if settings := config.get(key):
            method = str(settings.get("quant_method", key) if isinstance(settings, dict) else settings)
            if method not in FORMATS:
                raise ValueError(f"quantized checkpoints ({method}) are not supported: use the unquantized model")
            return FORMATS[method](settings)
    return FORMATS[None]({})
