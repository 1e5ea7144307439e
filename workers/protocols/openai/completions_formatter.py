"""The response of /v1/completions."""

from collections.abc import Sequence
from typing import Any

from tailrace.plugins.formatter import Delta, Token
from tailrace.workers.preparing import in_slices
from tailrace.workers.protocols.openai.formatter import Gathered, Json, OpenAIFormatter, Options, logprob_of

_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class CompletionFormatter(OpenAIFormatter):
    """Writes a choice as `text`, after any echo, with its logprobs in OpenAI's four columns."""

    name = "openai-completion"
    whole_object = chunk_object = "text_completion"
    text_choice = b'{"index":%d,"text":TEXT,"logprobs":null,"finish_reason":null}'

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._offsets: dict[int, int] = {}  # where in each choice's text its next token starts

    def choice(self, gathered: Gathered) -> Json:
        output = "".join(gathered.texts)
        choice: Json = {
            "index": gathered.index,
            "text": self._echo(gathered.index) + output if gathered.is_first else output,
            "logprobs": None,
            "finish_reason": gathered.finish_reason,
        }
        if gathered.finish_reason is not None:
            choice["stop_reason"] = gathered.stop_reason
        if self.options.logprobs is not None:
            choice["logprobs"] = {name: [row[at] for row in gathered.logprobs] for at, name in enumerate(_COLUMNS)}
        if self.options.token_ids:
            choice["token_ids"] = choice["completion_token_ids"] = gathered.token_ids
            choice["completion_tokens"] = "".join(gathered.raw_texts)
            choice |= self.prompt_fields(gathered.index) if gathered.is_first else {}
        return choice | self.prompt_logprobs(gathered)

    def logprob_entries(self, delta: Delta) -> list[Any]:
        rows: list[Any] = []
        if delta.index not in self._offsets:
            if self.options.echo is not None:
                rows = self._prompt_rows(delta.prompt_tokens or [], self._echo(delta.index))
            self._offsets[delta.index] = len(self._echo(delta.index))
        for token in delta.tokens:
            rows.append(self._row(token, self._offsets[delta.index]))
            if not (token.special and self.options.skips_special_tokens):
                self._offsets[delta.index] += _characters_begun(token)
        return rows

    def spelling(self, token: Token) -> str:
        """Spellings are keys here, so a part of a character is written out in bytes to keep it distinct."""
        spelling = super().spelling(token)
        if "\ufffd" in spelling and spelling.encode() != token.bytes:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)
        return spelling

    def _echo(self, index: int) -> str:
        return "" if self.options.echo is None else self.options.echo[index // self.request.n]

    def _prompt_rows(self, tokens: Sequence[Token], text: str) -> list[Any]:
        rows, offset = [], 0
        for token in in_slices(tokens):
            rows.append(self._row(token, min(offset, len(text))))
            # The tokenizer adds things that the text lacks: a BOS token, or a space before the first word.
            spelling = token.bytes.decode(errors="ignore")
            if token.special and not text.startswith(spelling, offset):
                continue
            offset += _characters_begun(token) - (spelling.startswith(" ") and not text.startswith(" ", offset))
        return rows

    def _row(self, token: Token, offset: int) -> tuple[str, float | None, Json | None, int]:
        top = None
        if token.logprob is not None:
            top = {self.spelling(each): logprob_of(each) for each in (*token.top[: self.options.logprobs], token)}
        return self.spelling(token), logprob_of(token), top, offset


def _characters_begun(token: Token) -> int:
    return len(token.bytes.translate(None, _CONTINUATION_BYTES))
