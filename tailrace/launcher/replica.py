"""A replica as the launcher sees it: a scheduler, its ranks, and what each of them is told at its start."""

import os
from dataclasses import dataclass, field

from msgspec.structs import replace

from tailrace.ipc.control import CulpritFound, Start
from tailrace.ipc.settings import Settings
from tailrace.ipc.status import Role
from tailrace.launcher.backoff import Backoff

Slot = tuple[Role, int]


@dataclass(eq=False)
class Replica:
    """Ranks are numbered through the whole engine in their slots, and from 0 within their replica."""

    index: int
    ranks: list[Slot]
    backoff: Backoff
    incarnation: int = 0  # how often its ranks were replaced, alone or with its scheduler
    is_retired: bool = False  # it kept failing, and the others serve without it
    lacks_only_ranks: bool = False  # from their death until the new ones are ready
    roles_lost: set[Role] = field(default_factory=set)  # whose restart has yet to be counted

    @property
    def scheduler(self) -> Slot:
        return "scheduler", self.index

    @property
    def slots(self) -> list[Slot]:
        return [*self.ranks, self.scheduler]

    def note_loss(self, slots: list[Slot]) -> bool:
        """Whether it is a new failure. A scheduler that dies with its ranks may be heard of after them."""
        is_new = not (self.lacks_only_ranks and self.scheduler in slots)
        self.lacks_only_ranks = self.scheduler not in slots
        self.roles_lost.update(role for role, _ in (slots if is_new else [self.scheduler]))
        return is_new

    def note_ready(self, now: float) -> None:
        self.lacks_only_ranks = False
        self.backoff.note_ready(now)

    def localize(self, start: Start) -> Start:
        """For the scheduler or a rank, given with the index of its slot and the `local_rank` of the engine's first."""
        addresses = start.addresses
        logs, plans = ([each.of_replica(self.index) for each in some] for some in (addresses.logs, addresses.plans))
        return replace(
            start,
            replica=self.index,
            index=start.index % len(self.ranks) if start.role == "rank" else start.index,
            local_rank=start.local_rank + start.index,
            incarnation=self.incarnation,
            addresses=replace(addresses, logs=logs, plans=plans),
            folder=replica_folder(start.folder, start.settings, self.index),
        )


def plan_replicas(settings: Settings) -> list[Replica]:
    size = settings.tensor_parallel_size
    return [
        Replica(index, [("rank", index * size + rank) for rank in range(size)], Backoff(settings.max_restarts))
        for index in range(settings.data_parallel_size)
    ]


def replica_folder(folder: str, settings: Settings, index: int) -> str:
    """Where its ranks meet, and keep what their replacements need."""
    if settings.data_parallel_size == 1:
        return folder
    os.makedirs(path := os.path.join(folder, f"replica-{index}"), mode=0o700, exist_ok=True)
    return path


def refund_crashes(replicas: list[Replica], finder: Replica, culprit: CulpritFound) -> None:
    """It takes three to find a culprit. If the first was elsewhere, that was the other replica to fail last."""
    others = [replica.backoff for replica in replicas if replica is not finder and culprit.has_crashed_elsewhere]
    first = max(others, key=lambda backoff: backoff.last_failed_at, default=None)
    finder.backoff.refund(2 if first else 3, has_served=culprit.has_served)
    if first:
        first.refund(1, has_served=culprit.has_served)
