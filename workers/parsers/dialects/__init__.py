"""The table of dialects, and which of them a name or a chat template stands for."""

from collections.abc import Iterable

from tailrace.plugins.parser import Parser
from tailrace.workers.parsers.dialect import Dialect, dialect_of
from tailrace.workers.parsers.dialects.detection import detect
from tailrace.workers.parsers.dialects.table import DIALECTS


def choose_dialect(
    kind: str, name: str | None, template: str | None, user_parsers: Iterable[type[Parser]] = ()
) -> Dialect | None:
    """The dialect that reads `kind` and has `name`; with no name, the one that `template` speaks. "none" is none."""
    if name is None:
        detected = detect(template or "")
        return detected.calling if kind == "tool" else detected.reasoning
    dialects = [*DIALECTS, *map(dialect_of, user_parsers)]
    known = {"none": None} | {alias: each for each in dialects if each.reads(kind) for alias in each.names}
    try:
        return known[name.replace("-", "_")]
    except KeyError:
        raise ValueError(f"there is no {kind} parser named {name!r}; choose from {', '.join(sorted(known))}") from None
