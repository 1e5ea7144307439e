"""What OpenAI's two response formats share: the envelope, event-stream framing, usage and errors.

A chunk is one delta gathered; the whole response is all of a choice's deltas gathered by the same code.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import msgspec

from tailrace.ipc.api_errors import OPENAI_ERRORS
from tailrace.ipc.client import Error
from tailrace.plugins.formatter import Delta, Formatter, Token, Usage
from tailrace.workers.preparing import in_slices

Json = dict[str, Any]
encode = msgspec.json.Encoder().encode

_LOWEST_LOGPROB = -9999.0  # OpenAI's number for "impossible"


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """What a request asks to be told."""

    include_usage: bool = False
    continuous_usage: bool = False
    logprobs: int | None = None  # how many of the likeliest tokens to list at each position
    prompt_logprobs: bool = False
    token_ids: bool = False
    tokens_as_ids: bool = False
    echo: list[str] | None = None  # for each prompt, the text that precedes its choices
    skips_special_tokens: bool = True
    weight_versions: bool = False


@dataclass(slots=True)
class Gathered:
    """Consecutive deltas of one choice, joined."""

    index: int
    is_first: bool  # they start with the choice's first delta
    texts: list[str] = field(default_factory=list)
    reasonings: list[str] = field(default_factory=list)
    calls: dict[int, tuple[str | None, str | None, list[str]]] = field(default_factory=dict)  # id, name, arguments
    logprobs: list[Any] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    raw_texts: list[str] = field(default_factory=list)  # before any parser
    prompt_tokens: list[Token] | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None


class OpenAIFormatter(Formatter):
    """The base of the chat and completions formatters, which differ in how they write a choice."""

    _forgets_deltas = True
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    text_choice: ClassVar[bytes]  # a chunk's choice that has text alone, with %d for the index and TEXT for the text

    def __init__(self, options: Options) -> None:
        self.options = options
        self._repeats_prompt = options.echo is not None or options.token_ids
        self._text_frames: dict[int, tuple[bytes, bytes]] = {}  # for choices whose chunks can be text alone
        self._gathered: dict[int, Gathered] = {}  # for a whole response
        self._begun: set[int] = set()
        self._calling: set[int] = set()
        self._num_tokens = 0

    def choice(self, gathered: Gathered) -> Json:
        """One entry of `choices`."""
        raise NotImplementedError

    def logprob_entries(self, delta: Delta) -> list[Any]:
        raise NotImplementedError

    def whole_fields(self, first: Gathered) -> Json:
        """What a whole response has beside its choices and usage."""
        return {}

    def start(self) -> bytes | None:
        self.content_type = "text/event-stream" if self.request.stream else "application/json"
        return None

    def format(self, delta: Delta) -> bytes | None:
        frame = self._text_frames.get(delta.index)
        if frame is None or delta.finish_reason:
            return self._format_in_full(delta)
        if delta.reasoning or delta.tool_calls:
            return self.format_parts(delta)
        return frame[0] + encode(delta.text) + frame[1] if delta.text else None

    def format_parts(self, delta: Delta) -> bytes | None:
        """A chunk in the middle of a stream that has reasoning or calls, and neither logprobs nor ids."""
        return self._format_in_full(delta)

    def finish(self, usage: Usage) -> bytes:
        totals = _usage(usage.prompt_tokens, usage.completion_tokens)
        totals["prompt_tokens_details"] = {"cached_tokens": usage.cached_tokens}
        closing = {"usage": totals} | (
            {"weight_versions": usage.weight_versions} if self.options.weight_versions else {}
        )
        if self.request.stream:
            return (self.frame(choices=[], **closing) if self.options.include_usage else b"") + b"data: [DONE]\n\n"
        gathered = [self._gathered[index] for index in sorted(self._gathered)]
        choices = [self.choice(each) for each in in_slices(gathered)]
        return encode(self._envelope() | {"choices": choices} | closing | self.whole_fields(gathered[0]))

    def error(self, status: int, message: str) -> bytes:
        body = OPENAI_ERRORS.body(Error(status, message))
        return b"data: %b\n\n" % body  # and no [DONE], which would mean success

    def frame(self, **fields: Any) -> bytes:
        if self.options.continuous_usage and "usage" not in fields:
            fields["usage"] = _usage(sum(self.request.prompt_lengths), self._num_tokens)
        return b"data: " + encode(self._envelope() | fields) + b"\n\n"

    def spelling(self, token: Token) -> str:
        return f"token_id:{token.id}" if self.options.tokens_as_ids else token.bytes.decode(errors="replace")

    def prompt_fields(self, index: int) -> Json:
        """FastDeploy's names for the prompt of choice `index`; its `prompt_tokens` is text."""
        number = index // self.request.n
        return {
            "prompt_token_ids": self.request.prompt_token_ids[number],
            "prompt_tokens": self.request.prompts[number],
        }

    def prompt_logprobs(self, gathered: Gathered) -> Json:
        """In vLLM's form: a map from token id to scores for each position but the first."""
        if not self.options.prompt_logprobs or gathered.prompt_tokens is None:
            return {}
        positions: list[Json | None] = [None]
        for token in in_slices(gathered.prompt_tokens[1:]):
            ranked = [*enumerate(token.top, 1), (token.rank, token)]
            positions.append(
                {
                    str(each.id): {"logprob": logprob_of(each), "rank": rank, "decoded_token": self.spelling(each)}
                    for rank, each in ranked
                }
            )
        return {"prompt_logprobs": positions}

    def _text_frame(self, index: int) -> tuple[bytes, bytes] | None:
        return self._text_frames.get(index)

    def _envelope(self) -> Json:
        request = self.request
        kind = self.chunk_object if request.stream else self.whole_object
        return {"id": request.id, "object": kind, "created": request.created, "model": request.model}

    def _format_in_full(self, delta: Delta) -> bytes | None:
        index = delta.index
        if not self.request.stream:
            self._gather(self._gathered.get(index) or self._gathered.setdefault(index, Gathered(index, True)), delta)
            return None
        gathered = Gathered(index, is_first=index not in self._begun)
        if gathered.is_first:
            self._begin(index)
        self._gather(gathered, delta)
        return self.frame(choices=[self.choice(gathered)])

    def _begin(self, index: int) -> None:
        self._begun.add(index)
        options = self.options
        if options.logprobs is None and not options.token_ids and not options.continuous_usage:
            before, _, after = self.frame(choices=[msgspec.Raw(self.text_choice % index)]).rpartition(b"TEXT")
            self._text_frames[index] = before, after

    def _gather(self, gathered: Gathered, delta: Delta) -> None:
        gathered.texts.append(delta.text)
        if delta.reasoning:
            gathered.reasonings.append(delta.reasoning)
        for call in delta.tool_calls:
            gathered.calls.setdefault(call.index, (call.id, call.name, []))[2].append(call.arguments)
            self._calling.add(delta.index)
        if self.options.logprobs is not None:
            gathered.logprobs += self.logprob_entries(delta)
        if self.options.token_ids:
            gathered.token_ids += delta.token_ids
            gathered.raw_texts += [token.text for token in delta.tokens]
        if delta.prompt_tokens is not None:
            gathered.prompt_tokens = delta.prompt_tokens
        if delta.finish_reason is not None:
            called = delta.finish_reason == "stop" and delta.index in self._calling
            gathered.finish_reason = "tool_calls" if called else delta.finish_reason
            gathered.stop_reason = delta.stop_reason
        self._num_tokens += len(delta.token_ids)


def logprob_of(token: Token) -> float | None:
    if token.logprob is None:
        return None
    return min(token.logprob, 0.0) if token.logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB  # NaN gives the lowest too


def _usage(prompt_tokens: int, completion_tokens: int) -> Json:
    total = prompt_tokens + completion_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total}
