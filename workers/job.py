"""What a route's handler is given, and what it makes of it.

A handler is a function `(Call, Context) -> Job | PoolingJob | Reply`. It raises `ValueError` to refuse a request. It
may run on a thread, and runs again if the request moves to another worker or to another place in this one (see
`preparing`). So it reads no clock, draws no random number, and leaves the call as it found it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import msgspec

from tailrace.ipc.client import Error
from tailrace.ipc.generation import Prompt, Sampling
from tailrace.ipc.model import ModelInfo
from tailrace.ipc.pool import Assign
from tailrace.ipc.settings import Settings
from tailrace.ipc.token_ids import TokenIds
from tailrace.plugins.formatter import Delta, Formatter
from tailrace.workers.body import read_body
from tailrace.workers.plugins import Plugins
from tailrace.workers.text.encoder import PieceCache
from tailrace.workers.text.tokenizer import Tokenizer

T = TypeVar("T")
_MAX_CHARACTERS_A_TOKEN = 128
# Clients count tokens to learn whether a text fits, so this is not the context's limit.
MAX_COUNTED_CHARACTERS = 2**22


class RefusalError(ValueError):
    """A refusal with a status other than 400, or with a body in the format's own shape."""

    def __init__(self, status: int, message: str, data: bytes | None = None) -> None:
        super().__init__(message)
        self.error = Error(status, message, data)


@dataclass(frozen=True)
class Context:
    """What a worker knows apart from its requests."""

    settings: Settings
    model: ModelInfo
    tokenizer: Tokenizer
    plugins: Plugins

    @cached_property
    def adapters(self) -> dict[str, str]:
        """The folders of the LoRA adapters that are loaded, by name, as of the router's latest word."""
        return self.model.adapters

    def note_adapters(self, folders: dict[str, str]) -> None:
        vars(self)["adapters"] = folders  # a new dict, since a handler on a thread may be reading the old one

    @cached_property
    def piece_cache(self) -> PieceCache:
        return PieceCache(self.settings.max_tokenizer_cache_bytes)

    def encode_prompt(
        self,
        text: str,
        add_special_tokens: bool,
        cache_salt: str | None,
        *,
        is_masked: bool = False,
        is_only_counted: bool = False,
    ) -> TokenIds:
        """Text that cannot fit is refused before the work of tokenizing it, unless it `is_only_counted`."""
        if is_only_counted and len(text) > MAX_COUNTED_CHARACTERS:
            raise ValueError(f"the text has {len(text)} characters; the limit is {MAX_COUNTED_CHARACTERS}")
        if not is_only_counted and len(text) > _MAX_CHARACTERS_A_TOKEN * self.model.max_model_len:
            raise ValueError(
                f"the prompt has {len(text)} characters; the context holds {self.model.max_model_len} tokens"
            )
        return self.tokenizer.prompts.encode(text, add_special_tokens, self.piece_cache, cache_salt, is_masked)

    def refuse_if_filtered(self, feature: str) -> None:
        """For whatever would give the model's own tokens away."""
        if self.settings.output_filter:
            raise ValueError(f"{feature} cannot be used: this server filters its output")

    def sampling(self, **given: Any) -> Sampling:
        """Settings that are None take the model's defaults, and the operator's limits apply."""
        fields: dict[str, Any] = self.model.sampling_defaults | {k: v for k, v in given.items() if v is not None}
        for name in ("logprobs", "prompt_logprobs"):
            if fields.get(name, 0) > self.settings.max_logprobs:
                raise ValueError(f"{name} must be from 0 to {self.settings.max_logprobs}, not {fields[name]}")
        if (most := self.model.max_new_tokens) is not None:
            fields["max_tokens"] = min(most, fields.get("max_tokens", most))
        return Sampling(**fields)


class Call:
    """A request as it arrived."""

    def __init__(self, assign: Assign) -> None:
        self.route = assign.route
        self.raw_body = assign.body  # msgpack: a map, or the bytes or text of an HTTP body
        self.headers = assign.headers
        self.key = assign.key  # 32 hex digits, unique: make response and tool-call ids from it
        self.created = assign.created
        self.job_edits: list[Callable[[Job], None]] = []  # a processor's, applied once the route has made the job
        self.cleanups: list[Callable[[], None]] = []  # a processor's; run once, however the request ends

    @cached_property
    def body(self) -> dict[str, Any]:
        return read_body(self.raw_body)

    def read(self, schema: type[T]) -> T:
        """The body as a typed record; `msgspec.ValidationError` is a `ValueError` that names the field.

        Values that can mean only one thing are converted, as in vLLM: 256.0, "0.7", and 1 for true.
        """
        return msgspec.convert(self.body, schema, strict=False)


@dataclass(frozen=True)
class Reply:
    """An answer that needs no model."""

    data: bytes
    content_type: str = "application/json"


@dataclass(kw_only=True)
class JobOptions:
    """What a request asks for, apart from its prompts."""

    id: str
    sampling: Sampling
    formatter: Formatter
    stream: bool
    stream_interval: int = 1  # tokens a chunk; `--stream-interval` counts if it is larger
    model: str | None = None  # the name to answer under; None is the served one
    n: int = 1
    best_of: int | None = None  # generate this many a prompt, and answer with the `n` likeliest
    stop: list[str] = field(default_factory=list)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    cache_salt: str | None = None
    # How this format reports a status and message before its response has begun.
    describe_error: Callable[[int, str], Error] = Error

    @property
    def num_samples(self) -> int:
        return self.n if self.best_of is None else self.best_of

    @property
    def num_top_logprobs(self) -> int | None:
        """As in `Sampling.logprobs`, for the ranks: the formatter or `best_of` may need what the client does not."""
        is_needed = self.formatter.needs_logprobs or self.num_samples > self.n
        return 0 if self.sampling.logprobs is None and is_needed else self.sampling.logprobs


@dataclass(kw_only=True)
class Job(JobOptions):
    """A request in the one form that the worker runs, whatever the protocol. `workers.limits` checks every one."""

    prompts: list[Prompt]
    prompt_texts: list[str | None]
    kept_special_tokens: tuple[str, ...] = ()  # a parser's markers, which `skip_special_tokens` must not remove
    adapter: str | None = None  # a LoRA adapter's name
    is_kv_producer: bool = False  # as in `Submit`
    kv_producer: str | None = None
    # Given a choice's index, a function that takes reasoning and tool calls out of each of its deltas, in place.
    new_parser: Callable[[int], Callable[[Delta], None]] | None = None
    runs_user_code: bool = False  # in its parsers or inside a formatter of ours; `Worker` checks `formatter` itself
    answers_in_json: bool = field(init=False)

    def __post_init__(self) -> None:
        """It is noted now, since the request's grammar may yet become part of one that also allows tool calls."""
        self.answers_in_json = self.sampling.grammar is not None and self.sampling.grammar.kind == "json_schema"


@dataclass
class PoolingJob:
    """A request for a vector or a score for each prompt. Its handler has checked the prompts."""

    id: str
    prompts: list[Prompt]
    cache_salt: str | None
    write: Callable[[list[bytes], dict[str, Any]], bytes]  # the answer in JSON, from the results and its last fields
    answer_bytes: int  # at most


Handler = Callable[[Call, Context], Job | PoolingJob | Reply]
