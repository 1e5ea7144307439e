"""The shell around the executor. Between steps a rank waits on its socket, never inside a collective."""

import gc

import torch

from tailrace.engine.executor.kv_transfer import KvTransferWorker
from tailrace.engine.executor.pipeline import Pipeline
from tailrace.engine.executor.startup import load_rank
from tailrace.engine.executor.structured_output.compiler import Compiler
from tailrace.ipc.child import Launcher
from tailrace.ipc.control import Progress, Start
from tailrace.ipc.plans import CompileGrammar, GrammarCompiled, Plan, RankHello, ToRank
from tailrace.ipc.sockets import Link, Waiter


@torch.inference_mode()
def be_rank(start: Start, launcher: Launcher) -> None:
    rank = load_rank(start, lambda done, total: launcher.send(Progress(done, total)))
    if start.index == 0:
        rank.constraints.library.prepare()
    gc.freeze()  # or every full collection would stall a step while it walks torch's modules
    link: Link[ToRank] = Link(start.addresses.plans[0], ToRank, name=start.name)
    link.send(RankHello(start.incarnation, start.index, rank.capacity))
    launcher.ready()

    pipeline = Pipeline(rank.executor, link.send if start.index == 0 else lambda result: None)
    compiler = Compiler(rank.constraints)
    kv_transfer = KvTransferWorker(rank.runner, start.incarnation, link.send)
    waiter = Waiter(link, compiler)
    while True:
        waiter.wait(None if pipeline.is_idle else 0)
        for message in link.receive():
            if isinstance(message, CompileGrammar):
                compiler.accept(message)
            elif not isinstance(message, Plan):
                kv_transfer.accept(message)
            elif message.incarnation == start.incarnation:
                pipeline.submit(message)
            _announce(compiler, link, start.incarnation)
        pipeline.poll()
        _announce(compiler, link, start.incarnation)


def _announce(compiler: Compiler, link: Link[ToRank], incarnation: int) -> None:
    for request_id, error in compiler.finished():
        link.send(GrammarCompiled(incarnation, request_id, error))
