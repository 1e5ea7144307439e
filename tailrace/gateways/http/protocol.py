"""uvicorn's HTTP/1.1, changed to serve a request that offers to switch protocols as if it had made no offer.

Java's HTTP client offers HTTP/2 with every plain-text request. httptools takes whatever follows the head of such a
request for the new protocol, so uvicorn would pass the request on without its body.
"""

from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class DecliningUpgrades(HttpToolsProtocol):
    """Parses a request with an Upgrade header a second time, without that header."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.parser = _Parser(self)  # type: ignore[assignment]
        self.head_without_offer: bytes | None = None

    def on_headers_complete(self) -> None:
        # httptools counts CONNECT as an upgrade too, though it has no such header.
        if not (self.parser.should_upgrade() and b"upgrade" in dict(self.headers)):
            self.on_request_head()
            return
        kept = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        start = b"%b %b HTTP/%b\r\n" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        self.head_without_offer = b"".join([start, *kept, b"\r\n"])

    def on_message_complete(self) -> None:
        if self.head_without_offer is None:
            self.on_request_complete()

    def on_request_head(self) -> None:
        """Once for each request, though one that makes an offer is parsed twice."""
        super().on_headers_complete()

    def on_request_complete(self) -> None:
        super().on_message_complete()


class _Parser:
    """Where httptools stops at an offer, this starts again on the same request without it."""

    def __init__(self, protocol: DecliningUpgrades) -> None:
        self._protocol = protocol
        self._parser = protocol.parser

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parser, name)

    def feed_data(self, data: bytes) -> None:
        while True:
            try:
                self._parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                head, self._protocol.head_without_offer = self._protocol.head_without_offer, None
                if head is None:
                    raise
                self._parser, data = httptools.HttpRequestParser(self._protocol), head + data[upgrade.args[0] :]
