"""A short name for all that an engine adds to a request in order to answer it. Batch results store it.

It is a stored format: what goes into a part, and how, stays as it is. New parts are added at the end.
"""

import hashlib
import json

from tailrace.ipc.model import ModelInfo
from tailrace.ipc.settings import Settings

_PARTS = ("model", "quantization or dtype", "chat template", "generation config", "output filter", "LoRA adapter")


def fingerprint(settings: Settings, model: ModelInfo, templates: list[str | None], adapter: str | None = None) -> str:
    """`adapter` is a folder. One that was loaded after the launch is known only by that path."""
    parts = (
        (settings.model_names[0].rstrip("/"), model.digest, settings.hf_overrides, settings.pooler_config),
        (settings.quantization, settings.dtype, settings.kv_cache_dtype),
        (templates, settings.default_chat_template_kwargs, settings.chat_template_content_format),
        (model.sampling_defaults, model.max_new_tokens),
        settings.output_filter,
        adapter and model.adapter_digests.get(adapter, adapter),
    )
    texts = (json.dumps(part, sort_keys=True).encode() for part in parts)
    return "-".join(hashlib.blake2b(text, digest_size=4).hexdigest() for text in texts)


def difference(one: str, other: str) -> str | None:
    """The name of the first part that both have, and that differs."""
    pairs = zip(_PARTS, one.split("-"), other.split("-"), strict=False)
    return next((name for name, ours, theirs in pairs if ours != theirs), None)
