"""The scheduler's process: the sockets and the clock around `Scheduler`."""

import gc
import json
import logging
import secrets
import time

from msgspec.structs import replace

from tailrace.engine.replay.trace import Recorder
from tailrace.engine.scheduler.adapter_source import AdapterSource
from tailrace.engine.scheduler.core import Scheduler, Wires
from tailrace.engine.scheduler.kv_transfer.connector import OtherEngines
from tailrace.engine.scheduler.kv_transfer.sockets import KvTransferSockets
from tailrace.ipc import child, control, plans, replicas
from tailrace.ipc.adapter_files import AskPiece
from tailrace.ipc.checkpoint import config_digest
from tailrace.ipc.commands import LoadAdapter
from tailrace.ipc.event_log import ToScheduler
from tailrace.ipc.sockets import Hub, Link, Waiter
from tailrace.ipc.status import Totals

log = logging.getLogger(__name__)
_REPORT_SECONDS = 10.0
_SEEDS_PER_SCHEDULER = 2**36


def main(start: control.Start, launcher: child.Launcher) -> None:
    settings = start.settings
    workers: Hub[ToScheduler] = Hub(start.addresses.logs, ToScheduler)
    ranks: Hub[plans.FromRank | AskPiece] = Hub(start.addresses.plans, plans.FromRank | AskPiece)
    router: Link[replicas.ToScheduler] = Link(start.addresses.replicas[0], replicas.ToScheduler, start.name)
    engines = KvTransferSockets(settings)
    overrides = json.dumps(settings.hf_overrides, sort_keys=True) if settings.hf_overrides else ""
    fingerprint = config_digest(start.model.folder, f"{settings.quantization}{overrides}".encode())
    others = OtherEngines(engines.consumers.send, engines.to_producer, fingerprint, start.model.exact_digest)
    record = Recorder(settings.record).write if settings.record else None
    wires = Wires(workers.send, ranks.send_encoded, router.send, launcher.send, others, record)
    scheduler = Scheduler(settings, start.model, wires, _first_seed(start), start.replica, start.incarnation)
    adapters = AdapterSource(start.folder)
    monitor = _Monitor(scheduler, start, launcher)
    waiter = Waiter(workers, ranks, router, *engines.in_use, launcher.fileno())

    def hear_launcher() -> None:
        for news in launcher.receive():
            if isinstance(news, control.RanksLost):
                scheduler.lose_ranks(news.incarnation, has_crashed=news.has_crashed)

    gc.freeze()
    gc.set_threshold(100_000)  # event logs are many small lists without cycles: collecting them finds nothing
    while True:
        waiter.wait(control.HEARTBEAT_SECONDS)
        scheduler.set_time(now := time.time())
        for peer, result in ranks.receive():
            if isinstance(result, plans.RankHello):
                hear_launcher()  # which alone knows whether the last ranks crashed, and said so before it started these
            if isinstance(result, AskPiece):
                ranks.send(peer, adapters.read(result))
            else:
                scheduler.from_rank(peer, result)
        hear_launcher()
        for order in router.receive():
            if isinstance(order, LoadAdapter):
                adapters.allow(order)
            scheduler.from_router(order)
        for peer, message in workers.receive():
            scheduler.from_worker(peer, message)
        if engines.in_use:
            for peer, fetch in engines.consumers.receive():
                scheduler.kv_connector.producer.from_consumer(peer, fetch)
            for producer, piece in engines.from_producers():
                scheduler.kv_connector.consumer.from_producer(producer, piece, now)
        scheduler.step()
        monitor.poll()


def _first_seed(start: control.Start) -> int:
    """No two schedulers of an engine give out the same seeds, or copies of a prompt would be sampled alike."""
    settings = start.settings
    first = settings.seed if settings.seed is not None else 0 if settings.replay else secrets.randbits(52)
    return first + (start.incarnation * settings.data_parallel_size + start.replica) * _SEEDS_PER_SCHEDULER


class _Monitor:
    """What the launcher and the operator are told: readiness, heartbeats, an overdue step, and the rates."""

    def __init__(self, scheduler: Scheduler, start: control.Start, launcher: child.Launcher) -> None:
        self._scheduler = scheduler
        self._start = start
        self._launcher = launcher
        self._step: int | None = None
        self._step_began = self._reported_at = time.monotonic()
        self._reported = Totals()

    def poll(self) -> None:
        capacity = self._scheduler.ranks.capacity
        if capacity is not None and not self._launcher.is_ready and self._scheduler.has_begun:
            self._launcher.ready(self._notice(capacity))
        now, step = time.monotonic(), self._scheduler.oldest_step
        if step != self._step:
            self._step, self._step_began = step, now
        if not self._launcher.beat():
            return
        if step is not None and now - self._step_began > self._start.settings.step_timeout:
            self._launcher.send(control.StepOverdue(self._scheduler.ranks.incarnation))
        if now - self._reported_at >= _REPORT_SECONDS:
            self._report(now - self._reported_at)
            self._reported_at, self._reported = now, replace(self._scheduler.totals)

    def _notice(self, capacity: plans.Capacity) -> str:
        wanted, context = self._start.model.max_model_len, self._scheduler.max_model_len
        if context < wanted:
            log.warning("the context shrinks from %d to %d tokens to fit the KV cache", wanted, context)
        if 0 < capacity.max_working_states < self._start.settings.max_num_seqs:
            log.info("the cache has room for the recurrent states of %d running sequences", capacity.max_working_states)
        return f"{capacity.description}; a context of {context} tokens"

    def _report(self, seconds: float) -> None:
        totals, before = self._scheduler.totals, self._reported
        if totals.generated_tokens == before.generated_tokens or not self._start.settings.log_stats:
            return
        status = self._scheduler.status()
        line = (
            f"{(totals.prompt_tokens - before.prompt_tokens) / seconds:.0f} prompt and "
            f"{(totals.generated_tokens - before.generated_tokens) / seconds:.0f} generated tokens/s, "
            f"{status.requests.running} running, {status.requests.waiting} waiting, "
            f"KV cache {status.kv_blocks.usage:.0%} used"
        )
        if num_drafts := totals.drafts - before.drafts:
            line += f", {(totals.accepted_drafts - before.accepted_drafts) / num_drafts:.0%} of drafts accepted"
        log.info(line)


if __name__ == "__main__":
    child.run(main)
