"""An engine's life, from its settings to the removal of its last file."""

import asyncio
import contextlib
import resource
import secrets
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager

from msgspec.structs import replace

from tailrace.ipc.control import Start
from tailrace.ipc.settings import Settings
from tailrace.ipc.settings_check import check
from tailrace.launcher import head_start
from tailrace.launcher.addresses import addresses_in, plan_ports
from tailrace.launcher.defaults import with_defaults
from tailrace.launcher.model import resolve_model
from tailrace.launcher.multinode.cluster import Cluster
from tailrace.launcher.multinode.job import forget_job
from tailrace.launcher.multinode.model_copy import ModelCopy
from tailrace.launcher.multinode.topology import find_local_ranks, find_task
from tailrace.launcher.progress import LoadingBar
from tailrace.launcher.runtime_dir import private_folder
from tailrace.launcher.supervisor import Supervisor


@asynccontextmanager
async def launch(
    settings: Settings, gateways: Sequence[str] = (), listener: int | None = None
) -> AsyncIterator[tuple[Supervisor, Start]]:
    """Start every process side by side. The block is entered at once; `until_started` waits for them."""
    check(settings := with_defaults(settings))
    task = find_task(settings)
    assert task is None or task.index == 0, "serve_if_not_first comes first"
    local_ranks = find_local_ranks(settings)
    forget_job()
    _allow_many_connections()
    loop = asyncio.get_running_loop()
    with ExitStack() as files, ExitStack() as processes:
        ports = plan_ports(settings, task, files)
        cluster = processes.enter_context(Cluster(ports.nodes, task)) if ports.nodes else None
        supervisor = Supervisor(settings, gateways, listener, cluster.hosts_by_rank() if cluster else {})
        processes.callback(supervisor.close)
        head_start.discard()  # unless the supervisor has taken it
        signal.signal(signal.SIGINT, signal.default_int_handler)  # asyncio's handler waits for a blocking download
        model = resolve_model(settings)
        if settings.transfers_kv:
            with contextlib.closing(ModelCopy(model, settings)) as copy:
                model = replace(model, exact_digest=copy.exact_digest())
        loop.add_signal_handler(signal.SIGINT, supervisor.end)
        loop.add_signal_handler(signal.SIGTERM, supervisor.drain)
        folder = files.enter_context(private_folder(settings.endpoint))
        start = Start(
            role="router",
            index=0,
            name="",
            settings=settings,
            model=model,
            addresses=addresses_in(folder, ports.addresses),
            folder=folder,
            launch_id=secrets.token_hex(8),
            operator_key=secrets.token_bytes(32),
            store=ports.store,
            local_rank=local_ranks.first,
            num_local_ranks=local_ranks.count,
        )
        supervisor.begin(start)
        if cluster:
            cluster.begin(supervisor, start)
        yield supervisor, start


async def until_started(supervisor: Supervisor) -> bool:
    """False if the engine was told to stop first. Raises `EngineError` if a child could not start."""
    bar = LoadingBar()
    supervisor.observers.append(bar)
    started = asyncio.ensure_future(supervisor.started.wait())
    try:
        await asyncio.wait([started, supervisor.ended], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
    finally:
        started.cancel()
        supervisor.observers.remove(bar)
        bar.close()
    if supervisor.ended.done():
        await supervisor.ended
        return False
    return True


def _allow_many_connections() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
