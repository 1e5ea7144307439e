"""Which priority a request asks for. It is read alike on every route."""

from typing import Annotated

import msgspec

from tailrace.ipc.priority import BACKGROUND, BACKGROUND_HEADER, LIMIT, PRIORITY_HEADER
from tailrace.ipc.settings import Settings
from tailrace.workers.job import Call

_Priority = Annotated[int, msgspec.Meta(gt=-LIMIT, lt=LIMIT)]


def read_priority(call: Call, settings: Settings) -> int:
    """The header is a proxy's, so it overrules the client's field. A proxy may send it to servers of either policy."""
    parameters = call.body.get("parameters")  # where LMI's bodies have their settings
    given = call.body.get("priority", parameters.get("priority") if isinstance(parameters, dict) else None)
    priority = 0 if given is None else _whole_number(given, "priority")
    if settings.scheduling_policy != "priority":
        if priority:
            raise ValueError("a priority other than 0 needs a server started with --scheduling-policy priority")
    elif PRIORITY_HEADER in call.headers:
        priority = _whole_number(call.headers[PRIORITY_HEADER], PRIORITY_HEADER)
    if (background := call.headers.get(BACKGROUND_HEADER, "0")) not in ("0", "1"):
        raise ValueError(f"{BACKGROUND_HEADER} must be 0 or 1")
    return priority + (BACKGROUND if background == "1" else 0)


def _whole_number(given: object, name: str) -> int:
    try:
        return msgspec.convert(given, _Priority, strict=False)
    except msgspec.ValidationError:
        raise ValueError(f"{name} must be a whole number, of less than 2**62 either way") from None
