"""The special tokens that a tokenizer puts around one text, or around a pair."""

from typing import Any, NamedTuple

from tailrace.ipc.token_ids import TokenIds, pack

_PLACEHOLDER_IDS = 2**31 - 1, 2**31 - 2


class Frame(NamedTuple):
    """BOS and EOS, as a rule."""

    opening: TokenIds
    closing: TokenIds

    @classmethod
    def of(cls, backend: Any) -> "Frame":
        ids = backend.post_process(_placeholder(backend, 0)).ids
        at = ids.index(_PLACEHOLDER_IDS[0])
        return cls(pack(ids[:at]), pack(ids[at + 1 :]))


class PairFrame(NamedTuple):
    """The ids before, between and after two texts."""

    opening: TokenIds
    middle: TokenIds
    closing: TokenIds
    num_first_type: int | None  # of the middle's tokens, before token type 1 begins; None if it never does

    @classmethod
    def of(cls, backend: Any) -> "PairFrame":
        pair = backend.post_process(_placeholder(backend, 0), _placeholder(backend, 1))
        ids, (first, second) = pair.ids, map(pair.ids.index, _PLACEHOLDER_IDS)
        num_first_type = pair.type_ids.index(1) - first - 1 if pair.type_ids[second] == 1 else None
        return cls(pack(ids[:first]), pack(ids[first + 1 : second]), pack(ids[second + 1 :]), num_first_type)


def _placeholder(backend: Any, text_index: int) -> Any:
    """The encoding of a text with one token. The library marks a pair's second text as it encodes it, with type 1."""
    placeholder = backend.encode("", add_special_tokens=False)
    placeholder.pad(1, pad_id=_PLACEHOLDER_IDS[text_index], pad_type_id=text_index)
    return placeholder
