"""The response of /v1/messages."""

from typing import Any

import msgspec

from tailrace.ipc.api_errors import anthropic_error_event
from tailrace.ipc.client import Error
from tailrace.plugins.formatter import Delta, Usage
from tailrace.workers.protocols.anthropic.tool_input import ToolInput
from tailrace.workers.protocols.blocks import Block, BlockFormatter

Json = dict[str, Any]
encode = msgspec.json.Encoder().encode

_DELTA_HEAD = b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":{"type":%b:'
_DELTA_FIELDS = {
    "reasoning": b'"thinking_delta","thinking"',
    "text": b'"text_delta","text"',
    "call": b'"input_json_delta","partial_json"',
}


class MessagesFormatter(BlockFormatter):
    """Writes each block as a content block of Anthropic's: `thinking`, `text` or `tool_use`."""

    name = "anthropic-messages"

    def __init__(self, max_tokens: int | None) -> None:
        super().__init__()
        self._max_tokens = max_tokens
        self._has_begun = False
        self._delta_head = b""

    def format(self, delta: Delta) -> bytes | None:
        if self._has_begun or not self.request.stream:
            return BlockFormatter.format(self, delta)
        # Some clients read the prompt's counts from `message_start` alone, so it waits until the cached ones are known.
        self._has_begun = True
        usage = _counts(Usage(self.request.prompt_lengths[0], 0, delta.cached_tokens))
        message = self._message([], {"stop_reason": None, "stop_sequence": None}, usage)
        return _event("message_start", message=message) + (super().format(delta) or b"")

    def argument_filter(self, call: Block) -> ToolInput:
        return ToolInput()

    def block_start(self, block: Block) -> bytes:
        self._delta_head = _DELTA_HEAD % (block.index, _DELTA_FIELDS[block.kind])
        return _event("content_block_start", index=block.index, content_block=self._content(block, is_whole=False))

    def block_delta(self, text: str) -> bytes:
        return self._delta_head + encode(text) + b"}}\n\n"

    def block_stop(self, block: Block) -> bytes:
        stop = _event("content_block_stop", index=block.index)
        if block.kind != "reasoning":
            return stop
        signed = {"type": "signature_delta", "signature": self._signature(block)}
        return _event("content_block_delta", index=block.index, delta=signed) + stop

    def ending(self, usage: Usage) -> bytes:
        counts = _counts(usage) | {"output_tokens_details": {"thinking_tokens": self.count_reasoning_tokens()}}
        if self.request.stream:
            return _event("message_delta", delta=self._stop(usage), usage=counts) + _event("message_stop")
        content = [self._content(block, is_whole=True) for block in self.blocks]
        return encode(self._message(content, self._stop(usage), counts))

    def error(self, status: int, message: str) -> bytes:
        return anthropic_error_event(Error(status, message))

    def _message(self, content: list[Json], stop: Json, usage: Json) -> Json:
        head = {"id": self.request.id, "type": "message", "role": "assistant", "model": self.request.model}
        return {**head, "content": content, **stop, "usage": usage}

    def _content(self, block: Block, is_whole: bool) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": self._signature(block) if is_whole else ""}
        arguments = msgspec.Raw(block.text) if is_whole else {}
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}

    def _signature(self, block: Block) -> str:
        """Clients drop a thinking block that has none. It is never verified."""
        return f"{self.request.id.removeprefix('msg_')}{block.index:04x}"

    def _stop(self, usage: Usage) -> Json:
        matched = self.last_delta and self.last_delta.stop_reason
        if isinstance(matched, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": matched}
        if self.is_cut:
            reason = "max_tokens" if usage.completion_tokens == self._max_tokens else "model_context_window_exceeded"
        else:
            reason = "tool_use" if any(block.kind == "call" for block in self.blocks) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}


def _counts(usage: Usage) -> Json:
    """Here, unlike in OpenAI's formats, `input_tokens` leaves out the tokens that the cache held."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def _event(kind: str, **fields: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **fields}))
