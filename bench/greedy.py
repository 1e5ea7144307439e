"""Greedy and slow clients, for `bench.chaos`. Each misbehaves once, and returns the status that it got."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from urllib.parse import urlsplit

from bench.load import Json

STALL_SECONDS = 5.0
_PROMPT = list(range(1000, 9000))
_UPLOAD_BYTES = 30_000_000


async def _misbehave(url: str, body: bytes, *, is_whole: bool = True, reads: bool = True) -> str:
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Type: application/json\r\n"
    status = "none"
    with closing(writer), suppress(ConnectionError, TimeoutError, asyncio.IncompleteReadError):
        writer.write(f"{head}Content-Length: {len(body) + (not is_whole)}\r\nConnection: close\r\n\r\n".encode())
        writer.write(body)
        async with asyncio.timeout(None if reads else STALL_SECONDS):
            status = (await reader.readexactly(12))[9:].decode()
            while await (reader.read(2**20) if reads else asyncio.sleep(STALL_SECONDS, True)):
                pass
    writer.transport.abort()
    return status


def _asking(body: Json, *, reads: bool = True) -> Callable[[str], Awaitable[str]]:
    return partial(_misbehave, body=json.dumps(body).encode(), reads=reads)


_ECHO = {"prompt": _PROMPT, "echo": True, "logprobs": 1, "max_tokens": 1}
CLIENTS = {
    "4,096 choices of long prompts": _asking({"prompt": [_PROMPT] * 16, "n": 256, "max_tokens": 1}),
    "a long echo with logprobs, 32 times": _asking(_ECHO | {"n": 32, "stream": True}),
    "the same whole, 256 times": _asking(_ECHO | {"n": 256}),
    "an echo that is never read": _asking(_ECHO | {"n": 16}, reads=False),
    "an upload that stalls": partial(_misbehave, body=b" " * _UPLOAD_BYTES, is_whole=False, reads=False),
}
