"""From a folder to a model. Whatever is wrong with the folder is a ValueError that names the cause."""

import importlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tailrace.engine.distributed.group import RankGroup
from tailrace.engine.kernels.backend import Backend
from tailrace.engine.layers import Loader
from tailrace.engine.layers.lora import LoraSlots
from tailrace.engine.models.model import Model
from tailrace.engine.models.pooled import load_pooled
from tailrace.engine.models.registry import FAMILIES, architecture, find_family
from tailrace.engine.models.skipped import AUDIO_TOWERS, TOWERS, refuse_unread
from tailrace.engine.models.wrapper import has_tower, load_decoder, load_with_tower, wraps_a_family
from tailrace.engine.quantization import select_format
from tailrace.engine.weights import Checkpoint, RandomWeights
from tailrace.ipc.checkpoint import quantization_config, read_config
from tailrace.ipc.pooling import Pooling


def load_model(
    folder: str | Path,
    backend: Backend,
    group: RankGroup,
    *,
    max_model_len: int,
    dummy: bool = False,
    overrides: dict[str, Any] | None = None,
    trust_remote_code: bool = False,
    expert_parallel: bool = False,
    with_tower: bool = True,
    max_step_tokens: int | None = None,
    lora: LoraSlots | None = None,
    pooling: Pooling | None = None,
    on_progress: Callable[[int, int], None] | None = None,
    on_read: Callable[[], object] = lambda: None,
) -> Model:
    """This rank's shard, for positions below `max_model_len`.

    `on_progress` is told (parts done, parts in all), and `on_read` is called for every few megabytes from the disk.
    """
    folder = Path(folder)
    raw = read_config(folder, overrides)
    checkpoint_format = select_format(quantization := quantization_config(folder, overrides))
    on_progress = on_progress or (lambda done, total: None)
    # Where the matrices are packed already, only those that are stored quantized are still read, to be decoded.
    first_share = None if backend.maps_weights and not quantization else group.rank / group.size
    dtype = _declared_dtype(raw)
    weights = RandomWeights(backend.device, dtype) if dummy else Checkpoint(folder, first_share, on_read)
    loader = Loader(folder, weights, checkpoint_format, backend, group, max_model_len, on_progress)
    loader = replace(loader, is_expert_parallel=expert_parallel, lora=lora)
    if pooling:
        return load_pooled(raw, loader, pooling)
    if with_tower and wraps_a_family(raw) and has_tower(raw):
        model = load_with_tower(raw, loader, max_step_tokens or max_model_len)
        refuse_unread(weights.unread, raw, AUDIO_TOWERS)
        return model
    if (family := find_family(raw)) or wraps_a_family(raw):
        model = family.load(raw, loader) if family else load_decoder(raw, loader)
        refuse_unread(weights.unread, raw, TOWERS if wraps_a_family(raw) else ())
        return model

    name = architecture(raw, str(raw.get("model_type")))
    if group.size > 1:
        raise ValueError(f"architecture {name} is not supported on several ranks; these are: {', '.join(FAMILIES)}")
    if lora:
        raise ValueError(f"--enable-lora is not supported for architecture {name}; it is for: {', '.join(FAMILIES)}")
    # Imported late, because transformers costs seconds and some 100 MB.
    from tailrace.engine.models.transformers_backend.loading import load_transformers_model

    return load_transformers_model(raw, loader, name, trust_remote_code)


def import_transformers_code(folder: str, overrides: dict[str, Any] | None, *, with_tower: bool) -> None:
    """Whatever `load_model` will import from transformers for this model, if anything. No code of the folder's runs."""
    with suppress(Exception):  # `load_model` meets the same fault, and names it
        raw = read_config(folder, overrides)
        if wraps_a_family(raw) and with_tower and has_tower(raw):
            importlib.import_module("tailrace.engine.models.vision.modules")
        elif wraps_a_family(raw) or find_family(raw):
            return
        else:
            importlib.import_module("tailrace.engine.models.transformers_backend.loading")
        import transformers

        transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[raw["model_type"]]]  # looking a class up imports it


def _declared_dtype(raw: dict[str, Any]) -> torch.dtype:
    declared = str(raw.get("dtype") or raw.get("torch_dtype"))
    return {"float32": torch.float32, "float16": torch.float16}.get(declared, torch.bfloat16)
