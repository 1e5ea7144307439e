"""The part of a rank's start that can be done before a fork: it touches no GPU, starts no thread and reads no weights.

Each function imports what it needs, since the environment must be set before torch is imported.
"""

import ctypes
import importlib
import os
from collections.abc import Callable
from functools import partial

from tailrace.ipc.control import Start


def import_rank() -> None:
    # Thread pools that spin after their work would take cores from the kernels and from the other processes.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    importlib.import_module("tailrace.engine.executor.process")


def prepare_rank(start: Start) -> Callable[..., None]:
    """For this model. What it returns is `run_rank`, for this rank or a later one on the same host."""
    from tailrace.engine.executor.process import run_rank
    from tailrace.engine.executor.structured_output.grammar_cache import early_vocabulary
    from tailrace.engine.models.loading import import_transformers_code

    model, settings = start.model, start.settings
    is_for_rank_0 = start.index == 0 or settings.data_parallel_size > 1  # another replica may begin on this host
    # transformers, and the packages that it finds, ask CUDA for its devices as they are imported. After that, no
    # forked process can use a GPU.
    if not model.pooling and not _may_use_a_gpu(start):
        import_transformers_code(model.folder, settings.hf_overrides, with_tower=settings.max_images != 0)
        if model.draft_folder and is_for_rank_0:
            import_transformers_code(model.draft_folder, None, with_tower=False)
    return partial(run_rank, vocabulary=early_vocabulary(model) if is_for_rank_0 and not model.pooling else None)


def _may_use_a_gpu(start: Start) -> bool:
    """Judged without calling the driver."""
    import torch

    from tailrace.engine.executor.placement import wants_cpu

    if wants_cpu(start.settings) or not (torch.version.cuda or torch.version.hip):
        return False
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return bool(torch.version.hip)
    return True
