"""Request schemas. Each module here lists its routes in `ROUTES`, so a new schema is a new file.

A module may also define `check(context)`, which refuses at start-up any setting that its routes cannot honour.
"""

import importlib
import pkgutil
from functools import cache
from types import ModuleType

from tailrace.workers.job import Context, RefusalError, Route


@cache
def _modules() -> list[ModuleType]:
    return [importlib.import_module(found.name) for found in pkgutil.iter_modules(__path__, f"{__name__}.")]


@cache
def _routes() -> dict[str, Route]:
    return {name: route for module in _modules() for name, route in getattr(module, "ROUTES", {}).items()}


def check_settings(context: Context) -> None:
    for module in _modules():
        if check := getattr(module, "check", None):
            check(context)


def find_route(name: str) -> Route:
    if name not in _routes():
        raise RefusalError(404, f"no route is named {name[:100]!r}; there are {', '.join(sorted(_routes()))}")
    return _routes()[name]
