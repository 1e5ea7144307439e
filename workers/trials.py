"""Finds out which of several suspects killed a worker, at the price of one more worker.

The router sends each suspect with a `Trial`. Suspects take turns to run their plugins again, as far as their logs had
come, and meanwhile no other request's plugin is called. So if the worker dies again, the note names the culprit.
Requests that run no plugin are never held up.
"""

import asyncio
import time
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass, field

from tailrace.ipc.blame import NOBODY, ON_TRIAL
from tailrace.ipc.pool import Trial
from tailrace.workers.blame import Owner

_POLL_SECONDS = 0.002
_LEAST_TURN_SECONDS = 0.02
_QUIET_SECONDS = 1.0  # how long the first suspect waits for the calls that others have under way


@dataclass
class _Case:
    """A suspect that waits for its turn, or has it."""

    owner: Owner
    trial: Trial
    has_caught_up: bool = False
    turn: asyncio.Event = field(default_factory=asyncio.Event)

    def has_ended(self) -> bool:
        return self.owner.ended_at is not None

    def is_through(self) -> bool:
        return self.has_ended() or (self.has_caught_up and not _is_busy(self.owner))


class Trials:
    """One worker's suspects, in the order of their turns."""

    def __init__(self, note: memoryview) -> None:
        self.are_on = False
        self._note = note
        self._owners: set[Owner] = set()  # of all open requests that run plugins
        self._cases: dict[Owner, _Case] = {}  # the first is on trial
        self._are_over = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def enrol(self, owner: Owner, trial: Trial | None) -> None:
        """Call this ahead of a request's first call of a plugin."""
        self._owners.add(owner)
        if trial is not None:
            self._cases[owner] = _Case(owner, trial)
            if not self.are_on:
                self.are_on = True
                self._are_over.clear()
                self._task = asyncio.create_task(self._take_turns(), context=Context())

    def dismiss(self, owner: Owner) -> None:
        owner.ended_at = time.monotonic()
        self._owners.discard(owner)

    def note_caught_up(self, owner: Owner) -> None:
        if case := self._cases.get(owner):
            case.has_caught_up = True

    async def wait_for_turn(self, owner: Owner) -> None:
        """Returns once the request may call its plugins."""
        if (case := self._cases.get(owner)) and not case.has_caught_up:
            await case.turn.wait()
            return
        while self.are_on:
            await self._are_over.wait()

    async def _take_turns(self) -> None:
        """Each suspect may use half of the patience that is left, so the others' wait is bounded however many hang."""
        await _wait_until(lambda: not any(map(_is_busy, self._owners)), _QUIET_SECONDS)
        used = 0.0
        while case := next(iter(self._cases.values()), None):
            self._note[ON_TRIAL] = case.owner.request_id
            case.turn.set()
            began = time.monotonic()
            await _wait_until(case.is_through, max((case.trial.patience_seconds - used) / 2, _LEAST_TURN_SECONDS))
            used += time.monotonic() - began
            await _wait_until(case.has_ended, case.trial.linger_seconds)
            del self._cases[case.owner]
        self._note[ON_TRIAL], self.are_on = NOBODY, False
        self._are_over.set()


def _is_busy(owner: Owner) -> bool:
    return owner.is_awaiting or owner.num_threads > 0


async def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    """It polls, since threads change what it waits for, and trials are rare."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
