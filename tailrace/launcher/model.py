"""Finds a model's files, and reads what every process needs to know about it."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tailrace.ipc.checkpoint import read_config, read_json, text_config
from tailrace.ipc.lora import adapters_beside, read_lora_modules
from tailrace.ipc.model import ModelInfo
from tailrace.ipc.settings import Settings
from tailrace.launcher.pooling import find_pooling, trained_lengths
from tailrace.launcher.sentence_transformers import read_stages

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja"]
_NOT_OURS = ["*/*", "consolidated*", "trainer_state.json"]  # other runtimes' copies, and logs of training
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def resolve_model(settings: Settings) -> ModelInfo:
    needs_weights = not settings.replay and settings.load_format != "dummy"
    folder = _fetch(settings.model, settings.revision, settings, needs_weights)
    if not Path(folder, "config.json").is_file():
        raise ValueError(f"{settings.model} is not a model: it has no config.json")
    tokenizer_folder = _fetch(settings.tokenizer, None, settings, False) if settings.tokenizer else folder
    draft = None if settings.speculative == "ngram" else settings.speculative
    config, generation = text_config(read_config(folder)), read_json(folder, "generation_config.json")
    if not isinstance(config.get("vocab_size"), int):
        raise ValueError(f"the config.json of {settings.model} has no vocab_size: it is not a language model")
    pooling = find_pooling(settings, folder, tokenizer_folder, config)
    context = (
        _pooled_length(folder, tokenizer_folder, config, settings) if pooling else _context_length(config, settings)
    )
    uses_defaults = settings.generation_config == "auto"
    return ModelInfo(
        folder=folder,
        tokenizer_folder=tokenizer_folder,
        draft_folder=draft and _fetch(draft, None, settings, needs_weights),
        adapters=_launch_adapters(folder, settings),
        chat_template=settings.chat_template and _template_text(settings.chat_template),
        vocab_size=config["vocab_size"],
        max_model_len=context,
        pooling=pooling,
        eos_token_ids=_eos_token_ids(generation, config, tokenizer_folder),
        sampling_defaults=_sampling_defaults(generation) if uses_defaults else {},
    )


def find_adapter(path: str, settings: Settings) -> str:
    """The folder of a LoRA adapter, which may be a name on the hub."""
    try:
        return _fetch(path, None, settings, True)
    except ValueError as error:
        raise ValueError(f"cannot find the LoRA adapter {path}: {error}") from None


def _launch_adapters(model_folder: str, settings: Settings) -> dict[str, str]:
    named = {name: find_adapter(path, settings) for name, path in read_lora_modules(settings.lora_modules).items()}
    return adapters_beside(model_folder) | named if settings.enable_lora else {}


def _fetch(name: str, revision: str | None, settings: Settings, with_weights: bool) -> str:
    path = Path(name).expanduser()
    if os.path.isdir(path):
        return str(path.resolve())
    if os.path.exists(path) or name.startswith(("/", ".", "~")):
        raise ValueError(f"there is no folder {name}; a model is a folder, or a name on the Hugging Face hub")
    from huggingface_hub import errors, snapshot_download

    from tailrace.launcher.progress import DownloadBar

    patterns = _SMALL_FILES + ["*.safetensors"] * with_weights + ["*.py"] * settings.trust_remote_code
    download = partial(
        snapshot_download, name, revision=revision, cache_dir=settings.download_dir, tqdm_class=DownloadBar
    )
    try:
        folder = str(download(allow_patterns=patterns, ignore_patterns=_NOT_OURS))
        if stages := [f"{stage.path}/{each}" for stage in read_stages(folder) if stage.path for each in patterns]:
            download(allow_patterns=stages)
        return folder
    except errors.GatedRepoError:
        raise ValueError(f"{name} is gated: accept its terms on the hub, and set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise ValueError(f"{name} has no revision {revision}") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ValueError(f"no model {name}: it is not a folder, and not found on the Hugging Face hub") from None
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ValueError(f"no model {name}: it is not a folder, and could not be downloaded ({cause})") from None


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


def _eos_token_ids(generation: dict[str, Any], config: dict[str, Any], tokenizer_folder: str) -> list[int]:
    """Those of the generation config or else the model's, and the tokenizer's, which chat models end a turn with."""
    named = generation.get("eos_token_id", config.get("eos_token_id"))
    ids = [] if named is None else [named] if isinstance(named, int) else list(named)
    tokenizer = read_json(tokenizer_folder, "tokenizer_config.json")
    eos = tokenizer.get("eos_token")
    spelling = eos.get("content") if isinstance(eos, dict) else eos
    added = tokenizer.get("added_tokens_decoder") or {}
    ids += [int(token_id) for token_id, token in added.items() if token.get("content") == spelling]
    return [token_id for token_id in dict.fromkeys(ids) if 0 <= token_id < config["vocab_size"]]


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, float | int]:
    defaults = {key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None}
    return {key: int(value) if key == "top_k" else float(value) for key, value in defaults.items()}


def _template_text(template: str) -> str:
    if "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"--chat-template is neither a template nor a readable file: {error}") from None
