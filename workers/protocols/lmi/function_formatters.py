"""Users' `@output_formatter` functions, run as formatters.

Whatever the size of a step, a function sees its tokens arrive one at a time, and `finished` turn true with the last.
So one that takes a single token a call never falls behind, and one that looks at `finished` ends exactly once.
"""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from tailrace.plugins import lmi
from tailrace.plugins.formatter import Delta, Formatter, Usage
from tailrace.workers.best_of import cumulative_logprob
from tailrace.workers.protocols.calling import Calls, Fields, Wrapper, drive, token_by_token
from tailrace.workers.protocols.lmi.formatters import CONTENT_TYPES, as_lmi_token, encode, extend
from tailrace.workers.protocols.lmi.json_lines import events_of

Function = Callable[..., Any]


class IteratorFormatter(Formatter):
    """For `function(request_output)`."""

    needs_logprobs = True

    def __init__(self, function: Function, output: lmi.TextGenerationOutput) -> None:
        self._function = function
        self._output = output
        self._held: dict[int, list[Delta]] = {}  # with several sequences, until the best is known

    def format(self, delta: Delta) -> bytes | Awaitable[bytes] | None:
        if delta.prompt_tokens:
            self._output.prompt_tokens_details = list(map(as_lmi_token, delta.prompt_tokens))
        if self.request.n == 1:
            return drive(self._feed([delta]))
        self._held.setdefault(delta.index, []).append(delta)
        return None

    def finish(self, usage: Usage) -> bytes | Awaitable[bytes] | None:
        if not self._held:
            return None
        output, held = self._output, self._held
        best, *others = sorted(sorted(held), key=lambda index: -cumulative_logprob(held[index]))
        output.sequences = {index: output._new_sequence() for index in sorted(held)}
        output.best_sequence_index, output.other_sequences_indices = best, others
        for index in others:
            for delta in held[index]:
                for token in extend(output.sequences[index], delta):
                    token.request_id = output.request_id
        return drive(self._feed(held[best]))

    def error(self, status: int, message: str) -> bytes:
        return encode({"code": status, "error": message}) + b"\n"

    def _feed(self, deltas: list[Delta]) -> Calls[bytes]:
        output, parts = self._output, []
        sequence = output.sequences[output.best_sequence_index]
        for delta in deltas:
            for token in extend(sequence, delta):
                token.request_id = output.request_id
                output.finished = token is sequence.get_last_token()
                while True:  # again while tokens are left, but only if the last call took one
                    num_read = sequence._num_read
                    parts.append(_as_bytes((yield self._function(output))))
                    if sequence._num_read == num_read or not sequence.has_next_token():
                        break
        return b"".join(parts)


def per_token(function: Function, num_arguments: int) -> Function:
    """For one request, `function(token, is_first, is_last, details, generated_text[, request_id])` as an iterator's."""
    token_dicts: list[dict[str, Any]] = []

    def call(output: lmi.TextGenerationOutput) -> Any:
        asked, sequence = output.input, output.sequences[output.best_sequence_index]
        token, _, is_first, is_last = sequence.get_next_token()
        text = (asked.input_text or "") if asked.parameters.get("return_full_text") else ""
        if is_last:
            text += "".join(each.text for each in sequence.tokens)
        details = {}
        if asked.parameters.get("details", asked.tgi_compat):
            token_dicts.append(token.as_tgi_dict() if asked.tgi_compat else token.as_dict())
            details = {
                "finish_reason": sequence.finish_reason,
                "tokens": token_dicts,
                "generated_tokens": len(sequence.tokens),
                "inputs": asked.input_text,
                "parameters": asked.parameters,
                "prompt_tokens": len(asked.input_ids),
            }
        return function(*(token, is_first, is_last, details, text, output.request_id)[:num_arguments])

    return call


class ResponseFormatter(Wrapper):
    """For async mode's `function(response)`: it gets OpenAI's whole response, or each event of the stream as text."""

    def __init__(self, function: Function, inner: Formatter, is_parsed: bool) -> None:
        super().__init__(inner)
        self._function = function
        self._is_parsed = is_parsed

    def start(self) -> bytes | Awaitable[bytes]:
        written = super().start()
        self.content_type = CONTENT_TYPES["jsonlines" if self.request.stream else "json"]
        return drive(self._lines([written]))

    def format(self, delta: Delta) -> bytes | Awaitable[bytes]:
        deltas = [delta] if self._is_parsed else token_by_token(delta)
        return drive(self._lines(list(map(self.inner.format, deltas))))

    def finish(self, usage: Usage) -> bytes | Awaitable[bytes]:
        written = self.inner.finish(usage)
        return drive(self._lines([written]) if self.request.stream else self._whole(written))

    def error(self, status: int, message: str) -> bytes:
        return encode({"code": status, "error": message}) + b"\n"

    def _lines(self, chunks: list[Any]) -> Calls[bytes]:
        lines = []
        for event in events_of(b"".join(filter(None, chunks))):
            line = _as_bytes((yield self._function(event.decode() + "\n\n")))
            lines.append(line if not line or line.endswith(b"\n") else line + b"\n")
        return b"".join(lines)

    def _whole(self, written: Any) -> Calls[bytes]:
        return _as_bytes((yield self._function(Fields.parse(written))))


def _as_bytes(result: object) -> bytes:
    if isinstance(result, dict | list):
        result = json.dumps(result, ensure_ascii=False)
    elif dump := getattr(result, "model_dump_json", None):
        result = dump()
    if isinstance(result, str):
        return result.encode()
    if isinstance(result, bytes | None):
        return result or b""
    raise TypeError(f"an output formatter must return str, bytes, a dict or None, not {type(result).__name__}")
