"""The process that a host's ranks are forked from."""

from tailrace.engine.executor.preload import import_rank, prepare_rank
from tailrace.ipc.child import Main
from tailrace.ipc.control import Start
from tailrace.ipc.fork_server import serve


def prepare(first: Start) -> Main:
    from tailrace.engine.executor.packed_weights import HostFiles  # it imports torch, which `import_rank` does first

    run_rank, files = prepare_rank(first), HostFiles(first)
    return lambda start, launcher: run_rank(start, launcher, files=files.take(start))


if __name__ == "__main__":
    serve(import_rank, prepare)
