"""The one contract that every response format is written against, ours and users' alike."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, ClassVar, Literal, Protocol

from msgspec import Struct

from tailrace.ipc.generation import LAUNCH_VERSION, Logprob
from tailrace.plugins.parser import Content, Reasoning

FinishReason = Literal["stop", "length"]
Written = str | bytes | None


class Token(Struct, frozen=True):
    id: int
    text: str  # what this token released: the texts of a choice's tokens, joined, are its whole output
    bytes: bytes  # its own spelling, which may be part of a character
    special: bool
    logprob: float | None = None  # None unless the request asked for logprobs, and for a prompt's first token
    rank: int | None = None
    top: tuple["Token", ...] = ()  # the likeliest at this position, best first; each has its own spelling as text


class ToolCallDelta(Struct, frozen=True):
    """A piece of a tool call. Only the first piece of a call has its id and name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


DeltaPart = Reasoning | Content | ToolCallDelta


class Usage(Struct, frozen=True):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0
    weight_versions: tuple[str, ...] = (LAUNCH_VERSION,)  # of the weights that wrote the response, in order


class Delta(Struct, gc=False):
    """What one step added to one choice: any number of tokens, and text that may be empty.

    However tokens fall into steps, each field joined over a choice's deltas is the same, and exactly one delta of a
    choice, its last, has a finish reason.
    """

    index: int
    text: str  # without the reasoning and the tool calls, where parsers take those out
    token_ids: list[int]
    _texts: list[str]
    _spell: Callable[[int, str | None, Logprob | None], Token]
    _logprobs: list[Logprob] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # the stop string or stop id that matched
    reasoning: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()
    prompt_tokens: list[Token] | None = None  # on a choice's first delta, if the request asked for prompt logprobs
    cached_tokens: int = 0  # on a choice's first delta: the tokens of its prompt that the prefix cache held
    _parts: tuple[DeltaPart, ...] = ()  # set by the parsers, and only where there are several

    @property
    def parts(self) -> tuple[DeltaPart, ...]:
        """`reasoning`, `text` and `tool_calls` in the order that the model wrote them. No text among them is empty."""
        if self._parts:
            return self._parts
        reasoning = (Reasoning(self.reasoning),) if self.reasoning else ()
        return (*reasoning, Content(self.text), *self.tool_calls) if self.text else (*reasoning, *self.tool_calls)

    @property
    def tokens(self) -> list[Token]:
        logprobs: Sequence[Logprob | None] = self._logprobs or [None] * len(self.token_ids)
        return list(map(self._spell, self.token_ids, self._texts, logprobs))


class Tokenizer(Protocol):
    """What a formatter may ask of the worker's tokenizer."""

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]: ...

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str: ...

    def token_bytes(self, token_id: int) -> bytes: ...

    @property
    def huggingface(self) -> Any:
        """The transformers tokenizer. The first use takes seconds."""


class RequestInfo(Struct, frozen=True, kw_only=True):
    """The same on every worker that a request passes through."""

    id: str
    created: int  # seconds since 1970
    model: str
    body: dict[str, Any]
    stream: bool
    prompts: list[str | None]  # after the chat template; None for one that came as ids
    prompt_token_ids: list[list[int]]
    n: int  # choices a prompt: choice `i` answers prompt `i // n`
    seed: int
    tokenizer: Tokenizer

    @property
    def prompt_lengths(self) -> list[int]:
        """In tokens. For a long prompt, this is much cheaper than the first use of `prompt_token_ids`."""
        return list(map(len, self.prompt_token_ids))


class Formatter:
    """Turns one request's deltas into its response. Each request gets its own instance.

    `start`, `format` and `finish` may each be `def` or `async def`, and are never run at the same time for one
    request. What they return is sent in order: at once if the request streams, and otherwise all together at the end.
    """

    name: ClassVar[str]  # a request asks for the formatter by this name, as its `output_formatter`
    content_type: str = "text/plain; charset=utf-8"  # read after `start`
    needs_logprobs: ClassVar[bool] = False  # compute each token's logprob even if the request does not ask
    request: RequestInfo  # set before `start`
    # Our own formatters set these, so that a request's memory is not overestimated or underestimated:
    _forgets_deltas = False  # in a stream it keeps nothing of a delta that it has written
    _repeats_prompt = False  # it writes the prompt for each choice

    def start(self) -> Written | Awaitable[Written]:
        """Called once, before any delta."""
        return None

    def format(self, delta: Delta) -> Written | Awaitable[Written]:
        raise NotImplementedError(f"{type(self).__name__} has no format method")

    def finish(self, usage: Usage) -> Written | Awaitable[Written]:
        """Called once, after every choice has finished."""
        return None

    def error(self, status: int, message: str) -> Written:
        """The last bytes of a stream that fails after it has begun. With None, the gateway reports the error."""
        return None

    def _text_frame(self, index: int) -> tuple[bytes, bytes] | None:
        """Two parts such that `format` would write text alone as a JSON string between them, and remember nothing.

        A worker may then write this choice's chunks itself. It never does that for a plugin.
        """
        return None
