"""Finds a model's files, and reads what every process needs to know about it."""

from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tailrace.ipc import adapter_files
from tailrace.ipc.checkpoint import config_digest, read_config, text_config, weights_digest
from tailrace.ipc.lora import adapters_beside, read_lora_modules
from tailrace.ipc.model import ModelInfo
from tailrace.ipc.settings import Settings
from tailrace.launcher.generation_config import eos_token_ids, read_generation_config, sampling_defaults
from tailrace.launcher.hub import Part, find_folder
from tailrace.launcher.pooling import find_pooling, trained_lengths

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")


def resolve_model(settings: Settings) -> ModelInfo:
    parts = Part.CONFIG | Part.WEIGHTS if reads_weights(settings) else Part.CONFIG
    with_tokenizer = parts | Part.TOKENIZER
    folder = find_folder(settings.model, settings.revision, settings, parts if settings.tokenizer else with_tokenizer)
    if not Path(folder, "config.json").is_file():
        raise ValueError(f"{settings.model} is not a model: it has no config.json")
    tokenizer_folder = find_folder(settings.tokenizer, None, settings, Part.TOKENIZER) if settings.tokenizer else folder
    draft = None if settings.speculative == "ngram" else settings.speculative
    config = text_config(read_config(folder, settings.hf_overrides))
    if not isinstance(config.get("vocab_size"), int):
        raise ValueError(f"the config.json of {settings.model} has no vocab_size: it is not a language model")
    pooling = find_pooling(settings, folder, tokenizer_folder, config)
    context = (
        _pooled_length(folder, tokenizer_folder, config, settings) if pooling else _context_length(config, settings)
    )
    generation = read_generation_config(settings, folder)
    return ModelInfo(
        folder=folder,
        tokenizer_folder=tokenizer_folder,
        draft_folder=draft and find_folder(draft, None, settings, with_tokenizer),
        adapters=(adapters := _launch_adapters(folder, settings)),
        adapter_digests={path: _adapter_digest(path) for path in adapters.values()},
        chat_template=settings.chat_template and _template_text(settings.chat_template),
        vocab_size=config["vocab_size"],
        max_model_len=context,
        pooling=pooling,
        eos_token_ids=eos_token_ids(generation, config, tokenizer_folder),
        sampling_defaults=sampling_defaults(generation),
        max_new_tokens=generation.get("max_new_tokens"),
        digest=_digest(folder, settings),
    )


def reads_weights(settings: Settings) -> bool:
    return not settings.replay and settings.load_format != "dummy"


def find_adapter(path: str, settings: Settings) -> str:
    """The folder of a LoRA adapter, which may be a name on the hub."""
    try:
        return find_folder(path, None, settings, Part.ADAPTER)
    except ValueError as error:
        raise ValueError(f"cannot find the LoRA adapter {path}: {error}") from None


def _launch_adapters(model_folder: str, settings: Settings) -> dict[str, str]:
    named = {name: find_adapter(path, settings) for name, path in read_lora_modules(settings.lora_modules).items()}
    return adapters_beside(model_folder) | named if settings.enable_lora else {}


def _context_length(config: dict[str, Any], settings: Settings) -> int:
    trained: int | None = next((config[key] for key in _CONTEXT_KEYS if config.get(key)), None)
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    counts_scaling = config.get("model_type") == "gemma3_text"  # its max_position_embeddings is the scaled length
    if trained and rope.get("rope_type", rope.get("type")) in ("yarn", "linear") and not counts_scaling:
        original = rope.get("original_max_position_embeddings") or trained
        trained = max(trained, int(original * (rope.get("factor") or 1)))
    return _asked_length(settings, trained) or trained or 2048


def _pooled_length(folder: str, tokenizer_folder: str, config: dict[str, Any], settings: Settings) -> int:
    """A model that pools is often trained on fewer tokens than it has positions for."""
    positions = _context_length(config, replace(settings, max_model_len=None))
    usual, most = trained_lengths(folder, tokenizer_folder, config, positions)
    return _asked_length(settings, most) or usual


def _asked_length(settings: Settings, most: int | None) -> int | None:
    asked = settings.max_model_len
    if asked and most and asked > most and not settings.replay:
        raise ValueError(f"--max-model-len is {asked}, but the context of {settings.model} is {most} tokens")
    return asked


def _digest(folder: str, settings: Settings) -> str:
    weights = ""
    with suppress(ValueError, OSError):  # the ranks meet the same fault, and name it
        weights = weights_digest(folder) if reads_weights(settings) else ""
    return config_digest(folder, weights.encode()).hex()


def _adapter_digest(folder: str) -> str:
    with suppress(ValueError, OSError):  # the ranks meet the same fault, and name it
        config = Path(folder, adapter_files.CONFIG_FILE).read_bytes()
        return sha256(config + weights_digest(folder).encode()).hexdigest()
    return ""


def _template_text(template: str) -> str:
    if "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"--chat-template is neither a template nor a readable file: {error}") from None
