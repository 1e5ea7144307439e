"""The launcher of a host that is not the first. It decides nothing: it starts what it is told to, and reports back.

When its connection drops it kills its children and connects again, so no process ever returns under its old name.
A closed port means that the engine has ended; silence means a cut link.
"""

import asyncio
import itertools
import logging
import math
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import cache, partial

import msgspec
from msgspec.structs import asdict, replace
from setproctitle import setproctitle

from tailrace.errors import EngineError
from tailrace.ipc import curve, nodes
from tailrace.ipc.control import Address, Start
from tailrace.ipc.hostnames import own_address_towards, split_url, tcp_url
from tailrace.ipc.lifeline import WrongKeyError
from tailrace.ipc.logs import start_logging
from tailrace.ipc.model import ModelInfo
from tailrace.ipc.settings import ABOUT, Settings
from tailrace.ipc.sockets import Link
from tailrace.launcher.health_port import HealthSource, health_port
from tailrace.launcher.model import resolve_model
from tailrace.launcher.multinode.handshake import hello_with_ranks, hello_with_workers
from tailrace.launcher.multinode.job import forget_job
from tailrace.launcher.multinode.model_copy import ModelCopy
from tailrace.launcher.multinode.node_session import NodeConfig, NodeSession
from tailrace.launcher.multinode.ports import reserve_ports
from tailrace.launcher.multinode.topology import LocalRanks, Task, find_local_ranks, find_task, is_first_on_host
from tailrace.launcher.replica import replica_folder
from tailrace.launcher.runtime_dir import private_folder

log = logging.getLogger("tailrace.launcher.multinode.node")
_JOIN_SECONDS = 60.0
_FIRST_HOST_SECONDS = 600.0  # the user's program may have much to do before it builds its engine
_RETRY_SECONDS = 0.25


def join_with_workers(address: str, count: int, key_file: str | None, health: HealthSource) -> None:
    url = tcp_url(*split_url(address if "://" in address else f"tcp://{address}"))
    launcher = Address(url, curve.require_key(key_file, "joining an engine"))
    config = NodeConfig(launcher, partial(hello_with_workers, count), _localize_worker)
    _serve(config, health, private_folder, _JOIN_SECONDS, math.inf)


def join_with_ranks(task: Task, settings: Settings, health: HealthSource) -> None:
    key = curve.require_key(settings.key_file, "an engine of several hosts or tasks")
    is_leader = task.leader_of(task.index) == task.index
    model, copy, problem, launch_id = None, None, None, None
    try:
        draft = settings.speculative if is_leader else None
        own = replace(settings, speculative=draft, chat_template=None, lora_modules=[], generation_config="vllm")
        model = resolve_model(own)
        copy = ModelCopy(model, settings)
    except ValueError as error:
        problem = str(error)  # sent in the handshake; if this host just exited, the first would go on waiting for it
        log.error("%s", problem)

    @cache
    def store() -> str | None:
        if not is_leader or task.tasks_per_replica == 1:
            return None
        host = own_address_towards(task.master_addr, task.master_port)
        return tcp_url(host, reserve_ports(host, 1, held)).removeprefix("tcp://")

    def hello() -> nodes.OfferRanks:
        return replace(hello_with_ranks(task, settings, copy, problem), store=store(), launch_id=launch_id)

    def localize(start: Start) -> Start:
        nonlocal launch_id
        launch_id = start.launch_id
        return _localize_rank(task, local_ranks, settings, model, start)

    launcher, local_ranks = Address(tcp_url(task.master_addr, task.master_port), key), find_local_ranks(settings)
    config = NodeConfig(launcher, hello, localize, settings.drain_timeout + 5, copy)
    # One folder for all sessions: ranks keep their device, adapters and reloaded weights there for their successors.
    with ExitStack() as held, private_folder() as folder:
        _serve(config, health, lambda: nullcontext(folder), _FIRST_HOST_SECONDS, _FIRST_HOST_SECONDS)


def _localize_worker(start: Start) -> Start:
    here, model = partial(os.path.join, start.folder), start.model
    return replace(
        start,
        model=replace(model, folder=here(model.folder), tokenizer_folder=here(model.tokenizer_folder)),
        settings=replace(start.settings, plugin=[here(it) if os.sep in it else it for it in start.settings.plugin]),
        modules=start.modules and here(start.modules),
    )


def _localize_rank(
    task: Task, local_ranks: LocalRanks, settings: Settings, model: ModelInfo | None, start: Start
) -> Start:
    assert model is not None  # a host without the model is turned away in the handshake, and is sent no Start
    own = {name: value for name, value in asdict(settings).items() if value and ABOUT[name].hosts == "own"}
    draft_folder = start.model.draft_folder and (model.draft_folder or start.model.draft_folder)
    return replace(
        start,
        model=replace(
            start.model, folder=model.folder, tokenizer_folder=model.tokenizer_folder, draft_folder=draft_folder
        ),
        settings=replace(start.settings, **own),
        folder=replica_folder(start.folder, start.settings, start.replica),
        local_rank=local_ranks.first + task.ranks.index(start.engine_index),
        num_local_ranks=local_ranks.count,
    )


def _serve(
    config: NodeConfig,
    health: HealthSource,
    session_folder: Callable[[], AbstractContextManager[str]],
    connect_seconds: float,
    reconnect_seconds: float,
) -> None:
    """Runs one session after another, until the engine ends. The seconds are how long to try each connection."""

    async def run_session(link: Link[nodes.ToNode], folder: str, is_rejoining: bool) -> bool:
        session = NodeSession(config, link, folder, is_rejoining)
        health.read = session.health
        return await session.run()

    forget_job()
    with suppress(KeyboardInterrupt):
        link = _connect(config.launcher, connect_seconds, is_reconnecting=False)
        for num_drops in itertools.count():
            with session_folder() as folder:
                if asyncio.run(run_session(link, folder, num_drops > 0)):
                    return
            log.warning("the connection to %s has dropped", config.launcher.url)
            link = _connect(config.launcher, reconnect_seconds, is_reconnecting=True)


def _connect(launcher: Address, seconds: float, *, is_reconnecting: bool) -> Link[nodes.ToNode]:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    deadline, last_reason = time.monotonic() + seconds, None
    while True:
        try:
            return Link(launcher, nodes.ToNode, once=True)
        except WrongKeyError:
            raise
        except OSError as error:
            if is_reconnecting and isinstance(error, ConnectionRefusedError):
                raise EngineError(f"the engine at {launcher.url} is gone") from None
            if time.monotonic() > deadline:
                raise EngineError(f"{error}; gave up after {seconds:g} s") from None
            if str(error) != last_reason:
                log.info("%s; still trying", last_reason := str(error))
        time.sleep(_RETRY_SECONDS)


def main() -> int:
    settings = msgspec.json.decode(sys.argv[1], type=Settings)
    task = find_task(settings)
    assert task is not None
    setproctitle(f"tailrace node {task.index}")
    start_logging(f"node {task.index}", settings.log_level, settings.log_format)
    try:
        with health_port(settings.host, settings.health_port if is_first_on_host(settings) else None) as health:
            join_with_ranks(task, settings, health)
    except (EngineError, ValueError, OSError) as error:
        print(f"tailrace: {error}", file=sys.stderr, flush=True)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    os._exit(main())  # a download's threads must not hold the exit up
