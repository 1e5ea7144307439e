"""The response of /v1/responses."""

from typing import Any

import msgspec

from tailrace.ipc.api_errors import response_failure
from tailrace.ipc.client import Error
from tailrace.plugins.formatter import Usage
from tailrace.workers.protocols.blocks import Block, BlockFormatter
from tailrace.workers.protocols.openai.formatter import Json, encode
from tailrace.workers.protocols.openai.responses.tools import Callee, CustomInput, parse_object

# By the type of an item: how its id starts, the stem of its events' names, and the field that holds its text.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class ResponsesFormatter(BlockFormatter):
    """Ids come from the response's id and an item's place, so a worker that takes a stream over writes the same."""

    name = "openai-responses"

    def __init__(self, echoed: Json, callees: dict[str, Callee]) -> None:
        super().__init__()
        # A stream repeats these three times, and an agent's tools are tens of kilobytes.
        self._echoed = {name: msgspec.Raw(encode(value)) for name, value in echoed.items()}
        self._callees = callees
        self._inputs: dict[int, CustomInput] = {}  # by block
        self._num_events = 0
        self._delta_frame = b""  # of the open item, with a place for the event's number and one for its text

    def start(self) -> bytes | None:
        super().start()
        if not self.request.stream:
            return None
        response = self._response([], status="in_progress")
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def argument_filter(self, call: Block) -> CustomInput | None:
        return self._inputs.setdefault(call.index, CustomInput()) if self._type(call) == "custom_tool_call" else None

    def block_start(self, block: Block) -> bytes:
        kind, place = f"response.{_ITEMS[self._type(block)][1]}.delta".encode(), self._place(block)
        fields = encode(place | _logprobs(block))[1:-1]
        head = b'event: %b\ndata: {"type":"%b",' % (kind, kind)
        self._delta_frame = head + b'"sequence_number":%d,' + fields + b',"delta":%b}\n\n'
        events = self._event("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        if block.kind == "call":
            return events
        return events + self._event("content_part.added", **place, part=_part(block))

    def block_delta(self, text: str) -> bytes:
        self._num_events += 1
        return self._delta_frame % (self._num_events - 1, encode(text))

    def block_stop(self, block: Block) -> bytes:
        _, stem, field = _ITEMS[self._type(block)]
        place, item = self._place(block), self._item(block, self._status(block))
        done: Json = {field: block.text} | ({"name": item["name"]} if block.kind == "call" else {})
        events = self._event(f"{stem}.done", **place, **done, **_logprobs(block))
        if block.kind != "call":
            events += self._event("content_part.done", **place, part=_part(block))
        return events + self._event("output_item.done", output_index=block.index, item=item)

    def ending(self, usage: Usage) -> bytes:
        status = "incomplete" if self.is_cut else "completed"
        response = self._response(
            [self._item(block, self._status(block)) for block in self.blocks],
            status=status,
            incomplete_details={"reason": "max_output_tokens"} if self.is_cut else None,
            usage={
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self.count_reasoning_tokens()},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        )
        return self._event(status, response=response) if self.request.stream else encode(response)

    def error(self, status: int, message: str) -> bytes:
        """The open item gets no `done` event, since clients run a call when they see that."""
        output = [self._item(block, "completed") for block in self.blocks[:-1]]
        output += [self._item(block, "incomplete") for block in self.blocks[-1:]]
        return self._event("failed", response=self._response(output, **response_failure(Error(status, message))))

    def _response(self, output: list[Json], **fields: Any) -> Json:
        """A gateway that has to end the stream by itself reads the first four fields back."""
        request = self.request
        head = {"id": request.id, "object": "response", "created_at": request.created, "model": request.model}
        unset = dict.fromkeys(("error", "incomplete_details", "usage"))
        return {**head, **unset, **fields, "output": output, **self._echoed}

    def _event(self, name: str, /, **fields: Any) -> bytes:
        event = {"type": f"response.{name}", "sequence_number": self._num_events, **fields}
        self._num_events += 1
        return b"event: response.%b\ndata: %b\n\n" % (name.encode(), encode(event))

    def _callee(self, call: Block) -> Callee:
        return self._callees.get(call.name) or Callee(call.name)

    def _type(self, block: Block) -> str:
        if block.kind == "call":
            return "custom_tool_call" if self._callee(block).is_custom else "function_call"
        return "message" if block.kind == "text" else "reasoning"

    def _id(self, block: Block) -> str:
        return f"{_ITEMS[self._type(block)][0]}_{self.request.id.removeprefix('resp_')}{block.index:04x}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _status(self, block: Block) -> str:
        """A call is complete if its arguments are whole, whatever ended the output before its closing tag."""
        if self._type(block) == "function_call":
            is_whole = parse_object(block.text) is not None or not (block.is_cut or block.text.strip())
        else:
            is_whole = not block.is_cut and not (block.index in self._inputs and self._inputs[block.index].is_unclosed)
        return "completed" if is_whole else "incomplete"

    def _item(self, block: Block, status: str) -> Json:
        kind = self._type(block)
        item: Json = {"id": self._id(block), "type": kind, "status": status}
        if block.kind == "call":
            callee = self._callee(block)
            item |= {"call_id": block.call_id, "name": callee.name, _ITEMS[kind][2]: block.text}
            return item | {"namespace": callee.namespace} if callee.namespace else item
        item["content"] = [] if status == "in_progress" else [_part(block)]
        return {**item, "role": "assistant"} if block.kind == "text" else {**item, "summary": []}


def _logprobs(block: Block) -> Json:
    """Clients' types demand the field on the events of text."""
    return {"logprobs": []} if block.kind == "text" else {}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
