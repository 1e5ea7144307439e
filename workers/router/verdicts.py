"""What a worker's death means for each of its requests: most move on, suspects go on trial, a culprit ends."""

from collections.abc import Collection
from dataclasses import dataclass

from tailrace.ipc.control import WorkerLost
from tailrace.ipc.pool import Trial

_MAX_KILLS = 2
# Each further trial of a request is longer, in case it was the time that let it pass the last.
_PATIENCE_SECONDS = (5.0, 20.0, 80.0)
_LINGER_SECONDS = (0.02, 0.2, 2.0)


@dataclass(slots=True)
class DeathRecord:
    """One request's part in the deaths of workers."""

    num_kills: int = 0
    num_trials: int = 0  # at deaths in a row
    num_idle_deaths: int = 0  # in a row, with nothing sent to its client between them
    _num_delivered: int = -1

    def note_death(self, num_delivered: int) -> None:
        self.num_idle_deaths = self.num_idle_deaths + 1 if num_delivered == self._num_delivered else 0
        self._num_delivered = num_delivered

    @property
    def is_culprit(self) -> bool:
        return self.num_kills >= _MAX_KILLS


def judge(lost: WorkerLost, records: dict[int, DeathRecord]) -> dict[int, Trial]:
    """Brings the records of the dead worker's requests up to date. Returns the trials of the suspects."""
    if (suspects := lost.suspects) is None:
        return _trials(records, (), is_named=False)
    named = [each for each in dict.fromkeys((suspects.running, *suspects.in_threads)) if each in records and each]
    is_alone = suspects.running in (None, suspects.on_trial) and (suspects.on_trial in named or not named)
    if suspects.on_trial in records and suspects.on_trial and is_alone:
        records[suspects.on_trial].num_kills = _MAX_KILLS
        return _trials(records, [each for each in records if each in named], is_named=True)
    # A thread that merely waits is named too, so it counts only if it is alone, and nobody else killed the worker.
    if named and (named[0] == suspects.running or (lost.has_crashed and len(named) == 1)):
        records[named[0]].num_kills += 1
    # With nobody named, a plugin may have handed its work to a thread of its own, which no note can follow.
    # If that took too much memory, the death may look like a kill from outside, but the request never gets any further.
    unnamed = [each for each, record in records.items() if lost.has_crashed or record.num_idle_deaths]
    return _trials(records, named or unnamed, is_named=bool(named))


def _trials(records: dict[int, DeathRecord], suspects: Collection[int], *, is_named: bool) -> dict[int, Trial]:
    trials = {}
    for request_id, record in records.items():
        if request_id in suspects:
            level = min(record.num_trials, len(_PATIENCE_SECONDS) - 1)
            trials[request_id] = Trial(_PATIENCE_SECONDS[level], _LINGER_SECONDS[0 if is_named else level])
        record.num_trials = record.num_trials + 1 if request_id in suspects else 0
    return trials
