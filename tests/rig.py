"""The real router, worker and scheduler cores and the replay rank, wired together in memory.

Every message is encoded and decoded on its way. Each connection keeps its order, but connections are served in an
order drawn from a seed, as real processes would race.
"""

import asyncio
import json
import random
from collections import defaultdict, deque
from dataclasses import dataclass, field
from functools import cache, partial

from msgspec import Raw
from msgspec.structs import replace

from tailrace.engine.rank_core import RankCore
from tailrace.engine.replay.player import Player
from tailrace.engine.scheduler import core as scheduler_core
from tailrace.engine.scheduler.kv_transfer.connector import OtherEngines
from tailrace.ipc import client, control, event_log, plans, pool, replicas
from tailrace.ipc.blame import NOTE_BYTES, Suspects
from tailrace.ipc.codec import Decoder, encode
from tailrace.ipc.kv_transfer import FromKvTransfer
from tailrace.ipc.settings import Settings
from tailrace.ipc.sockets import Sent
from tailrace.launcher.model import resolve_model
from tailrace.workers.blame import BlamingLoop
from tailrace.workers.job import Context
from tailrace.workers.outbox import Outbox
from tailrace.workers.registry import Registry
from tailrace.workers.router import core as router_core
from tailrace.workers.routes import check_settings
from tailrace.workers.text.tokenizer import Tokenizer
from tailrace.workers.worker import Worker
from tests.servers import SMALL, model_folder

OPERATOR_KEY = b"operator"
_decoder = cache(Decoder)
_tokenizer = cache(Tokenizer)


@cache
def _resolve(settings):
    return resolve_model(_read(Settings, settings))


@dataclass
class Answer:
    content_type: str | None = None
    chunks: list = field(default_factory=list)
    ends: list = field(default_factory=list)

    @property
    def error(self):
        return self.ends[0].error

    @property
    def status(self):
        """As HTTP would have it: a stream that has begun is 200, whatever becomes of it."""
        return 200 if self.content_type else self.error.status

    @property
    def data(self):
        return b"".join(self.chunks) + ((self.error and self.error.data) or b"")

    def json(self):
        assert self.error is None, self.error
        return json.loads(self.data)

    def events(self):
        """Of an event stream, parsed, with "[DONE]" as it is."""
        lines = [line[5:].strip() for line in self.data.split(b"\n") if line.startswith(b"data:")]
        return ["[DONE]" if line == b"[DONE]" else json.loads(line) for line in lines]


class _Rank(RankCore):
    """Around anything with a `run(plan)`, which returns None to die."""

    def __init__(self, runner, incarnation, send, die):
        super().__init__(incarnation, 0, send)
        self._runner, self._die = runner, die

    def run_plan(self, plan):
        if (result := self._runner.run(plan)) is None:
            self._die()
        else:
            self.report(result)

    def compile_grammar(self, command):
        self.answer(command.id, getattr(self._runner, "compile_grammar", lambda command: None)(command))

    def transfer_kv(self, message):
        for answer in self._runner.transfer_kv(message):
            self.send(FromKvTransfer(self.incarnation, answer))


@dataclass
class Replica:
    """Its processes' names end in their replica and incarnation, so what is sent to a dead one reaches nobody."""

    index: int
    incarnation: int = -1
    scheduler: scheduler_core.Scheduler | None = None
    name: bytes = b""  # the scheduler's
    rank: object = None
    rank_core: _Rank | None = None

    @property
    def rank_name(self):
        return b"rank-%d-%d" % (self.index, self.incarnation)


