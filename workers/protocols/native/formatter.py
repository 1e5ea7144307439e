"""Deltas as they are, in msgpack."""

import math

from tailrace.ipc.codec import encode
from tailrace.ipc.deltas import WITHHELD_ID, Added, Begun, CallPiece, Counted
from tailrace.ipc.generation import LAUNCH_VERSION, Logprob
from tailrace.plugins.formatter import Delta, Formatter, Token, Usage


class NativeFormatter(Formatter):
    """Writes the records of `tailrace.ipc.deltas`."""

    content_type = "application/msgpack"

    def __init__(self, interval: float = 1, has_logprobs: bool = False) -> None:
        """A choice's deltas are joined until they hold `interval` tokens or the choice ends.

        This is not `StreamInterval`, which passes the first token on at once and caps the interval. Clients of
        `generate` are promised at least so many tokens in every record but the last, and all in one if `interval` is
        infinite.
        """
        self.interval = interval
        self.has_logprobs = has_logprobs
        self._forgets_deltas = interval < math.inf
        self._held: dict[int, tuple[list[Delta], int]] = {}  # with their number of tokens

    def start(self) -> bytes:
        return encode(self.begun())

    def format(self, delta: Delta) -> bytes | None:
        added = self.gather(delta)
        return None if added is None else encode(added)

    def finish(self, usage: Usage) -> bytes:
        versions = None if usage.weight_versions == (LAUNCH_VERSION,) else usage.weight_versions
        return encode(Counted(usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens, versions))

    def begun(self) -> Begun:
        request = self.request
        return Begun(request.id, request.seed, request.prompt_token_ids[0], request.created)

    def gather(self, delta: Delta) -> Added | None:
        if self.interval == 1:
            added = Added(delta.index, delta.text, delta.token_ids, delta.finish_reason, delta.stop_reason)
            if self.has_logprobs or delta.reasoning or delta.tool_calls or delta.prompt_tokens:
                self._add_details(added, [delta])
            return added
        deltas, num_tokens = self._held.pop(delta.index, ([], 0))
        deltas.append(delta)
        num_tokens += len(delta.token_ids)
        if num_tokens < self.interval and delta.finish_reason is None:
            self._held[delta.index] = deltas, num_tokens
            return None
        text = "".join([each.text for each in deltas])
        token_ids = [token_id for each in deltas for token_id in each.token_ids]
        added = Added(delta.index, text, token_ids, delta.finish_reason, delta.stop_reason)
        self._add_details(added, deltas)
        return added

    def _add_details(self, added: Added, deltas: list[Delta]) -> None:
        added.reasoning = "".join([delta.reasoning for delta in deltas])
        calls = [call for delta in deltas for call in delta.tool_calls]
        added.tool_calls = [CallPiece(call.index, call.arguments, call.id, call.name) for call in calls] or None
        if deltas[0].prompt_tokens is not None:
            added.prompt_logprobs = [_scores(token) for token in deltas[0].prompt_tokens[1:]]
        if self.has_logprobs:
            added.logprobs = [scores for delta in deltas for scores in delta._logprobs or ()]
            positions = zip(added.token_ids, added.logprobs, strict=True)
            token_ids = [each for chosen, scores in positions for each in dict.fromkeys((chosen, *scores.top_ids))]
            spell = self.request.tokenizer.token_bytes
            added.token_bytes = [(each, b"" if each == WITHHELD_ID else spell(each)) for each in token_ids]


def _scores(token: Token) -> Logprob:
    top_logprobs = [other.logprob or 0.0 for other in token.top]
    return Logprob(token.logprob or 0.0, token.rank or 1, [other.id for other in token.top], top_logprobs)
