"""The model's tokens as llguidance sees them."""

import re
from itertools import takewhile
from pathlib import Path

import msgspec
import numpy as np
from llguidance import LLTokenizer
from numpy.typing import NDArray

from tailrace.ipc.model import ModelInfo


class Vocabulary:
    """Built once for a model, and shared by all of its grammars."""

    def __init__(self, model: ModelInfo, trust_remote_code: bool = False) -> None:
        self.size, self.eos_token_ids = model.vocab_size, model.eos_token_ids
        self._mask_bytes = -(-self.size // 8)
        parts = _describe_tokenizer(model.tokenizer_folder, trust_remote_code)
        added = msgspec.json.decode(parts.get("added_tokens", b"[]"))
        # A tokenizer may list added tokens that the model has no row for, as Gemma 3's does.
        count = max([self.size, *(token["id"] + 1 for token in added)])
        description = msgspec.json.encode({**parts, "truncation": None, "padding": None}).decode()
        try:
            self.tokenizer = LLTokenizer(description, n_vocab=count, eos_token=self.eos_token_ids or None)
        except ValueError as error:
            raise ValueError(f"this model's tokenizer does not support structured output: {error}") from None
        self._overruns: dict[bytes, list[int]] = {}
        # llguidance's special tokens: those that the tokenizer calls so, and every added one in angle brackets.
        self._special: dict[str, int] = {
            each["content"]: each["id"] for each in added if self.tokenizer.is_special_token(each["id"])
        }
        spellings = "|".join(map(re.escape, sorted(self._special, key=len, reverse=True)))
        self._special_pattern = re.compile(f"({spellings or '(?!)'})")

    def bytes_of(self, token: int) -> bytes:
        return self.tokenizer.decode_bytes([token])

    def tokens_of(self, text: bytes) -> list[int]:
        return self.known(self.tokenizer.tokenize_bytes(text, parse_special=True))

    def id_of(self, token: int | str) -> int:
        ids = self.tokens_of(token.encode()) if isinstance(token, str) else [token]
        if len(ids) != 1 or not 0 <= ids[0] < self.size:
            raise ValueError(f"{token!r} is not one of the model's tokens")
        return ids[0]

    def split(self, text: str) -> list[str | int]:
        """The special tokens in a text, as ids, and the pieces between them."""
        pieces: list[str] = self._special_pattern.split(text)
        return [self._special.get(piece, piece) for piece in pieces if piece]

    def known(self, token_ids: list[int]) -> list[int]:
        """Up to the first that the model has no row for."""
        return list(takewhile(self.size.__gt__, token_ids))

    def mask_of(self, bits: bytes) -> NDArray[np.uint8]:
        """llguidance's mask, cut to the model's tokens."""
        mask = np.frombuffer(bits, np.uint8, self._mask_bytes).copy()
        mask[-1] &= 0xFF >> -self.size % 8
        return mask

    def empty_mask(self) -> NDArray[np.uint8]:
        return np.zeros(self._mask_bytes, np.uint8)

    def overruns(self, ending: bytes) -> list[int]:
        """The tokens that start with the end of a tag and go on with more than whitespace."""
        if ending not in self._overruns:
            pieces = enumerate(map(self.bytes_of, range(self.size)))
            self._overruns[ending] = [
                token for token, piece in pieces if piece.startswith(ending) and piece[len(ending) :].strip()
            ]
        return self._overruns[ending]


def _describe_tokenizer(folder: str, trust_remote_code: bool) -> dict[str, msgspec.Raw]:
    path = Path(folder, "tokenizer.json")
    if path.is_file():
        text = path.read_bytes()
    else:
        from transformers import AutoTokenizer

        text = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code).backend_tokenizer.to_str()
    return msgspec.json.decode(text, type=dict[str, msgspec.Raw])
