"""`kv_transfer_params`: which leg of prefill and decode a request is. No message here repeats a peer's address."""

import json
import socket
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from tailrace.ipc.settings import Settings


class _Params(msgspec.Struct):
    do_remote_decode: bool = False
    do_remote_prefill: bool = False
    remote_host: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    remote_port: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None = None


@dataclass(frozen=True)
class KvTransfer:
    answer: str | None = None  # of a prefill leg: the parameters for its decode leg
    producer: str | None = None  # of a decode leg


def read_kv_transfer(request: Any, settings: Settings) -> KvTransfer:
    params = _params(request)
    producer = None
    if params.do_remote_prefill or params.remote_host is not None:
        if params.remote_host is None or params.remote_port is None:
            raise ValueError("kv_transfer_params needs remote_host and remote_port")
        producer = f"{params.remote_host}:{params.remote_port}"
        if producer not in settings.kv_transfer_peer:
            raise ValueError("kv_transfer_params names a peer that is not on this engine's --kv-transfer-peer list")
    return KvTransfer(_answer(settings) if params.do_remote_decode else None, producer)


def _params(request: Any) -> _Params:
    try:
        if request.HasField("kv_transfer_params_json"):
            return msgspec.json.decode(request.kv_transfer_params_json, type=_Params)
        if request.HasField("kv_transfer_params"):
            legacy = request.kv_transfer_params
            return msgspec.convert({"remote_host": legacy.remote_host, "remote_port": legacy.remote_port}, _Params)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"kv_transfer_params is not valid: {error}") from None
    return _Params()


def _answer(settings: Settings) -> str:
    if settings.kv_transfer_port is None:
        raise ValueError("this engine cannot prefill for another: it has no --kv-transfer-port")
    host = socket.gethostname() if settings.host in ("0.0.0.0", "::", "") else settings.host
    place = {"remote_host": f"[{host}]" if ":" in host else host, "remote_port": settings.kv_transfer_port}
    return json.dumps({"do_remote_prefill": True, "do_remote_decode": False, **place})
