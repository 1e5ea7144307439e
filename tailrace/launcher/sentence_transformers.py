"""The files in which sentence-transformers says how a model pools. What they ask is honoured, or refused by name."""

from pathlib import Path, PurePosixPath
from typing import Any, Literal, TypeVar, get_args

import msgspec
from msgspec import Struct

from tailrace.ipc.pooling import DenseStage, PoolingMode

T = TypeVar("T")
_MODES: tuple[PoolingMode, ...] = get_args(PoolingMode)
# In older files each mode has a switch of its own.
_SWITCHES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")


class Stage(Struct):
    """An entry of modules.json."""

    path: str
    type: str

    def __post_init__(self) -> None:
        if PurePosixPath(self.path).is_absolute() or ".." in PurePosixPath(self.path).parts:
            raise ValueError(f"the path {self.path} leads out of the model's folder")

    @property
    def kind(self) -> str:
        """Its class, which moves among the library's modules from release to release."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class TransformerConfig(Struct):
    """sentence_bert_config.json."""

    max_seq_length: int | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}
    processing_kwargs: dict[str, Any] | None = None


class ModelConfig(Struct):
    """config_sentence_transformers.json."""

    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    activation_fn: str | None = None


class _PoolingConfig(Struct):
    pooling_mode: PoolingMode | list[PoolingMode] | None = None
    include_prompt: bool = True


class _DenseConfig(Struct):
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "Tanh"
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None
    use_residual: bool = False


class _LogitScoreConfig(Struct):
    true_token_id: int
    false_token_id: int


def read(folder: str, name: str, schema: type[T], default: bytes | None = None) -> T:
    """Without a `default`, the file must be there."""
    path = Path(folder, name)
    try:
        return msgspec.json.decode(path.read_bytes() if default is None or path.exists() else default, type=schema)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except msgspec.DecodeError as error:
        raise ValueError(f"{path}: {error}") from None


def read_stages(folder: str) -> list[Stage]:
    return read(folder, "modules.json", list[Stage], b"[]")


def read_modes(folder: str, stage: Stage) -> tuple[tuple[PoolingMode, ...], bool]:
    """Those of a `Pooling` stage, and whether a prompt's tokens count."""
    config = read(folder, name := f"{stage.path}/config.json", _PoolingConfig)
    raw = read(folder, name, dict[str, Any])
    switched = [mode for mode, switch in zip(_MODES, _SWITCHES, strict=True) if raw.get(f"pooling_mode_{switch}")]
    modes = config.pooling_mode or switched
    return ((modes,) if isinstance(modes, str) else tuple(modes) or ("mean",)), config.include_prompt


def read_dense(folder: str, stage: Stage) -> DenseStage:
    config = read(folder, name := f"{stage.path}/config.json", _DenseConfig)
    if config.use_residual:
        raise ValueError(f"{name}: use_residual is not supported")
    has_tanh = is_activation(config.activation_function, "Tanh", name)
    return DenseStage(stage.path, config.in_features, config.out_features, config.bias, has_tanh)


def read_answer_tokens(folder: str, stage: Stage) -> tuple[int, int]:
    config = read(folder, f"{stage.path}/config.json", _LogitScoreConfig)
    return config.false_token_id, config.true_token_id


def is_activation(class_path: str, expected: str, source: str) -> bool:
    """Whether a file names this activation of torch's. If it does not, it must name none."""
    if (name := class_path.rpartition(".")[2]) not in (expected, "Identity"):
        raise ValueError(f"{source}: the activation {class_path} is not supported, only {expected} and Identity")
    return name == expected
