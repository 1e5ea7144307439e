"""Finds the folder that a name stands for, on this host or on the Hugging Face hub.

Online, every small file is fetched. When the hub cannot be reached, a cache that another program filled will do as long
as it has each file that would change an answer.
"""

import os
from collections.abc import Iterator
from enum import Flag, auto
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from tailrace.ipc import adapter_files
from tailrace.ipc.checkpoint import (
    NAMED_TEMPLATES,
    QUANTIZATION_FILES,
    quantization_config,
    read_json,
    weight_files,
)
from tailrace.ipc.settings import Settings
from tailrace.launcher.sentence_transformers import read_stages

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja"]
_NOT_OURS = ["consolidated*", "trainer_state.json"]  # another runtime's copy, and the log of training
# What a tokenizer is built from, if there is no tokenizer.json.
VOCABULARY_FILES = ("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "*.model", "*.tiktoken")
_INDEX = "model.safetensors.index.json"


class Part(Flag):
    """What a folder is wanted for."""

    CONFIG = auto()
    TOKENIZER = auto()
    WEIGHTS = auto()
    ADAPTER = auto()


def find_folder(name: str, revision: str | None, settings: Settings, parts: Part) -> str:
    path = Path(name).expanduser()
    if os.path.isdir(path):
        return str(path.resolve())
    if os.path.exists(path) or name.startswith(("/", ".", "~")):
        raise ValueError(f"there is no folder {name}; a model is a folder, or a name on the Hugging Face hub")
    from huggingface_hub import errors

    try:
        return _download(name, revision, settings, parts)
    except errors.IncompleteSnapshotError as error:
        return _check_cached(name, Path(error.snapshot_path), settings, parts)
    except errors.GatedRepoError:
        raise ValueError(f"{name} is gated: accept its terms on the hub, and set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise ValueError(f"{name} has no revision {revision}") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ValueError(f"no model {name}: it is not a folder, and not found on the Hugging Face hub") from None
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ValueError(f"no model {name}: it is not a folder, and could not be downloaded ({cause})") from None


def _download(name: str, revision: str | None, settings: Settings, parts: Part) -> str:
    """The files at the top say which sub-folders are wanted. Most others hold copies for other runtimes."""
    from huggingface_hub import snapshot_download

    from tailrace.launcher.progress import DownloadBar

    has_weights = bool(parts & (Part.WEIGHTS | Part.ADAPTER))
    patterns = _SMALL_FILES + ["*.safetensors"] * has_weights + ["*.py"] * settings.trust_remote_code
    download = partial(snapshot_download, name, cache_dir=settings.download_dir, tqdm_class=DownloadBar)
    folder = Path(download(revision=revision, allow_patterns=patterns, ignore_patterns=[*_NOT_OURS, "*/*"]))
    if nested := [path for path in _needed(name, folder, settings, parts) if "/" in path]:
        download(revision=folder.name, allow_patterns=nested)  # the same commit, even if the branch has moved since
    return str(folder)


def _check_cached(name: str, folder: Path, settings: Settings, parts: Part) -> str:
    if missing := [path for path in _needed(name, folder, settings, parts) if not (folder / path).is_file()]:
        listed = ", ".join(missing[:5]) + (f" and {len(missing) - 5} more" if missing[5:] else "")
        raise ValueError(f"the hub cannot be reached, and the cached copy of {name} lacks {listed}")
    return str(folder)


def _needed(name: str, folder: Path, settings: Settings, parts: Part) -> list[str]:
    """Those of the repository's files that the engine reads, by the listing that the hub's library has cached."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        listing = get_cached_repo_tree(name, revision=folder.name, cache_dir=settings.download_dir)
    except errors.CachedRepoTreeNotFoundError:  # offline, with a cache that was filled file by file
        return []
    patterns = [adapter_files.CONFIG_FILE, adapter_files.WEIGHTS_FILE] if Part.ADAPTER in parts else []
    for part, find in (Part.CONFIG, _of_config), (Part.TOKENIZER, _of_tokenizer), (Part.WEIGHTS, _of_weights):
        patterns += find(folder, settings) if part in parts else []
    return sorted(file.path for file in listing if any(_matches(file.path, pattern) for pattern in patterns))


def _matches(path: str, pattern: str) -> bool:
    return path.count("/") == pattern.count("/") and fnmatchcase(path, pattern)


def _of_config(folder: Path, settings: Settings) -> Iterator[str]:
    yield from ("config.json", "generation_config.json")
    if "generate" not in (settings.task, settings.runner):
        yield from ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
        yield from (f"{stage.path}/config.json" for stage in read_stages(str(folder)) if stage.path)
    if not (config := read_json(folder, "config.json")):
        return
    if not quantization_config(folder):
        yield from QUANTIZATION_FILES
    if "vision_config" in config and settings.max_images != 0:
        yield from ("processor_config.json", "preprocessor_config.json")


def _of_tokenizer(folder: Path, settings: Settings) -> Iterator[str]:
    yield from ("tokenizer.json", "tokenizer_config.json")
    if not (folder / "tokenizer.json").exists():
        yield from VOCABULARY_FILES
    config = read_json(folder, "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # which has superseded these two
        yield from ("special_tokens_map.json", "added_tokens.json")
    if settings.chat_template is None:
        yield from ("chat_template.jinja", NAMED_TEMPLATES)
        if "chat_template" not in config and not (folder / "chat_template.jinja").exists():
            yield "chat_template.json"


def _of_weights(folder: Path, settings: Settings) -> Iterator[str]:
    yield from (f"{stage.path}/*.safetensors" for stage in read_stages(str(folder)) if stage.path)
    if settings.enable_lora:
        yield from (f"adapters/*/{name}" for name in (adapter_files.CONFIG_FILE, adapter_files.WEIGHTS_FILE))
    if (folder / "model.safetensors").exists() or (folder / _INDEX).exists():
        yield from (str(path.relative_to(folder)) for path in weight_files(folder))
    else:
        yield from ("model.safetensors", _INDEX)
