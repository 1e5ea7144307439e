"""The tool calls of Hermes, Qwen2.5 and Qwen3."""

from tailrace.workers.parsers.dialect import Dialect
from tailrace.workers.parsers.marked_calls import MarkedCallReader
from tailrace.workers.parsers.reader import Reading


class HermesParser(MarkedCallReader):
    """`<tool_call>{"name": ..., "arguments": ...}</tool_call>`, which Qwen also writes."""

    markers = ("<tool_call>", "</tool_call>")

    def read_after_marker(self) -> Reading[bool]:
        if not (yield from self.read_calls()):
            return False
        closing = self.markers[1]
        is_bare = not "".join(self.held).strip(" \t\r\n,;")
        if is_bare and (yield from self.accept(closing)):
            self.held.clear()
        elif is_bare and self.ended and closing.startswith(self.text[self.at :]):
            self.take(len(self.text))  # the output was cut inside the tag
        return True


def _fits(template: str) -> bool:
    """Qwen3-Coder and GLM put XML, not JSON, inside the same tag."""
    return "<tool_call>" in template and "<function=" not in template and "<arg_key>" not in template


HERMES = Dialect(names=("hermes", "qwen", "qwen25"), reader=HermesParser, fits_template=_fits)
