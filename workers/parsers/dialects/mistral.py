"""The tool calls of Mistral's models."""

import re

from tailrace.workers.parsers.dialect import Dialect
from tailrace.workers.parsers.marked_calls import MarkedCallReader
from tailrace.workers.parsers.reader import Reading

_WORD = re.compile(r"[\w.:-]*")
_ID_LENGTH = 9  # its templates refuse a call id of any other length


class MistralParser(MarkedCallReader):
    """`[TOOL_CALLS][{"name": ..., "arguments": ...}]`, or the newer `[TOOL_CALLS]name[ARGS]{...}`."""

    markers = ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]")

    def read_after_marker(self) -> Reading[bool]:
        yield from self.span()
        name = yield from self.span(_WORD)
        if not name:
            return (yield from self.read_calls())
        if (yield from self.accept("[CALL_ID]")):
            yield from self.span(_WORD)
        yield from self.accept("[ARGS]")
        yield from self.span()
        if (yield from self.peek()) != "{":
            return False
        yield from self.read_arguments(name)
        return True


MISTRAL = Dialect(
    names=("mistral",),
    reader=MistralParser,
    fits_template=lambda template: "[TOOL_CALLS]" in template,
    id_for_template=lambda call_id: call_id[-_ID_LENGTH:].rjust(_ID_LENGTH, "0"),
)
