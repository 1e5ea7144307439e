"""From settings to a back end. A setting is honoured or refused; only "auto" leaves us a choice."""

import logging

import torch

from tailrace.engine.kernels import cuda
from tailrace.engine.kernels.backend import Backend
from tailrace.engine.kernels.caches import FP8
from tailrace.engine.kernels.cpu.backend import CpuBackend
from tailrace.engine.kernels.cpu.levels import choose_level
from tailrace.engine.kernels.plain import PlainBackend
from tailrace.ipc.cores import usable_cores

log = logging.getLogger(__name__)

NAMES = ("auto", "plain", "cpu", "cuda")
DTYPES = {"auto": None, "bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
QUANTIZATIONS = {"int8": ("cpu",), "int4": ("cpu",), "fp8": ("cpu", "cuda")}  # and the kernels that have each


def select_backend(
    name: str = "auto",
    device: torch.device | str = "cpu",
    dtype: torch.dtype | str = "auto",
    quantization: str | None = None,
    num_threads: int | None = None,
    batch_invariant: bool = False,
    kv_cache_dtype: str = "auto",
) -> Backend:
    """`dtype` is the precision asked of the weights. `num_threads` is this rank's share; by default, every core."""
    backend = _select(name, torch.device(device), _parse_dtype(dtype), quantization, num_threads, batch_invariant)
    own = str(backend.cache_dtype).removeprefix("torch.")
    if kv_cache_dtype == "fp8":
        backend.cache_dtype = FP8
    elif kv_cache_dtype not in ("auto", own):
        raise ValueError(f"--kv-cache-dtype {kv_cache_dtype} cannot be honoured: these kernels cache {own} or fp8")
    return backend


def _select(
    name: str,
    device: torch.device,
    weight_dtype: torch.dtype | None,
    quantization: str | None,
    num_threads: int | None,
    batch_invariant: bool,
) -> Backend:
    if name not in NAMES:
        raise ValueError(f"unknown kernels {name!r}; choose from {', '.join(NAMES)}")
    if quantization is not None and quantization not in QUANTIZATIONS:
        raise ValueError(f"unknown quantization {quantization!r}; choose from {', '.join(QUANTIZATIONS)}")
    if name in ("cpu", "cuda") and name != device.type:
        raise ValueError(f"the {name} kernels cannot run on device {device.type}")
    if batch_invariant and name == "plain":
        raise ValueError("--batch-invariant needs the cpu or cuda kernels: plain torch rounds by the batch")
    if num_threads is None:
        num_threads = usable_cores()
    if num_threads < 1:
        raise ValueError(f"the kernels need at least one thread, not {num_threads}")

    if device.type == "cpu" and name != "plain":
        try:
            return _load_cpu(weight_dtype, quantization, num_threads)
        except _Unavailable as reason:
            if name == "cpu" or quantization:
                wanted = (
                    f"quantization {quantization} needs the cpu kernels" if quantization else "cannot use cpu kernels"
                )
                raise ValueError(f"{wanted}: {reason}") from None
            if batch_invariant:
                raise ValueError(f"--batch-invariant needs the cpu kernels: {reason}") from None
            log.warning("Running on plain torch instead of the CPU kernels, several times slower: %s", reason)
    if quantization and (name == "plain" or device.type not in QUANTIZATIONS[quantization]):
        kernels = " or ".join(QUANTIZATIONS[quantization])
        raise ValueError(f"quantization {quantization} needs the {kernels} kernels, not {name} on device {device.type}")

    torch.set_num_threads(num_threads)
    if device.type == "cpu":
        return PlainBackend(device, weight_dtype or torch.float32)
    if name == "plain" or device.type != "cuda":
        return PlainBackend(device, weight_dtype or torch.bfloat16)
    return cuda.load_backend(
        device, weight_dtype or torch.bfloat16, name == "cuda", batch_invariant, bool(quantization)
    )


class _Unavailable(Exception):
    """Why the CPU kernels cannot be used."""


def _load_cpu(weight_dtype: torch.dtype | None, quantization: str | None, num_threads: int) -> Backend:
    if weight_dtype not in (None, torch.bfloat16):
        raise _Unavailable(f"they hold weights as bfloat16 or quantized, not as {weight_dtype}")
    try:
        backend = CpuBackend(choose_level(), num_threads, quantization or "bfloat16")
    except ImportError as error:
        raise _Unavailable(f"they were not built; install a C++ compiler and reinstall Tailrace ({error})") from None
    torch.set_num_threads(1)  # torch's threads spin long after their work, on the cores that ours need
    return backend


def _parse_dtype(dtype: torch.dtype | str) -> torch.dtype | None:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise ValueError(f"unsupported dtype {name!r}; choose from {', '.join(DTYPES)}")
    return DTYPES[name]
