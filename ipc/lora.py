"""What several processes must say alike about the names of LoRA adapters."""

import json
from pathlib import Path

# Clients send these as `model` when they were given none. The second is huggingface_hub's.
PLACEHOLDER_MODELS = ("default", "dummy")
ADAPTER_FIELDS = ("adapters", "adapter", "adapter_id")  # LMI's two and TGI's, in a body or among its `parameters`
MAX_NAME_LENGTH = 256


def name_problem(name: str, model_names: list[str]) -> str | None:
    """Why an adapter cannot have this name."""
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        return f"a LoRA adapter's name must have 1 to {MAX_NAME_LENGTH} printable characters"
    if name in model_names or name in PLACEHOLDER_MODELS:
        return f"a LoRA adapter cannot be named {name!r}, which stands for the base model"
    return None


def not_loaded(name: str) -> str:
    return f"the model or LoRA adapter {name[:MAX_NAME_LENGTH]!r} does not exist; /v1/models lists those that do"


def read_lora_modules(words: list[str]) -> dict[str, str]:
    """From the words of --lora-modules, each adapter's path by its name."""
    paths: dict[str, str] = {}
    for word in words:
        name, path = _from_json(word) if word.lstrip().startswith("{") else word.partition("=")[::2]
        if not (name and path and isinstance(name, str) and isinstance(path, str)):
            raise ValueError(f'--lora-modules takes NAME=PATH or {{"name": NAME, "path": PATH}}, not {word!r}')
        if name in paths:
            raise ValueError(f"--lora-modules gives the name {name!r} twice")
        paths[name] = path
    return paths


def adapters_beside(folder: str | Path) -> dict[str, str]:
    """LMI loads each folder of `adapters/` under that folder's name."""
    found = sorted(Path(folder, "adapters").glob("[!.]*/"))
    return {path.name: str(path.resolve()) for path in found}


def _from_json(word: str) -> tuple[object, object]:
    try:
        fields = json.loads(word)
    except ValueError:
        return None, None
    return fields.get("name"), fields.get("path")
