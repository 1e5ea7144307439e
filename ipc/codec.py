"""Messages to and from msgpack. Decoding checks every type and builds plain records: bytes never choose code."""

from array import array
from typing import Any, Generic, TypeVar

import msgspec

from tailrace.ipc.token_ids import TokenIds, pack

M = TypeVar("M")


def _as_bytes(value: object) -> bytes:
    if not isinstance(value, array):
        raise TypeError(f"objects of type {type(value).__name__} cannot be encoded")
    return value.tobytes()


def _as_token_ids(kind: type, data: Any) -> TokenIds:
    return pack(data)


encode = msgspec.msgpack.Encoder(enc_hook=_as_bytes).encode


class UndecodableError(ValueError):
    def __init__(self, reason: str, frame: bytes = b"") -> None:
        super().__init__(reason)
        self.frame = frame


class Decoder(Generic[M]):
    """Reads frames as one of the union `messages`. Any other bytes raise `UndecodableError`."""

    def __init__(self, messages: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(messages, dec_hook=_as_token_ids).decode

    def decode(self, frame: bytes) -> M:
        try:
            message: M = self._decode(frame)
        except RecursionError:
            raise UndecodableError("the message is nested too deeply", frame) from None
        except (msgspec.DecodeError, ValueError, TypeError, OverflowError, MemoryError) as error:
            raise UndecodableError(str(error) or type(error).__name__, frame) from None
        return message
