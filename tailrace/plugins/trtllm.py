"""TensorRT-LLM's contract for post-processors: a function `(rsp, args)`, and arguments that last for a request."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import msgspec


@dataclass(kw_only=True)
class PostprocArgs:
    """Each request works on its own copy, which carries state from one call to the next."""

    first_iteration: bool = True  # the post-processor clears it
    num_prompt_tokens: int | None = None  # filled in before the first call
    tokenizer: Any = None  # the model's, also filled in before the first call


@dataclass(kw_only=True)
class ChatPostprocArgs(PostprocArgs):
    role: str
    model: str
    echo: bool = False
    num_choices: int = 1
    tools: list[Any] | None = None
    tool_choice: Any = None
    return_logprobs: bool = False
    top_logprobs: bool = False
    stream_options: Any = None
    last_message_content: str | None = None
    reasoning_parser: str | None = None
    tool_parser: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @classmethod
    def from_request(cls, request: Any) -> Self:
        """`request` is an OpenAI chat request, as a dict or an object."""
        body = as_plain(request)
        continues = body.get("add_generation_prompt") is False
        return cls(
            role=body["messages"][-1]["role"] if continues else "assistant",
            return_logprobs=bool(body.get("logprobs")),
            top_logprobs=bool(body.get("top_logprobs")),
            **_shared_fields(body),
            **{name: body.get(name) for name in ("tools", "tool_choice", "chat_template_kwargs")},
        )


@dataclass(kw_only=True)
class CompletionPostprocArgs(PostprocArgs):
    echo: bool = False
    model: str | None = None
    num_choices: int = 1
    prompt_idx: int = 0
    detokenize: bool = True
    prompt: str | None = None
    return_logprobs: bool = False
    stream_options: Any = None

    @classmethod
    def from_request(cls, request: Any) -> Self:
        """`request` is an OpenAI completion request, as a dict or an object."""
        body = as_plain(request)
        return cls(
            detokenize=body.get("detokenize") is not False,
            prompt=body["prompt"] if isinstance(body.get("prompt"), str) else None,
            return_logprobs=body.get("logprobs") is not None,
            **_shared_fields(body),
        )


@dataclass(kw_only=True)
class PostprocParams:
    post_processor: Callable[[Any, Any], Any] | str | None = None  # a name picks one that `--plugin` loaded
    postproc_args: PostprocArgs | None = None


BUILT_IN_ARGS = (PostprocArgs, ChatPostprocArgs, CompletionPostprocArgs)


class LazyTokenizer:
    """Stands for the transformers tokenizer, which takes seconds to load: only a post-processor that uses it waits."""

    def __init__(self, find: Callable[[], Any]) -> None:
        self._find = find

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `copy` asks for these before there is a `_find`
            raise AttributeError(name)
        return getattr(self._find(), name)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._find()(*arguments, **options)

    def __len__(self) -> int:
        return len(self._find())


class Fields(dict[str, Any]):
    """Plain data that is also read and changed like the pydantic object that it stands for."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        value = self[name] = with_attributes(self[name])
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def model_dump(self, *, exclude_none: bool = False, exclude_unset: bool = False) -> Any:
        """Every field counts as set."""
        return _without_none(self) if exclude_none else msgspec.to_builtins(dict(self))

    def model_dump_json(self, *, exclude_none: bool = False, exclude_unset: bool = False) -> str:
        return msgspec.json.encode(self.model_dump(exclude_none=exclude_none)).decode()


def with_attributes(value: Any) -> Any:
    if type(value) is list:
        value[:] = map(with_attributes, value)  # in place, since its holder may go on to change it
    return Fields(value) if type(value) is dict else value


def is_object(value: Any) -> bool:
    """Whether its data is in attributes."""
    return hasattr(value, "model_dump") or dataclasses.is_dataclass(value) or isinstance(value, msgspec.Struct)


def as_plain(value: Any) -> Any:
    """Objects as dicts, all the way down."""
    return msgspec.to_builtins(value, builtin_types=(bytes,), enc_hook=fields_of)


def fields_of(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if type(value).__name__ == "SimpleNamespace":
        return vars(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"an object of type {type(value).__name__} is not plain data")


def _shared_fields(body: dict[str, Any]) -> dict[str, Any]:
    return {
        "model": body.get("model"),
        "echo": bool(body.get("echo")),
        "num_choices": body.get("n") or 1,
        "stream_options": body.get("stream_options"),
    }


def _without_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    return [_without_none(item) for item in value] if isinstance(value, list) else value
