"""The tokens that end an answer and the defaults for sampling: from the model's files, and what the operator says."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from tailrace.ipc.checkpoint import read_json
from tailrace.ipc.settings import Count, Index, Settings

Json = dict[str, Any]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]

_FILE = "generation_config.json"
_FROM_THE_FILE = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_SAMPLING_KEYS = (*_FROM_THE_FILE, "presence_penalty", "frequency_penalty")


class _Overrides(Struct, forbid_unknown_fields=True):
    """Null takes the model's own value away."""

    temperature: Annotated[float, Meta(ge=0, le=1000)] | UnsetType | None = UNSET
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | UnsetType | None = UNSET
    top_p: _Share | UnsetType | None = UNSET
    min_p: _Share | UnsetType | None = UNSET
    repetition_penalty: Annotated[float, Meta(ge=0.001, le=1000)] | UnsetType | None = UNSET
    presence_penalty: _Penalty | UnsetType | None = UNSET
    frequency_penalty: _Penalty | UnsetType | None = UNSET
    max_new_tokens: Count | UnsetType | None = UNSET
    eos_token_id: Index | list[Index] | UnsetType = UNSET


class _AddedToken(Struct):
    id: int
    content: str


class _TokenizerFile(Struct):
    added_tokens: list[_AddedToken] = []


def read_generation_config(settings: Settings, model_folder: str) -> Json:
    """The keys that count here. `max_new_tokens` does only in a folder that the operator named.

    A model's own was seldom meant for a server.
    """
    source = model_folder if settings.generation_config in ("auto", "vllm") else settings.generation_config
    if source != model_folder and not Path(source, _FILE).is_file():
        raise ValueError(f"--generation-config must be auto, vllm or a folder with a {_FILE}, not {source}")
    found = read_json(model_folder, _FILE).get("eos_token_id"), read_json(source, _FILE)
    keys = ("eos_token_id", *(() if settings.generation_config == "vllm" else _FROM_THE_FILE))
    keys += ("max_new_tokens",) if source == settings.generation_config else ()
    try:
        overrides = msgspec.convert(settings.override_generation_config, _Overrides, strict=False)
    except msgspec.ValidationError as error:
        known = ", ".join(_Overrides.__struct_fields__)
        raise ValueError(f"--override-generation-config takes {known}: {error}") from None
    in_files = {"eos_token_id": found[0]} | {key: found[1][key] for key in keys if found[1].get(key) is not None}
    return {key: value for key, value in (in_files | msgspec.to_builtins(overrides)).items() if value is not None}


def sampling_defaults(generation: Json) -> dict[str, float | int]:
    given = {key: generation[key] for key in _SAMPLING_KEYS if key in generation}
    return {key: max(0, int(value)) if key == "top_k" else float(value) for key, value in given.items()}


def eos_token_ids(generation: Json, config: Json, tokenizer_folder: str) -> list[int]:
    """Those of the generation config or else the model's, and the tokenizer's, which chat models end a turn with."""
    named = generation.get("eos_token_id", config.get("eos_token_id"))
    ids = [] if named is None else [named] if isinstance(named, int) else list(named)
    ids += _tokenizer_eos(tokenizer_folder)
    return [token_id for token_id in dict.fromkeys(ids) if 0 <= token_id < config["vocab_size"]]


def _tokenizer_eos(folder: str) -> list[int]:
    """Each version of transformers has kept the token's spelling, and its id, in other files."""
    config = read_json(folder, "tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config |= read_json(folder, "special_tokens_map.json")
    eos = config.get("eos_token")
    if not isinstance(spelling := eos.get("content") if isinstance(eos, dict) else eos, str):
        return []
    added = config.get("added_tokens_decoder") or {}
    ids = [int(token_id) for token_id, token in added.items() if token.get("content") == spelling]
    ids = ids or [token.id for token in _added_tokens(Path(folder, "tokenizer.json")) if token.content == spelling]
    older = (read_json(folder, name).get(spelling) for name in ("added_tokens.json", "vocab.json"))
    return ids or [token_id for token_id in older if isinstance(token_id, int)][:1]


def _added_tokens(path: Path) -> list[_AddedToken]:
    """No object is made for the vocabulary, which is nearly all of the file."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=_TokenizerFile).added_tokens if path.exists() else []
    except msgspec.DecodeError as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
