"""The operator's commands that stop the engine for a while: pausing, sleeping and reloading the weights."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, assert_never, get_args

from tailrace.engine.scheduler.adapters import Reply
from tailrace.engine.scheduler.batcher import Batcher
from tailrace.engine.scheduler.ranks import Ranks
from tailrace.engine.scheduler.rebuilds import Change, Rebuilds
from tailrace.ipc import commands
from tailrace.ipc.event_log import Submit
from tailrace.ipc.generation import Failure
from tailrace.ipc.plans import NewWeights
from tailrace.ipc.settings import Settings

Done = Callable[..., None]  # is given the error, if there is one, and its status
_ABORTED = Failure(503, "the request was ended because the operator paused the engine")
_PAUSED = Failure(503, "the operator has paused the engine")


class OpenRequests(Protocol):
    """What this needs of the scheduler."""

    @property
    def max_model_len(self) -> int: ...
    def has_unfinished(self) -> bool: ...
    def fail_unfinished(self, failure: Failure) -> None: ...
    def clear_cache(self) -> None: ...


class Maintenance:
    """Carries the commands out, and tells the scheduler whether it may take requests and plan steps."""

    def __init__(self, settings: Settings, requests: OpenRequests, batcher: Batcher, ranks: Ranks) -> None:
        self.is_active = False  # until the first command that changes something, `step` and `holds_steps` are idle
        self._requests, self._batcher, self._ranks = requests, batcher, ranks
        self._transfers_kv = settings.transfers_kv
        self._rebuilds = Rebuilds(ranks)
        self._mode: commands.PauseMode | None = None
        self._last_awaited = 0  # of the requests that the router had admitted when a pause began to wait
        self._awaits_router = False  # whose `EndWait` says that those have ended, on whichever replica
        self._pausing: list[Done] = []  # they wait for the engine to stand still
        self._parts_asleep: set[commands.SleepPart] = set()
        self._resumes_when_awake = False  # waking takes a while, and must not end a pause that was asked for meanwhile
        self._num_reloads = 0

    @property
    def holds_steps(self) -> bool:
        return self._mode == "keep" or self._rebuilds.is_busy or self._rebuilds.sleep_level > 0

    def refusal(self, submit: Submit) -> Failure | None:
        """For a request that a worker submits. The command may have overtaken it on its way through that worker."""
        is_refused = self._mode == "abort" or (self._mode == "wait" and submit.router_id > self._last_awaited)
        return _PAUSED if is_refused else None

    def run(self, command: commands.MaintenanceCommand | commands.EndWait, reply: Reply) -> None:
        done = partial(self._reply, reply, command.id)
        self.is_active |= not isinstance(command, commands.ReadEngineState)
        match command:
            case commands.Sleep() | commands.ReloadWeights() if self._transfers_kv:
                done("an engine that exchanges KV blocks with others cannot sleep, or have other weights than theirs")
            case commands.Pause():
                self._pause(command, partial(self._finish_pause, command.clears_cache, done))
            case commands.Resume() if self._parts_asleep or self._rebuilds.sleep_level:
                self._resumes_when_awake = not self._parts_asleep
                done("the engine is asleep; waking it also resumes it", 409)
            case commands.Resume():
                self._resume()
                done()
            case commands.Sleep():
                self._pause(command, partial(self._sleep, command.level, done))
                self._parts_asleep = set(get_args(commands.SleepPart))
            case commands.EndWait():
                self._awaits_router = False
                self._pause_if_still()  # at once: a new scheduler is given the later commands with no step between
                done()
            case commands.WakeUp():
                self._wake_up(command.parts, done)
            case commands.ReloadWeights():
                weights = NewWeights(command.id, command.folder, command.stamp)
                self._rebuilds.add(Change(partial(self._finish_reload, command, done), weights))
            case commands.ReadEngineState():
                done()
            case _:
                assert_never(command)

    def step(self) -> None:
        """Ahead of planning."""
        self._pause_if_still()
        if self._rebuilds.is_busy and self._ranks.capacity is not None:
            self._requests.clear_cache()
            if self._batcher.has_left_ranks:
                self._rebuilds.send_next()

    def forget_ranks(self) -> None:
        self._rebuilds.forget_ranks()

    def _pause_if_still(self) -> None:
        if self._pausing and self._stands_still():
            self._end_pausing()

    def _stands_still(self) -> bool:
        if self._mode == "keep":
            return not self._batcher.in_flight
        return not (self._awaits_router or self._requests.has_unfinished())

    def _pause(self, command: commands.Pause | commands.Sleep, then: Done) -> None:
        mode = command.mode
        if (self._mode, mode) == ("wait", "keep"):
            self._end_pausing("a later pause has kept the requests that this one waited for", 409)
        elif self._mode != mode == "wait":
            self._last_awaited = command.last_awaited
            self._end_pausing()  # an earlier pause lacks only the step in flight, so an idle replica has ended it
        self._mode, self._awaits_router, self._resumes_when_awake = mode, mode == "wait", False
        self._pausing.append(then)
        if mode == "abort":
            self._requests.fail_unfinished(_ABORTED)

    def _end_pausing(self, *error: object) -> None:
        pausing, self._pausing = self._pausing, []
        for then in pausing:
            then(*error)

    def _finish_pause(self, clears_cache: bool, done: Done, *error: object) -> None:
        if clears_cache and not error:
            self._requests.clear_cache()
        done(*error)

    def _resume(self) -> None:
        self._mode = None
        self._end_pausing("the engine was resumed before it had paused", 409)

    def _sleep(self, level: int, done: Done, *error: Any) -> None:
        def finish(problem: str | None, *status: object) -> None:
            if problem and not self._rebuilds.will_sleep:
                self._parts_asleep = set()
            done(problem and f"the engine cannot sleep: {problem}", *status)

        if error:
            finish(*error)
        else:
            self._rebuilds.add(Change(finish, sleep_level=level))

    def _wake_up(self, parts: list[commands.SleepPart] | None, done: Done) -> None:
        def finish(error: str | None) -> None:
            if error is None and self._resumes_when_awake:
                self._resume()
            elif error and self._rebuilds.will_sleep:  # as on a new scheduler, which is not given a waking that failed
                self._parts_asleep |= parts_before
            _with_context("the engine cannot wake", done, error)

        parts_before = set(self._parts_asleep)
        ends_a_sleep = bool(self._parts_asleep) or self._rebuilds.will_sleep  # else it is awake, or waking already
        self._parts_asleep -= set(parts or self._parts_asleep)
        if self._parts_asleep or not (ends_a_sleep or self._rebuilds.sleep_level):
            done()
            return
        if ends_a_sleep:
            self._end_pausing("the engine was woken before it had paused", 409)
            self._resumes_when_awake = True
        self._rebuilds.add(Change(finish, sleep_level=0))

    def _finish_reload(self, command: commands.ReloadWeights, done: Done, error: str | None) -> None:
        if error is None:
            self._num_reloads = command.ordinal or self._num_reloads + 1
            self._batcher.weight_version = command.version or str(self._num_reloads)
        _with_context("the weights were not replaced", done, error)

    def _reply(self, reply: Reply, command_id: int, error: str | None = None, status: int = 400) -> None:
        if error:
            reply(commands.Result(command_id, error, status))
            return
        state = commands.EngineState(
            command_id,
            is_paused=self._mode is not None,
            is_sleeping=self._rebuilds.sleep_level > 0,
            weight_version=self._batcher.weight_version,
            max_model_len=self._requests.max_model_len,
            num_reloads=self._num_reloads,
        )
        reply(state)


def _with_context(outcome: str, done: Done, error: str | None) -> None:
    done(error and f"{outcome}: {error}")
