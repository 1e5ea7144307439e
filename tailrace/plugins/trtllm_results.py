"""A request's result in TensorRT-LLM's shape, built from deltas. Callers and post-processors see the same classes.

A step costs the same however long the output is: cumulative text is joined only when somebody reads it.
"""

from dataclasses import dataclass
from typing import Any

from tailrace.ipc import generation
from tailrace.ipc.deltas import Added, Begun, CallPiece


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None


class CompletionOutput:
    """One choice. Each `*_diff` is what the latest step added; reading it consumes nothing."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.token_ids: list[int] = []
        self.logprobs: list[dict[int, Logprob]] = []  # the chosen token comes first in each
        self.cumulative_logprob: float | None = None
        self.prompt_logprobs: list[dict[int, Logprob]] | None = None  # from the prompt's second token on
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self.generation_logits = None
        self.text_diff = ""
        self.reasoning_diff = ""
        self._postprocess_result: Any = None
        self._texts: list[str] = []
        self._reasonings: list[str] = []
        self._call_pieces: list[CallPiece] = []
        self._new_call_pieces: list[CallPiece] = []
        self._num_old_tokens = 0
        self._had_text = False  # before the latest step

    def __repr__(self) -> str:
        names = ("index", "text", "token_ids", "cumulative_logprob", "finish_reason", "stop_reason")
        return f"CompletionOutput({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    @property
    def text(self) -> str:
        return _joined(self._texts)

    @text.setter
    def text(self, text: str) -> None:
        self._texts = [text]

    @property
    def reasoning(self) -> str:
        return _joined(self._reasonings)

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """In OpenAI's form."""
        arguments: dict[int, list[str]] = {}
        for piece in self._call_pieces:
            arguments.setdefault(piece.index, []).append(piece.arguments)
        return [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": "".join(arguments[c.index])}}
            for c in self._call_pieces
            if c.name is not None
        ]

    @property
    def length(self) -> int:
        return len(self.token_ids)

    @property
    def token_ids_diff(self) -> list[int]:
        return self.token_ids[self._num_old_tokens :]

    @property
    def logprobs_diff(self) -> list[dict[int, Logprob]]:
        return self.logprobs[self._num_old_tokens :]

    def _begin_step(self) -> None:
        self._had_text = self._had_text or bool(self.text_diff)
        self.text_diff = self.reasoning_diff = ""
        self._num_old_tokens = len(self.token_ids)
        if self._new_call_pieces:
            self._new_call_pieces = []

    def _add(self, added: Added) -> None:
        self.token_ids += added.token_ids
        self.text_diff += added.text
        self._texts.append(added.text)
        self.finish_reason, self.stop_reason = added.finish_reason, added.stop_reason
        if added.reasoning:
            self.reasoning_diff += added.reasoning
            self._reasonings.append(added.reasoning)
        if added.tool_calls:
            self._call_pieces += added.tool_calls
            self._new_call_pieces += added.tool_calls
        if added.logprobs is not None:
            self.logprobs += map(_by_token_id, added.token_ids, added.logprobs)
            for scores in added.logprobs:  # one at a time, so that the sum is the same whatever the steps
                self.cumulative_logprob = (self.cumulative_logprob or 0.0) + scores.logprob


class GenerationResultBase:
    """What a post-processor gets as `rsp`."""

    def __init__(self, request_id: int, sampling_params: Any, num_choices: int) -> None:
        self.id = request_id
        self.sampling_params = sampling_params
        self.outputs = [CompletionOutput(index) for index in range(num_choices)]
        self.cached_tokens = 0
        self.context_logits = None
        self._done = False
        self._begun = Begun("", 0, [])
        self._changed: list[CompletionOutput] = []  # by the latest step
        self._token_bytes: dict[int, bytes] = {}

    def _begin_step(self) -> None:
        for output in self._changed:
            output._begin_step()
        self._changed.clear()

    def _add(self, added: Added) -> None:
        output = self.outputs[added.index]
        output._add(added)
        if output not in self._changed:
            self._changed.append(output)
        if added.prompt_logprobs is not None:
            output.prompt_logprobs = list(map(_by_token_id, self._begun.prompt_token_ids[1:], added.prompt_logprobs))
        if added.token_bytes:
            self._token_bytes.update(added.token_bytes)


def _joined(parts: list[str]) -> str:
    count = len(parts)
    if count != 1:
        parts[:count] = ["".join(parts[:count])]
    return parts[0]


def _by_token_id(token_id: int, scores: generation.Logprob) -> dict[int, Logprob]:
    found = {token_id: Logprob(scores.logprob, scores.rank)}
    for rank, (other, logprob) in enumerate(zip(scores.top_ids, scores.top_logprobs, strict=True), 1):
        found.setdefault(other, Logprob(logprob, rank))
    return found
