"""The table of dialects, and which of them a name or a chat template stands for."""

import pkgutil
from collections.abc import Iterable

from tailrace.plugins.parser import Parser
from tailrace.workers.parsers.dialect import Dialect, dialect_of

# "module:record" in this folder. Where several fit a chat template, the first is taken.
_TABLE = (
    "mistral:MISTRAL",
    "hermes:HERMES",
    "llama:LLAMA",
    "think:THINK",
)
DIALECTS: list[Dialect] = [pkgutil.resolve_name(f"{__name__}.{entry}") for entry in _TABLE]


def choose_dialect(
    kind: str, name: str | None, template: str | None, user_parsers: Iterable[type[Parser]] = ()
) -> Dialect | None:
    """The dialect that reads `kind` and has `name`; with no name, the one that fits `template`. "none" is none."""
    if name is None:
        return next((each for each in DIALECTS if each.reads(kind) and each.fits_template(template or "")), None)
    dialects = [*DIALECTS, *map(dialect_of, user_parsers)]
    known = {"none": None} | {alias: each for each in dialects if each.reads(kind) for alias in each.names}
    try:
        return known[name.replace("-", "_")]
    except KeyError:
        raise ValueError(f"there is no {kind} parser named {name!r}; choose from {', '.join(sorted(known))}") from None
