"""From the arguments of `LLM`, TensorRT-LLM's or our own, to `Settings`. None is ever dropped in silence."""

import difflib
import os
import re
from dataclasses import dataclass
from typing import Any

import msgspec

from tailrace.ipc.about import Scope
from tailrace.ipc.settings import ABOUT, TOKENS_PER_BLOCK, Settings

Json = dict[str, Any]

_RENAMED = {alias: name for name, about in ABOUT.items() for alias in about.llm_aliases}
_RENAMED["_postprocess_tokenizer_dir"] = "postprocess_tokenizer_dir"
# TensorRT-LLM's, each with the one value that describes this engine.
_FIXED: Json = {
    "tokenizer_mode": "auto",
    "skip_tokenizer_init": False,
    "tokenizer_revision": None,
    "pipeline_parallel_size": 1,
    "context_parallel_size": 1,
    "enable_chunked_prefill": True,
    "post_processor_hook": None,
}
_HINTS = ("enable_sleep_mode", "max_cpu_loras", "fully_sharded_loras")  # vLLM's; any value changes no answer
_LISTS = {field.name for field in msgspec.structs.fields(Settings) if field.default_factory is list}


@dataclass(kw_only=True)
class KvCacheConfig:
    """TensorRT-LLM's options of the KV cache, as far as they apply here."""

    enable_block_reuse: bool = True
    max_tokens: int | None = None
    free_gpu_memory_fraction: float | None = None  # taken as `gpu_memory_utilization`, which counts the weights too
    tokens_per_block: int = TOKENS_PER_BLOCK
    dtype: str = "auto"


def read_arguments(arguments: Json) -> Settings:
    given: Json = {}
    for name, value in arguments.items():
        if name == "kv_cache_config" and value is not None:
            for setting, part in _cache_settings(value).items():
                _set_once(given, setting, part)
        elif value is not None:
            _set_once(given, _RENAMED.get(name, name), plain(value))
    _take_foreign(given)
    for name in given:
        _check_name(name)
    given |= {name: [given[name]] for name in _LISTS & given.keys() if isinstance(given[name], str)}
    try:
        return msgspec.convert({"log_stats": False} | given, Settings)
    except msgspec.ValidationError as error:
        found = re.fullmatch(r"(.*) - at `\$\.(\w+).*`", str(error))
        raise ValueError(f"{found[2]}={given[found[2]]!r}: {found[1]}" if found else str(error)) from None


def _take_foreign(given: Json) -> None:
    for name, only in _FIXED.items():
        if (value := given.pop(name, only)) != only:
            raise ValueError(f"{name}={value!r} is not supported; only {only!r} is")
    if given.get("backend") == "pytorch":
        del given["backend"]
    if "gpus_per_node" in given and given.pop("gpus_per_node") < given.get("tensor_parallel_size", 1):
        raise ValueError("gpus_per_node is not supported: ranks are spread evenly over the tasks or hosts")
    for hint in _HINTS:
        given.pop(hint, None)
    folder = given.pop("postprocess_tokenizer_dir", None)
    if folder is not None and folder != given.get("tokenizer", given.get("model")):
        if "tokenizer" in given:
            raise ValueError("postprocess_tokenizer_dir must be the same as tokenizer: workers do both jobs")
        given["tokenizer"] = folder


def _cache_settings(config: Any) -> Json:
    config = KvCacheConfig(**config) if isinstance(config, dict) else config
    if not isinstance(config, KvCacheConfig):
        raise TypeError(f"kv_cache_config must be a tailrace.KvCacheConfig or a dict, not {type(config).__name__}")
    if config.tokens_per_block != (only := KvCacheConfig.tokens_per_block):
        raise ValueError(
            f"kv_cache_config: tokens_per_block={config.tokens_per_block} is not supported; only {only} is"
        )
    settings = {
        "kv_cache_dtype": None if config.dtype == "auto" else config.dtype,
        "enable_prefix_caching": None if config.enable_block_reuse else False,
        "kv_cache_tokens": config.max_tokens,
        "gpu_memory_utilization": config.free_gpu_memory_fraction,
    }
    return {name: value for name, value in settings.items() if value is not None}


def _check_name(name: str) -> None:
    if name not in ABOUT:
        known = [*ABOUT, *_RENAMED, *_FIXED, "kv_cache_config", "stream_interval"]
        close = difflib.get_close_matches(name, known, 1, 0.8)
        raise ValueError(f"LLM has no argument {name}" + (f"; did you mean {close[0]}?" if close else ""))
    if Scope.LLM not in ABOUT[name].scope:
        raise ValueError(f"{name} is a setting of `tailrace serve`; an LLM serves no HTTP or gRPC")


def _set_once(given: Json, name: str, value: object) -> None:
    if given.setdefault(name, value) != value:
        raise ValueError(f"{name} is given twice under different names, as {given[name]!r} and {value!r}")


def plain(value: Any) -> Any:
    """Paths, dtypes and numpy's values as msgpack can hold them."""
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, os.PathLike):
        return os.path.abspath(value)
    if hasattr(value, "tolist"):  # numpy's numbers
        return value.tolist()
    return str(value).removeprefix("torch.") if type(value).__name__ == "dtype" else value
