"""The cheapest ZeroMQ client that we could write: it keeps what arrives, and looks at it once the clock has stopped."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Self

import zmq
from msgspec import Raw

from bench.load import Json, LoadError
from tailrace.ipc import client
from tailrace.ipc.codec import Decoder, encode

SILENCE_MS = 60_000


class Wire:
    def __init__(self, endpoint: str) -> None:
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        for option, value in ((zmq.SNDHWM, 0), (zmq.RCVHWM, 0), (zmq.LINGER, 0), (zmq.RCVTIMEO, SILENCE_MS)):
            self._socket.set(option, value)
        self._socket.connect(endpoint)
        self._decoder: Decoder[client.ToClient] = Decoder(client.ToClient)
        self._received: list[client.Chunks] = []
        self._num_sent = self._num_ended = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def send(self, route: str, bodies: Iterable[Json]) -> None:
        """Requests are numbered from 0, in the order sent."""
        for body in bodies:
            self._socket.send(encode(client.Request(client.VERSION, self._num_sent, route, Raw(encode(body)))))
            self._num_sent += 1

    def abort(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._socket.send(encode(client.Abort(number)))

    def wait(self, allowed_status: int | None = None) -> None:
        """Read until every request has ended. One that fails with any other status spoils the run."""
        while self._num_ended < self._num_sent:
            message = self._decoder.decode(self._socket.recv())
            if not isinstance(message, client.Chunks):
                raise LoadError(f"the router answered {message}")
            for end in message.ends:
                if end.error and end.error.status != allowed_status:
                    raise LoadError(f"request {end.id} ended with status {end.error.status}: {end.error.message}")
            self._received.append(message)
            self._num_ended += len(message.ends)

    def events(self) -> list[list[Json]]:
        """Each request's server-sent events."""
        pieces = defaultdict(list)
        for message in self._received:
            for number, data in zip(message.ids, message.data, strict=True):
                pieces[number].append(data)
        bodies = (b"".join(pieces[number]).split(b"\n") for number in range(self._num_sent))
        return [[json.loads(line[5:]) for line in body if line.startswith(b"data: {")] for body in bodies]
