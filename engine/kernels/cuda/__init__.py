"""The CUDA back end. Nothing in it waits for the device, and shapes alone fix every grid, so graphs can capture it.

This module imports without Triton. The kernels are handed out only after they have agreed with their plain twin.
"""

import importlib.util
import logging

import torch

from tailrace.engine.kernels.backend import Backend
from tailrace.engine.kernels.cuda.self_check import check_against_twin
from tailrace.engine.kernels.plain import PlainBackend

logger = logging.getLogger(__name__)


def load_backend(device: torch.device, dtype: torch.dtype, required: bool = False) -> Backend:
    """The Triton kernels; if they can't be used, plain torch and a warning, or a ValueError when they are required."""
    try:
        return _load(device, dtype)
    except Exception as error:  # the compilers, the driver and the kernels each fail in their own way
        logger.debug("the CUDA kernels failed", exc_info=True)
        reason = str(error).strip() or type(error).__name__
        if required:
            raise ValueError(f"cannot use cuda kernels: {reason}") from error
    logger.warning("Running on plain torch instead of the CUDA kernels, with no graphs, many times slower: %s", reason)
    return PlainBackend(device, dtype)


def _load(device: torch.device, dtype: torch.dtype) -> Backend:
    if importlib.util.find_spec("triton") is None:
        raise ImportError("they need Triton, from the extra tailrace[cuda]: pip install '.[cuda]' in Tailrace's folder")
    from tailrace.engine.kernels.cuda.backend import CudaBackend

    backend = CudaBackend(device, dtype)
    check_against_twin(backend)
    return backend
