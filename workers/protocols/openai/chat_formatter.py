"""The response of /v1/chat/completions."""

from typing import Any

import msgspec

from tailrace.plugins.formatter import Delta, Token
from tailrace.workers.protocols.openai.formatter import Gathered, Json, OpenAIFormatter, Options, encode, logprob_of

_PLACE = "\0"


class ChatFormatter(OpenAIFormatter):
    """Writes a choice as a `message`, or in a stream as a `delta`."""

    name = "openai-chat"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    text_choice = b'{"index":%d,"delta":{"content":TEXT},"logprobs":null,"finish_reason":null}'

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._part_frames: dict[tuple[int, int | None], list[bytes]] = {}  # by choice, and by call or else reasoning

    def start(self) -> bytes | None:
        super().start()
        return b"".join(map(self._role_frame, range(self.request.n))) if self.request.stream else None

    def format_parts(self, delta: Delta) -> bytes | None:
        """More reasoning, or more of a call's arguments, is most of an agent's output, and so has a frame ready."""
        calls = delta.tool_calls
        if delta.text or (calls and (delta.reasoning or len(calls) > 1 or calls[0].name is not None)):
            return super().format_parts(delta)
        key = delta.index, calls[0].index if calls else None
        frame = self._part_frames.get(key) or self._part_frames.setdefault(key, self._split_frame(*key))
        return encode(calls[0].arguments if calls else delta.reasoning).join(frame)

    def _split_frame(self, index: int, call_index: int | None) -> list[bytes]:
        """A chunk, cut at each place where its text goes."""
        gathered = Gathered(index, is_first=False)
        if call_index is None:
            gathered.reasonings.append(_PLACE)
        else:
            gathered.calls[call_index] = None, None, [_PLACE]
        return self.frame(choices=[self.choice(gathered)]).rsplit(encode(_PLACE), 2 if call_index is None else 1)

    def _role_frame(self, index: int) -> bytes:
        delta: Json = {"role": "assistant", "content": ""}
        beside = {}
        if self.options.token_ids:
            delta |= self.prompt_fields(index)
            beside["prompt_token_ids"] = delta["prompt_token_ids"]
        return self.frame(choices=[{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}], **beside)

    def choice(self, gathered: Gathered) -> Json:
        stream, message = self.request.stream, self._message(gathered)
        choice: Json = {
            "index": gathered.index,
            "delta" if stream else "message": message,
            "logprobs": None if self.options.logprobs is None else {"content": gathered.logprobs},
            "finish_reason": gathered.finish_reason,
        }
        if gathered.finish_reason is not None:
            choice["stop_reason"] = gathered.stop_reason
        if self.options.token_ids:
            choice["token_ids"] = message["completion_token_ids"] = gathered.token_ids
            message["completion_tokens"] = "".join(gathered.raw_texts)
            message |= {} if stream else self.prompt_fields(gathered.index)
        return choice | self.prompt_logprobs(gathered) if stream else choice

    def whole_fields(self, first: Gathered) -> Json:
        ids = {"prompt_token_ids": self.request.prompt_token_ids[0]} if self.options.token_ids else {}
        return ids | self.prompt_logprobs(first)

    def _message(self, gathered: Gathered) -> Json:
        content = "".join(gathered.texts)
        if self.options.echo and gathered.is_first:
            content = self.options.echo[0] + content
        message: Json
        if self.request.stream:
            message = {"content": content} if content else {}
        else:
            message = {"role": "assistant", "content": content or (None if gathered.calls else ""), "refusal": None}
        if gathered.reasonings:
            message["reasoning"] = message["reasoning_content"] = "".join(gathered.reasonings)
        if gathered.calls:
            message["tool_calls"] = [self._call(index, *call) for index, call in gathered.calls.items()]
        return message

    def _call(self, index: int, call_id: str | None, name: str | None, arguments: list[str]) -> Json:
        call: Json = {"index": index} if self.request.stream else {}
        if name is None:
            return call | {"function": {"arguments": "".join(arguments)}}
        return call | {"id": call_id, "type": "function", "function": {"name": name, "arguments": "".join(arguments)}}

    def logprob_entries(self, delta: Delta) -> list[Any]:
        # Encoded at once, so that a long whole response is neither held as objects nor encoded in one long pause.
        return [
            msgspec.Raw(encode(self._entry(token) | {"top_logprobs": list(map(self._entry, token.top))}))
            for token in delta.tokens
        ]

    def _entry(self, token: Token) -> Json:
        return {"token": self.spelling(token), "logprob": logprob_of(token), "bytes": list(token.bytes)}


class FunctionCallFormatter(ChatFormatter):
    """For a request with OpenAI's older `functions`, whose one call comes back as `function_call`."""

    def choice(self, gathered: Gathered) -> Json:
        choice = super().choice(gathered)
        message = choice["delta" if self.request.stream else "message"]
        if calls := message.pop("tool_calls", None):
            message["function_call"] = calls[0]["function"]
        return choice | {"finish_reason": "function_call"} if choice["finish_reason"] == "tool_calls" else choice
