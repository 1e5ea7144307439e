"""Whatever way a plugin kills its worker, its request ends with the second death, and its neighbours go on."""

import asyncio
import itertools
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tailrace import Formatter, RequestProcessor
from tailrace.ipc.blame import Suspects, suspects_in
from tailrace.ipc.control import WorkerLost
from tailrace.workers import blame, trials
from tailrace.workers.router import verdicts
from tests.rig import Rig
from tests.workers.protocols.cases import COMPLETIONS

LENGTH = 12
BODY = {"prompt": "Hi", "max_tokens": LENGTH, "stream": True, "output_formatter": "mine"}


@pytest.fixture(autouse=True)
def traced_threads(monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", threading.Thread.start)  # so that both are put back
    monkeypatch.setattr(ThreadPoolExecutor, "submit", ThreadPoolExecutor.submit)
    blame.trace_threads()


async def in_a_subtask(work):
    async def subtask():
        work()

    await asyncio.gather(subtask())


async def in_a_callback(work):
    done = asyncio.Event()
    asyncio.get_running_loop().call_later(0.001, lambda: (work(), done.set()))
    await done.wait()


async def in_its_own_pool(work, pool=ThreadPoolExecutor(8)):  # noqa: B008 - a plugin's would be a global
    await asyncio.wrap_future(pool.submit(work))


async def in_a_bare_thread(work):
    (thread := threading.Thread(target=work)).start()
    while thread.is_alive():
        await asyncio.sleep(0.001)


async def through_a_queue(work):
    """Nothing can tell whose work such a thread does."""
    _errands.put((work, done := threading.Event()))
    while not done.is_set():
        await asyncio.sleep(0.001)


def _run_errands():
    for work, done in iter(_errands.get, None):
        work()
        done.set()


_errands = queue.Queue()
threading.Thread(target=_run_errands, daemon=True).start()
WAYS = [in_a_subtask, in_a_callback, asyncio.to_thread, in_its_own_pool, in_a_bare_thread, through_a_queue]


class Hanging(Formatter):
    name = "mine"

    async def format(self, delta):
        await (asyncio.Event().wait() if self.request.body.get("user") else asyncio.sleep(0))
        return delta.text


class Deadly:
    """An engine whose plugin does some work for every request, in the same way; for some, that work kills.

    Which request the loop is running at the instant when a thread kills is a matter of chance, and a neighbour that is
    caught there costs one more worker. So chance is left out: the first such death catches `bystander`, and no other
    death catches anyone.
    """

    def __init__(self, way, in_processor=False, bystander=None):
        self.num_deaths, self._last_note = 0, None
        deadly = self

        async def work_for(body, is_due):
            note, generation = list(deadly.rig._notes.values())[-1], deadly.num_deaths

            def work():
                if body.get("user") and is_due and generation == deadly.num_deaths:
                    suspects = suspects_in(note)
                    if threading.current_thread() is not threading.main_thread():
                        suspects = replace(suspects, running=None if generation else bystander)
                    deadly._last_note = deadly._last_note or suspects
                threading.Event().wait(0.001)

            await way(work)
            if body.get("user") and is_due:
                await asyncio.Event().wait()

        class Mine(Formatter):
            name, count = "mine", 0

            async def format(self, delta):
                self.count += 1
                await work_for(self.request.body, self.count == 5)
                return delta.text

        class Processor(RequestProcessor):
            async def process(self, route, body):
                await work_for(body, True)

        self.rig = Rig([[[300]] * LENGTH], plugins=[Mine, Processor] if in_processor else [Mine])

    def run(self):
        rig = self.rig
        while not all(answer.ends for answer in rig.answers.values()):
            rig.run_until(lambda: self._last_note or all(answer.ends for answer in rig.answers.values()))
            if self._last_note:
                self.num_deaths += 1
                rig.kill_worker(*rig.workers, self._last_note, has_crashed=True)
                self._last_note = None
                rig.add_worker()
        rig.run_until(lambda: not any(worker._trials.are_on for worker in rig.workers.values()))


@pytest.mark.parametrize("in_processor", [False, True], ids=["formatter", "processor"])
@pytest.mark.parametrize("way", WAYS, ids=lambda way: way.__name__)
def test_a_culprit_costs_two_workers_and_neighbours_with_the_same_plugin_nothing(way, in_processor):
    deadly = Deadly(way, in_processor)
    answers = [deadly.rig.submit(COMPLETIONS, BODY | {"user": user}) for user in ("", "", "kills", "")]
    deadly.run()
    assert "killed or blocked two workers" in answers.pop(2).error.message and deadly.num_deaths == 2
    assert [(answer.error, answer.data) for answer in answers] == [(None, b"om" * LENGTH)] * 3


@pytest.mark.parametrize(
    ("way", "num_deaths"), [(asyncio.to_thread, 2), (through_a_queue, 3)], ids=["traced", "untraced"]
)
def test_a_neighbour_that_was_running_when_a_thread_killed_is_cleared(way, num_deaths):
    deadly = Deadly(way, in_processor=True, bystander=1)
    answers = [deadly.rig.submit(COMPLETIONS, BODY | {"user": user}) for user in ("", "kills")]
    deadly.run()
    assert [answer.error and answer.error.status for answer in answers] == [None, 500]
    assert deadly.num_deaths == num_deaths


def test_several_culprits_at_once_take_no_neighbour_with_them():
    deadly = Deadly(asyncio.to_thread)
    answers = [deadly.rig.submit(COMPLETIONS, BODY | {"user": user}) for user in ("", "kills") * 3]
    deadly.run()
    assert [answer.error and answer.error.status for answer in answers] == [None, 500] * 3
    assert deadly.num_deaths <= 6


def test_a_suspect_that_hangs_loses_its_turn_and_requests_without_plugins_never_wait(monkeypatch):
    monkeypatch.setattr(verdicts, "_PATIENCE_SECONDS", (0.3,))
    rig = Rig([[[300]] * LENGTH], plugins=[Hanging])
    rig.submit(COMPLETIONS, BODY | {"user": "hangs"})
    rig.run_until(lambda: rig.rank._playing)
    rig.kill_worker(*rig.workers, Suspects(in_threads=(1,)))
    note = rig._notes[rig.add_worker()]
    rig.run_until(lambda: suspects_in(note).on_trial)
    waiting, plain = rig.submit(COMPLETIONS, BODY), rig.submit(COMPLETIONS, {"prompt": "Hi"})
    rig.run_until(lambda: plain.ends)
    assert not waiting.chunks or not suspects_in(note).on_trial
    rig.run_until(lambda: waiting.ends)
    assert (waiting.error, plain.error, suspects_in(note).on_trial) == (None, None, None)
    rig.abort(0)
    rig.settle()


@pytest.mark.parametrize("way", [in_a_subtask, asyncio.to_thread], ids=lambda way: way.__name__)
@pytest.mark.parametrize("ending", [SystemExit, KeyboardInterrupt])
def test_an_exit_in_a_subtask_or_a_thread_ends_its_own_request_alone(way, ending):
    class Mine(Formatter):
        name = "mine"

        def look_up(self):
            if self.request.body.get("user"):
                raise ending

        async def format(self, delta):
            await way(self.look_up)
            return delta.text

    rig = Rig([[[300]] * LENGTH], plugins=[Mine])
    answers = [rig.submit(COMPLETIONS, BODY | {"user": user}) for user in ("", "exits", "")]
    rig.settle()
    assert [answer.error and answer.error.status for answer in answers] == [None, 500, None]


def test_threads_that_hang_hold_up_no_later_request_and_are_counted_once_their_clients_have_left(monkeypatch):
    let_go, hung = threading.Event(), []

    class Mine(Formatter):
        name = "mine"

        async def start(self):
            await asyncio.to_thread(lambda: self.request.body.get("user") and (hung.append(1), let_go.wait()))

        def format(self, delta):
            return delta.text

    monkeypatch.setattr(blame, "_ABANDONED_SECONDS", 0.0)
    rig = Rig([[[300]] * LENGTH], plugins=[Mine])
    [worker] = rig.workers.values()
    try:
        for _ in range(40):
            rig.submit(COMPLETIONS, BODY | {"user": "hangs"})
        rig.run_until(lambda: len(hung) == 40)
        assert rig.ask(COMPLETIONS, BODY).error is None and not worker.blame.num_abandoned_threads()
        for request_id in range(40):
            rig.abort(request_id)
        rig.run_until(lambda: worker.blame.num_abandoned_threads() == 40)
    finally:
        let_go.set()
    rig.run_until(lambda: suspects_in(worker.blame.note) == Suspects())


@pytest.mark.parametrize("suspects", [None, Suspects(), Suspects(in_threads=(1,)), Suspects(in_threads=(1, 2))])
def test_kills_from_outside_convict_nobody_who_only_waits(suspects):
    records = {1: verdicts.DeathRecord(), 2: verdicts.DeathRecord()}
    for _ in range(10):
        trials = verdicts.judge(WorkerLost("worker", suspects), records)
    assert not any(record.is_culprit for record in records.values())
    assert tuple(trials) == (suspects.in_threads if suspects else ())


def test_suspects_that_are_slow_or_hang_share_one_allowance_of_time(monkeypatch):
    """By the clock of the trials, which moves a step with each look at it."""

    clock = itertools.count(step=0.05)
    monkeypatch.setattr(trials, "time", SimpleNamespace(monotonic=clock.__next__))
    rig = Rig([[[300]] * LENGTH], plugins=[Hanging])
    hung = [rig.submit(COMPLETIONS, BODY | {"user": "hangs"}) for _ in range(8)]
    rig.run(500)
    rig.kill_worker(*rig.workers, has_crashed=True)
    note = rig._notes[rig.add_worker()]
    rig.run_until(lambda: suspects_in(note).on_trial)
    assert rig.ask(COMPLETIONS, BODY).error is None and next(clock) < 10
    for request_id in range(len(hung)):
        rig.abort(request_id)
    rig.settle()


def test_a_death_in_a_trial_is_laid_on_whoever_was_running():
    records = {1: verdicts.DeathRecord(), 2: verdicts.DeathRecord()}
    verdicts.judge(WorkerLost("worker", Suspects(running=2, on_trial=1, in_threads=(1,)), True), records)
    assert [record.num_kills for record in records.values()] == [0, 1]


def test_a_request_that_gets_no_further_between_kills_that_name_nobody_is_tried():
    records = {1: verdicts.DeathRecord(), 2: verdicts.DeathRecord()}
    for num_delivered in (5, 9):
        records[1].note_death(num_delivered), records[2].note_death(5)
        tried = verdicts.judge(WorkerLost("worker", Suspects()), records)
    assert list(tried) == [2]
