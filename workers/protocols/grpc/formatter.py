"""Deltas as `GenerateResponse` messages. Nothing is built that the request did not ask for."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from smg_grpc_proto import vllm_engine_pb2 as pb

from tailrace.ipc.frames import frame
from tailrace.ipc.generation import Logprob
from tailrace.plugins.formatter import Delta, Formatter, Token


@dataclass
class _Choice:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    cached_tokens: int = 0
    input_logprobs: Any = None


class GrpcFormatter(Formatter):
    """Writes a `chunk` for each step if the request streams, and a `complete` at the end of each choice."""

    content_type = "application/grpc"

    def __init__(self, sends_chunks: bool, num_top: int | None, kv_transfer_params: str | None) -> None:
        self._sends_chunks = sends_chunks
        self._num_top = num_top
        self._kv_transfer_params = kv_transfer_params
        self._choices: defaultdict[int, _Choice] = defaultdict(_Choice)

    def format(self, delta: Delta) -> bytes:
        choice = self._choices[delta.index]
        choice.token_ids += delta.token_ids
        choice.logprobs += delta._logprobs or ()
        choice.cached_tokens += delta.cached_tokens
        if delta.prompt_tokens is not None:
            choice.input_logprobs = _input_logprobs(delta.prompt_tokens)
        data = self._chunk(delta, choice) if self._sends_chunks and delta.token_ids else b""
        return data + self._complete(delta, self._choices.pop(delta.index)) if delta.finish_reason else data

    def _chunk(self, delta: Delta, choice: _Choice) -> bytes:
        response = pb.GenerateResponse()
        response.chunk.token_ids.extend(delta.token_ids)
        self._fill(response.chunk, delta.index, choice, delta.token_ids, delta._logprobs or [])
        if delta.prompt_tokens is not None:
            response.chunk.input_logprobs.CopyFrom(choice.input_logprobs)
        return frame(response.SerializeToString())

    def _complete(self, delta: Delta, choice: _Choice) -> bytes:
        complete = pb.GenerateComplete(
            output_ids=choice.token_ids,
            finish_reason=delta.finish_reason,
            input_logprobs=choice.input_logprobs,
            kv_transfer_params_json=self._kv_transfer_params,
            matched_stop_str=delta.stop_reason if isinstance(delta.stop_reason, str) else None,
            matched_token_id=delta.stop_reason if isinstance(delta.stop_reason, int) else None,
        )
        self._fill(complete, delta.index, choice, choice.token_ids, choice.logprobs)
        return frame(pb.GenerateResponse(complete=complete).SerializeToString(), completes=delta.index)

    def _fill(self, message: Any, index: int, choice: _Choice, token_ids: list[int], logprobs: list[Logprob]) -> None:
        message.index = index
        message.prompt_tokens = self.request.prompt_lengths[0]
        message.completion_tokens = len(token_ids)
        message.cached_tokens = choice.cached_tokens
        if self._num_top is not None:
            message.output_logprobs.token_ids.extend(token_ids)
            message.output_logprobs.token_logprobs.extend(scores.logprob for scores in logprobs)
            for scores in logprobs if self._num_top else ():
                message.output_logprobs.top_logprobs.add(token_ids=scores.top_ids, values=scores.top_logprobs)


def _input_logprobs(tokens: list[Token]) -> Any:
    message = pb.InputLogProbs(token_ids=[token.id for token in tokens])
    for token in tokens:
        message.token_logprobs.add(value=token.logprob)
    for token in tokens if tokens[-1].top else ():
        message.top_logprobs.add(token_ids=[top.id for top in token.top], values=[top.logprob for top in token.top])
    return message
