"""From a folder to a model. Whatever is wrong with the folder is a ValueError that names the cause."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tailrace.engine.distributed.group import RankGroup
from tailrace.engine.kernels.backend import Backend
from tailrace.engine.models.config import FAMILIES, architecture, is_native, parse_decoder
from tailrace.engine.models.model import Model
from tailrace.engine.models.native import DecoderReader
from tailrace.engine.models.weights import Checkpoint, RandomWeights
from tailrace.ipc.checkpoint import read_config


def load_model(
    folder: str | Path,
    backend: Backend,
    group: RankGroup,
    *,
    max_model_len: int,
    dummy: bool = False,
    trust_remote_code: bool = False,
    on_progress: Callable[[int, int], None] | None = None,
) -> Model:
    """This rank's shard, for positions below `max_model_len`. `on_progress` is told (parts done, parts in all)."""
    folder = Path(folder)
    raw = read_config(folder)
    _refuse_quantized(raw)
    on_progress = on_progress or (lambda done, total: None)
    weights = RandomWeights(backend.device, _declared_dtype(raw)) if dummy else Checkpoint(folder)
    if is_native(raw):
        return DecoderReader(parse_decoder(raw), weights, backend, group).read(max_model_len, on_progress)

    # These are imported late because transformers costs seconds and some 100 MB.
    if raw.get("model_type") == "idefics3":
        from tailrace.engine.models.vision import load_idefics3

        return load_idefics3(folder, raw, weights, backend, group, max_model_len, on_progress)
    name = architecture(raw, str(raw.get("model_type")))
    if group.size > 1:
        raise ValueError(f"architecture {name} is not supported on several ranks; these are: {', '.join(FAMILIES)}")
    from tailrace.engine.models.transformers_backend.loading import load_transformers_model

    return load_transformers_model(folder, name, weights, backend, max_model_len, trust_remote_code, on_progress)


def _declared_dtype(raw: dict[str, Any]) -> torch.dtype:
    declared = str(raw.get("dtype") or raw.get("torch_dtype"))
    return {"float32": torch.float32, "float16": torch.float16}.get(declared, torch.bfloat16)


def _refuse_quantized(raw: dict[str, Any]) -> None:
    for key in ("quantization_config", "compression_config", "quantization"):
        if scheme := raw.get(key):
            method = scheme.get("quant_method", key) if isinstance(scheme, dict) else scheme
            raise ValueError(f"quantized checkpoints ({method}) are not supported: use the unquantized model")
