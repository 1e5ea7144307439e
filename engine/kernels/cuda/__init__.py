"""The CUDA back end. Nothing in it waits for the device, and shapes alone fix every grid, so graphs can capture it.

This module imports without Triton.
"""

import importlib.util
import logging

import torch

from tailrace.engine.kernels.backend import Backend
from tailrace.engine.kernels.cuda.self_check import SelfCheck
from tailrace.engine.kernels.plain import PlainBackend

log = logging.getLogger(__name__)


def load_backend(
    device: torch.device, dtype: torch.dtype, is_required: bool, is_batch_invariant: bool, to_fp8: bool = False
) -> Backend:
    """The Triton kernels; if they can't be used, plain torch and a warning, or a ValueError if a setting needs them."""
    required_by = "--batch-invariant" if is_batch_invariant else "--backend cuda" if is_required else None
    required_by = required_by or ("--quantization fp8" if to_fp8 else None)
    try:
        backend = _load(device, dtype, is_batch_invariant, to_fp8)
    except Exception as error:  # Triton builds its driver with the system's compiler, which can fail in many ways
        log.debug("the CUDA kernels failed", exc_info=True)
        reason = str(error).strip() or type(error).__name__
        if required_by:
            raise ValueError(f"cannot use cuda kernels, which {required_by} needs: {reason}") from error
        log.warning("Running on plain torch instead of the CUDA kernels, with no graphs, many times slower: %s", reason)
        return PlainBackend(device, dtype)
    backend.checking = SelfCheck(backend, required_by).checking
    return backend


def _load(device: torch.device, dtype: torch.dtype, is_batch_invariant: bool, to_fp8: bool) -> Backend:
    if importlib.util.find_spec("triton") is None:
        raise ImportError("they need Triton, from the extra tailrace[cuda]: pip install '.[cuda]' in Tailrace's folder")
    from tailrace.engine.kernels.cuda.backend import CudaBackend

    return CudaBackend(device, dtype, is_batch_invariant, to_fp8)
