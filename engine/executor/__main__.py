"""The rank process. Torch is imported late, so that a failure to import it reaches the user as a message."""

import os

from tailrace.ipc.child import Launcher, run
from tailrace.ipc.control import Start


def main(start: Start, launcher: Launcher) -> None:
    # Thread pools that spin after their work would take cores from the kernels and from the other processes.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from tailrace.engine.executor.process import run_rank

    run_rank(start, launcher)


run(main)