class Rig:
    """`Rig(trace).ask(route, body)` is a whole engine in a millisecond. `plugins` are classes, functions or modules."""

    def __init__(
        self, trace=([],), *, model=SMALL, plugins=(), workers=1, capacity=None, race=0, rank=None, **settings
    ):
        self.settings = Settings(model=model_folder(model), served_model_name=[model], **{"replay": "trace"} | settings)
        self.model = _resolve(encode(self.settings))
        self.tokenizer = _tokenizer(self.model.tokenizer_folder, self.model.chat_template)
        self.capacity = capacity or plans.Capacity(num_blocks=2**20, max_num_batched_tokens=2**20)
        self.answers = {}
        self.to_launcher = []
        self.workers = {}
        self.num_beats = 0
        self.is_stalled = False  # the client reads nothing; call the router's `flush` after it has been
        self._plugins = plugins
        self._new_rank = rank or partial(Player, list(trace), self.model.eos_token_ids[0])
        self._chance = random.Random(race)
        self._wires = defaultdict(deque)
        self._notes = {}
        self._dead = set()
        self._loop = BlamingLoop()
        from_router = partial(self._post, b"router")
        self.router = router_core.Router(
            self.settings,
            self.model.adapters,
            "memory",
            router_core.Wires(self._to_client, from_router, from_router, self._to_launcher),
            OPERATOR_KEY,
        )
        self.to_other_engines = []
        self.replicas = [Replica(index) for index in range(self.settings.data_parallel_size)]
        for replica in self.replicas:
            self.start(replica.index)
        self.run_until(lambda: not self._wires)
        for _ in range(workers):
            self.add_worker()

    def __del__(self):
        self._loop.close()

    @property
    def scheduler(self):
        return self.replicas[0].scheduler

    @property
    def rank(self):
        return self.replicas[0].rank

    def ask(self, route, body, headers=None):
        answer = self.submit(route, body, headers)
        self.run_until(lambda: answer.ends)
        return answer

    def submit(self, route, body, headers=None):
        """A dict is sent as JSON, as over HTTP, except to the routes that are not HTTP's."""
        if isinstance(body, dict) and route != "generate" and not route.startswith("_grpc/"):
            body = json.dumps(body).encode()
        request_id = len(self.answers)
        self.answers[request_id] = Answer()
        self._post(b"client", b"router", client.Request(1, request_id, route, Raw(encode(body)), headers or {}))
        return self.answers[request_id]

    def abort(self, request_id):
        self._post(b"client", b"router", client.Abort(request_id))

    def status(self):
        return self.command(client.StatusQuery(0)).status

    def command(self, command):
        self._reply = None
        self._post(b"client", b"router", command)
        self.run_until(lambda: self._reply)
        return self._reply

    def operate(self, command):
        return self.command(client.ByOperator(0, OPERATOR_KEY, command))

    def add_worker(self):
        name = b"worker-%d" % len(self._notes)
        registry = Registry()
        for plugin in self._plugins:
            assert registry.add(plugin), f"{plugin} is no plugin"
        model = replace(self.model, max_model_len=self.router._pool._welcome.max_model_len)
        context = Context(self.settings, model, self.tokenizer, registry)
        check_settings(context)
        outbox = Outbox(partial(self._post, name, b"router"), partial(self._submit, name), self._beat)
        self._notes[name] = memoryview(bytearray(NOTE_BYTES)).cast("q")
        self.workers[name] = Worker(context, outbox, self._notes[name])
        self._post(name, b"router", pool.Join(len(self._notes)))
        return name

    def kill_worker(self, name, suspects=Suspects(), has_crashed=False):  # noqa: B008 - it is frozen
        """Some of what it had sent still arrives, perhaps after the news of its death."""
        worker = self.workers.pop(name)
        self._dead.add(name)
        for request_id, request in list(worker._open.items()):
            request.call.cleanups.clear()
            worker._forget(request_id)  # its tasks and threads die with it
        self._lose_unsent(name)
        self._post(b"launcher", b"router", control.WorkerLost(name.decode(), suspects, has_crashed))

    def kill_ranks(self, index=0, has_crashed=False):
        replica = self.replicas[index]
        if replica.rank_core is not None:
            self._post(b"launcher", replica.name, control.RanksLost(replica.incarnation, has_crashed))
            replica.rank_core = None

    def kill_scheduler(self, index=0, has_crashed=False):
        """And its ranks. As with a worker, some of what it had sent still arrives."""
        replica = self.replicas[index]
        if replica.scheduler is not None:
            replica.scheduler = replica.rank_core = None
            self._dead.add(replica.name)
            self._lose_unsent(replica.name)
            self._post(b"launcher", b"router", control.SchedulerLost(index, replica.incarnation, has_crashed))

    def start(self, index=0):
        """Whatever the replica lacks."""
        if (replica := self.replicas[index]).rank_core is not None:
            return
        replica.incarnation += 1
        if replica.scheduler is None:
            self._start_scheduler(replica)
        replica.rank = self._new_rank()
        send = partial(self._post, replica.rank_name, replica.name)
        replica.rank_core = _Rank(replica.rank, replica.incarnation, send, partial(self.replace_ranks, index, True))
        replica.rank_core.greet(self.capacity)

    def replace_ranks(self, index=0, has_crashed=False):
        self.kill_ranks(index, has_crashed)
        self.start(index)

    def replace_scheduler(self, index=0, has_crashed=False):
        self.kill_scheduler(index, has_crashed)
        self.start(index)

    def run_until(self, condition):
        self._loop.run_until_complete(asyncio.wait_for(self._run_until(condition), 20))

    def run(self, num_messages):
        left = iter(range(num_messages))
        self.run_until(lambda: next(left, None) is None or not self._wires)

    def settle(self):
        """Until every request has ended and every message has arrived."""
        self.run_until(lambda: not self._wires and all(answer.ends for answer in self.answers.values()))

    async def _run_until(self, condition):
        while not condition():
            if not self._wires:
                await asyncio.sleep(0.001)  # a formatter awaits, or a prompt is on a thread
                continue
            sender, receiver = key = self._chance.choice(list(self._wires))
            if self._wires[key]:
                self._deliver(sender, receiver, self._wires[key].popleft())
            if not self._wires[key]:
                del self._wires[key]
            await asyncio.sleep(0)

    def _beat(self):
        self.num_beats += 1

    def _start_scheduler(self, replica):
        replica.name = name = b"scheduler-%d-%d" % (replica.index, replica.incarnation)
        others = OtherEngines(*[lambda _, message: self.to_other_engines.append(encode(message))] * 2, b"model")
        to_worker, to_rank = partial(self._post, name), partial(self._post_frame, name)
        wires = scheduler_core.Wires(to_worker, to_rank, partial(to_worker, b"router"), self._to_launcher, others)
        seed = 1000 * replica.index + 100_000 * replica.incarnation
        replica.scheduler = scheduler_core.Scheduler(
            self.settings, self.model, wires, seed, replica.index, replica.incarnation
        )

    def _lose_unsent(self, name):
        for (sender, _), frames in self._wires.items():
            for _ in range(self._chance.randint(0, len(frames)) if sender == name else 0):
                frames.pop()

    def _submit(self, worker, placement, message):
        """As a socket would, it reaches whichever scheduler the replica has now."""
        self._post(worker, self.replicas[placement.replica].name, message)

    def _to_launcher(self, message):
        self.to_launcher.append(message)
        if isinstance(message, control.ReplicaFailed) and self.workers:
            self.kill_scheduler(message.replica)
        elif isinstance(message, control.ReplicaFailed):
            raise ValueError(message.cause)

    def _post(self, sender, receiver, message):
        self._post_frame(sender, receiver, encode(message))

    def _post_frame(self, sender, receiver, frame):
        if sender not in self._dead:
            self._wires[sender, receiver].append(frame)

    def _deliver(self, sender, receiver, frame):
        if receiver == b"router":
            self._to_router(sender, frame)
            self.router.flush()
        elif receiver in self.workers:
            self.workers[receiver].handle(_read(pool.ToWorker | event_log.Events, frame))
        for replica in self.replicas:
            if (scheduler := replica.scheduler) and receiver == replica.name:
                self._to_scheduler(scheduler, receiver, sender, frame)
                scheduler.step()
            elif replica.rank_core and receiver == replica.rank_name:
                replica.rank_core.handle(_read(plans.ToRank, frame))

    def _to_router(self, sender, frame):
        if sender == b"client":
            self.router.from_client(sender, _read(client.FromClient, frame))
        elif sender == b"launcher":
            self.router.from_launcher(_read(control.Control, frame))
        elif sender.startswith(b"scheduler"):
            self.router.from_scheduler(sender, _read(replicas.FromScheduler, frame))
        else:
            self.router.from_worker(sender, _read(pool.FromWorker, frame))

    def _to_scheduler(self, scheduler, receiver, sender, frame):
        if sender == b"launcher":
            news = _read(control.RanksLost, frame)
            scheduler.lose_ranks(news.incarnation, has_crashed=news.has_crashed)
        elif sender == b"router":
            scheduler.from_router(_read(replicas.ToScheduler, frame))
        elif sender.startswith(b"rank"):
            message = _read(plans.FromRank, frame)
            while isinstance(message, plans.RankHello) and (news := self._wires.get((b"launcher", receiver))):
                self._to_scheduler(scheduler, receiver, b"launcher", news.popleft())  # as its process does
            scheduler.from_rank(sender, message)
        else:
            scheduler.from_worker(sender, _read(event_log.ToScheduler, frame))

    def _to_client(self, peer, frame):
        if self.is_stalled:
            return Sent.FULL
        chunks = _read(client.ToClient, frame)
        if not isinstance(chunks, client.Chunks):
            self._reply = chunks
            return Sent.QUEUED
        for head in chunks.heads:
            assert self.answers[head.id].content_type is None, "a second head"
            self.answers[head.id].content_type = head.content_type
        for request_id, data in zip(chunks.ids, chunks.data, strict=True):
            assert self.answers[request_id].content_type and not self.answers[request_id].ends
            self.answers[request_id].chunks.append(data)
        for end in chunks.ends:
            self.answers[end.id].ends.append(end)
        return Sent.QUEUED


def _read(messages, frame):
    return _decoder(messages).decode(frame)
