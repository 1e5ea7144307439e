"""The workers' side of `tailrace.ipc.routes`: finding a route's handler, and checking at start-up that it can work."""

import pkgutil
from functools import cache

from tailrace.ipc.routes import ROUTES
from tailrace.workers.chat.builder import configured_dialects
from tailrace.workers.chat.template import check_default_variables
from tailrace.workers.enforcement import check_filters
from tailrace.workers.job import Context, Handler, RefusalError
from tailrace.workers.protocols.lmi.invocations import check_lmi_settings

_KINDS = {
    "generate": "a model that generates text, as on /v1/chat/completions",
    "embed": "an embedding model, for /v1/embeddings",
    "score": "a reranker, for /v1/rerank and /score",
}


@cache
def find_handler(route: str) -> Handler:
    if route not in ROUTES:
        raise RefusalError(404, f"no route is named {route[:100]!r}; there are {', '.join(sorted(ROUTES))}")
    handler: Handler = pkgutil.resolve_name(f"tailrace.workers.protocols.{ROUTES[route].handler}")
    return handler


def check_task(route: str, context: Context) -> None:
    task, needed = context.model.task, ROUTES[route].task
    if needed not in (None, task):
        name = context.settings.model_names[0]
        raise ValueError(f"{name} is {_KINDS[task]}; {route} needs one that can {needed}")


def check_settings(context: Context) -> None:
    """Fails the launch, and not the first request, if a setting cannot be honoured or a plugin cannot be built."""
    check_lmi_settings(context)
    check_default_variables(context)
    check_filters(context)
    configured_dialects(context)
    for prepare in context.plugins.preparations:
        prepare(context)
