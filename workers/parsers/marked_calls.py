"""The base of the dialects that put a marker before each tool call. Whitespace that only separates calls is dropped."""

from tailrace.plugins.parser import Content
from tailrace.workers.parsers.json_calls import JsonCallReader
from tailrace.workers.parsers.reader import Reading


class MarkedCallReader(JsonCallReader):
    """Content, with calls wherever the first of `markers` stands."""

    kind = "tool"

    def read(self) -> Reading[None]:
        yield from self.read_from_gap(after_call=False)

    def read_from_gap(self, after_call: bool) -> Reading[None]:
        marker = self.markers[0]
        while True:
            if not after_call or "".join(self.held).strip(" \t\r\n,;"):
                self.release()
            yield from self.span()
            if after_call and not (yield from self.peek()):
                return
            if not (yield from self.accept(marker)):
                self.release()
                if not (yield from self.pass_until(marker, Content)):
                    return
            after_call = yield from self.read_after_marker()

    def read_after_marker(self) -> Reading[bool]:
        """True if a call opened."""
        return (yield from self.read_calls())
