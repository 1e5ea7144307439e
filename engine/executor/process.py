"""A rank that runs a model, and the socket around it. Between steps it waits on that, never inside a collective."""

import gc
from collections.abc import Callable
from functools import partial

import torch
from msgspec.structs import replace

from tailrace.engine.executor.background import BackgroundJobs
from tailrace.engine.executor.kv_transfer import KvTransferWorker
from tailrace.engine.executor.pacing import choose_pacing
from tailrace.engine.executor.packed_weights import RankFiles
from tailrace.engine.executor.pipeline import Pipeline
from tailrace.engine.executor.rebuilder import Rebuilder
from tailrace.engine.executor.startup import Rank, load_rank
from tailrace.engine.executor.structured_output.compiler import Compiler
from tailrace.engine.executor.structured_output.vocabulary import Vocabulary
from tailrace.engine.kernels.memory import release_freed_memory
from tailrace.engine.rank_core import RankCore
from tailrace.ipc import kv_transfer
from tailrace.ipc.child import Launcher
from tailrace.ipc.control import Progress, Start
from tailrace.ipc.plans import CompileGrammar, Plan, ReadAdapter, Rebuild, ToRank
from tailrace.ipc.sockets import Link, Waiter


class ModelRank(RankCore):
    """Steps run on the device and grammars and adapters are read on threads, so `poll` sends their results later."""

    def __init__(self, rank: Rank, incarnation: int, index: int, send: Callable[[object], object]) -> None:
        super().__init__(incarnation, index, send)
        self._rebuilder = Rebuilder(rank)
        self._use(rank)
        self.compiler = Compiler(rank.constraints)
        self.adapter_reads = BackgroundJobs("adapter", 1)  # by command; one thread, so that they end in order
        self._compiling: dict[int, int] = {}  # the command's id, by request

    @property
    def is_idle(self) -> bool:
        return self._pipeline is None or self._pipeline.is_idle

    def _use(self, rank: Rank) -> None:
        self._pipeline: Pipeline | None = Pipeline(rank.executor, self.report)
        self._kv_transfer: KvTransferWorker | None = KvTransferWorker(rank.runner, self.incarnation, self.send)
        self.kv_heads = self._kv_transfer.kv_heads

    def rebuild(self, command: Rebuild) -> None:
        while not self.is_idle:  # rank 0 has reported the last step, but this one may not have collected it
            self.poll()
        self._pipeline = self._kv_transfer = None
        error = self._rebuilder.rebuild(command)
        if self._rebuilder.rank:
            self._use(self._rebuilder.rank)
        release_freed_memory()
        gc.freeze()
        self.answer(command.id, error)

    def run_plan(self, plan: Plan) -> None:
        assert self._pipeline is not None
        self._pipeline.submit(plan)

    def compile_grammar(self, command: CompileGrammar) -> None:
        self.compiler.accept(command)
        if command.grammar is None:
            self._compiling.pop(command.request_id, None)
            self.answer(command.id)
        else:
            self._compiling[command.request_id] = command.id

    def read_adapter(self, command: ReadAdapter) -> None:
        if (adapters := self._rebuilder.adapters) is None:
            self.answer(command.id)
        elif command.folder is None:
            self.adapter_reads.submit(command.id, partial(adapters.remove, command.adapter_id))
        else:
            self.adapter_reads.submit(command.id, partial(adapters.add, command.adapter_id, command.folder))

    def transfer_kv(self, message: kv_transfer.ToRank) -> None:
        assert self._kv_transfer is not None
        self._kv_transfer.accept(message)

    def poll(self) -> None:
        if self._pipeline:
            self._pipeline.poll()
        for request_id, error in self.compiler.finished():
            self.answer(self._compiling.pop(request_id), error)
        for command_id, _, error in self.adapter_reads.finished():
            self.answer(command_id, error)


@torch.inference_mode()
def run_rank(start: Start, launcher: Launcher, vocabulary: Vocabulary | None, files: RankFiles | None = None) -> None:
    rank = load_rank(start, lambda done, total: launcher.send(Progress(done, total)), launcher.beat, files)
    rank.constraints.library.adopt(vocabulary)
    capacity = replace(rank.capacity, pacing=choose_pacing(start.settings, rank.runner))
    release_freed_memory()
    gc.freeze()  # or every full collection would stall a step while it walks torch's modules
    link: Link[ToRank] = Link(start.addresses.plans[0], ToRank, name=start.name)
    core = ModelRank(rank, start.incarnation, start.index, link.send)
    core.greet(capacity)
    launcher.ready(device_type=rank.runner.device.type)
    del rank  # or its memory would stay when the weights are replaced

    waiter = Waiter(link, core.compiler, core.adapter_reads)
    while True:
        waiter.wait(None if core.is_idle else 0)
        for message in link.receive():
            core.handle(message)
            core.poll()  # while plans keep coming, this inner loop does not end
        core.poll()
