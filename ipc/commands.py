"""Commands: whatever is asked of an engine apart from generating. Each is one record, answered by a `Result`.

A socket decodes only the commands of its own union, and that decides who may give which:

| Commands                             | Given by             | Carried out by                        |
| `ClientCommand`                      | a client             | every scheduler, through the router   |
| `OperatorCommand`                    | the operator         | every scheduler, through the router   |
| `ReadStatus`, `Begin`, `EndWait`     | the router           | a scheduler                           |
| `plans.RankCommand`                  | the scheduler        | every rank, in order with the steps   |
| `control.Register`                   | the engine's owner   | every worker, through the launcher    |

The client endpoint takes no API key, so a command that imports code or reads files must never be a `ClientCommand`.
An `OperatorCommand` crosses it only with the launch's own key: see `client.ByOperator`.
"""

from typing import Literal

from msgspec import Struct

from tailrace.ipc.kv_events import Change
from tailrace.ipc.status import SchedulerStatus

PauseMode = Literal["abort", "wait", "keep"]
SleepPart = Literal["weights", "kv_cache"]
BEGIN_ID = 0  # the router numbers its other commands from 1


def _private_tag(name: str) -> str:
    """On the client endpoint, the underscore marks a message that is no part of the public protocol."""
    return f"_{name}"


class Command(Struct, tag=_private_tag, kw_only=True):
    id: int = 0  # set by each process that sends it on, and unique among that process's commands


class Result(Struct, tag=_private_tag):
    id: int  # the command's
    error: str | None = None
    error_status: int = 400  # as in HTTP


class ResetPrefixCache(Command):
    """Running requests keep their blocks, but no later request finds what was computed before."""


class ReadKvEvents(Command):
    cursor: int | None = None  # from the last result; None asks for all that the prefix cache holds


class KvEventsResult(Result, kw_only=True):
    """For a cursor that is None or too old, the changes are `Cleared` and then all that the prefix cache holds."""

    cursor: int
    changes: list[Change]


class ReadStatus(Command):
    """The scheduler's part of the answer to a client's `StatusQuery`."""


class StatusResult(Result, kw_only=True):
    status: SchedulerStatus


class Begin(Command):
    """The last of the commands that bring a new scheduler to the engine's state. Requests follow its result."""

    max_model_len: int  # the same on every replica, or a request could not move
    last_log_id: int  # what a worker submits up to this was meant for an earlier scheduler


class LoadAdapter(Command):
    """Its id becomes the adapter's, so that is the same on every replica."""

    name: str
    folder: str  # absolute, on the first host
    replaces: bool = False  # an adapter of this name gives way, once the new one is ready


class UnloadAdapter(Command):
    name: str


class ListAdapters(Command):
    pass


class AdaptersResult(Result, kw_only=True):
    """Of any `AdapterCommand` that succeeded."""

    folders: dict[str, str]  # of all the adapters that are now loaded, by name


class Pause(Command):
    """Open requests fail ("abort"), finish first ("wait"), or stand still ("keep"). Only "keep" queues new ones."""

    mode: PauseMode = "abort"
    clears_cache: bool = True
    last_awaited: int = 0  # for "wait", the router fills in the id of its newest open request


class Resume(Command):
    pass


class Sleep(Command):
    """A pause in which the ranks give up their memory: that of the weights too at level 2, and always on a GPU."""

    level: Literal[1, 2] = 1
    mode: PauseMode = "abort"
    last_awaited: int = 0  # as in `Pause`


class EndWait(Command):
    """Every request that the pauses so far were waiting for has ended. Only the router can tell: a request may still be
    with its worker, or on its way from one replica to another.
    """


class WakeUp(Command):
    """The ranks wake, and the pause ends, once both parts have been named. None names both."""

    parts: list[SleepPart] | None = None


class ReloadWeights(Command):
    folder: str  # absolute, and the same on every host
    stamp: str  # its `checkpoint.weights_stamp`
    version: str | None = None  # None: the number of reloads so far, this one included
    ordinal: int | None = None  # that number, for a scheduler that was not there to count them


class ReadEngineState(Command):
    pass


class EngineState(Result, kw_only=True):
    """Of any `MaintenanceCommand` that succeeded."""

    is_paused: bool
    is_sleeping: bool
    weight_version: str
    max_model_len: int
    num_reloads: int = 0


MaintenanceCommand = Pause | Resume | Sleep | WakeUp | ReloadWeights | ReadEngineState
AdapterCommand = LoadAdapter | UnloadAdapter | ListAdapters
OperatorCommand = AdapterCommand | MaintenanceCommand | ResetPrefixCache
ClientCommand = ResetPrefixCache | ReadKvEvents
ClientResult = Result | KvEventsResult | AdaptersResult | EngineState
SchedulerCommand = ClientCommand | OperatorCommand | ReadStatus | Begin | EndWait
SchedulerResult = ClientResult | StatusResult
