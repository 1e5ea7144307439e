"""A CPU that holds code to CUDA's rules, so that the GPU tests, and the branches that only a GPU takes, run anywhere.

It refuses to mix devices, notices when the host waits, fills an asynchronous copy only at a later event, and
replays a graph with the tensors and scalars of its capture. Plain torch stands in for the Triton kernels.
"""

from contextlib import contextmanager
from copy import copy
from dataclasses import fields, is_dataclass
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function

from tailrace.engine.kernels.plain import PlainBackend
from tailrace.engine.kernels.plain_recurrent import PlainRecurrent

GPU = torch.device("cuda", 0)
MEMORY = 4 * 2**30
_PROPERTIES = {"device": GPU, "is_cpu": False, "is_cuda": True}
_READS = {"item", "tolist", "equal", "nonzero", "bincount", "__bool__", "__float__", "__int__", "__index__"}
_MAY_MIX = {"copy_", "__getitem__", "__setitem__", "__set__"}


def _tensors(value):
    if isinstance(value, Tensor):
        return [value]
    if is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in fields(value)]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [tensor for part in parts for tensor in _tensors(part)]


def _memory_of(tensor):
    return getattr(tensor.untyped_storage(), "kind", "host")


def _placed(value, kind):
    for tensor in _tensors(value):
        tensor.untyped_storage().kind = kind
    return value


def _names_gpu(place):
    return _memory_of(place) == "gpu" if isinstance(place, Tensor) else torch.device(place).type == "cuda"


def _as_one_launch(twin):
    """A twin that reads a batch or a choice on the host stands in for a kernel that reads it on the device."""

    def launch(self, *arguments):
        on_the_host = copy(self)
        on_the_host.device = torch.device("cpu")
        return handle_torch_function(lambda *_: twin(on_the_host, *arguments), arguments[:1], *_tensors(arguments))

    return launch


class RecurrentKernels(PlainRecurrent):
    causal_conv, delta_rule, mamba2 = map(
        _as_one_launch, (PlainRecurrent.causal_conv, PlainRecurrent.delta_rule, PlainRecurrent.mamba2)
    )


class Kernels(PlainBackend):
    name, is_capturable = "cuda", True

    def __init__(self, device, dtype, is_batch_invariant, to_fp8):
        super().__init__(device, dtype)
        self.recurrent = RecurrentKernels()

    attention, mla, moe = map(_as_one_launch, (PlainBackend.attention, PlainBackend.mla, PlainBackend.moe))


class Graph:
    def __init__(self):
        self.calls = []

    def replay(self):
        with torch._C.DisableTorchFunction():
            for call, outputs in self.calls:
                for output, fresh in zip(outputs, _tensors(call()), strict=True):
                    if output.data_ptr() != fresh.data_ptr():
                        output.copy_(fresh)


class HostGenerator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)


class PretendGpu(TorchFunctionMode):
    def __init__(self, monkeypatch):
        super().__init__()
        self._graph, self._downloads, self._forbids_waits = None, [], False
        stand_ins = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "set_device": lambda index: None,
            "mem_get_info": lambda: (MEMORY, MEMORY),
            "current_stream": lambda device: SimpleNamespace(record_event=self._record_event),
            "set_sync_debug_mode": lambda mode: setattr(self, "_forbids_waits", mode == "error"),
            "graph_pool_handle": object,
            "CUDAGraph": Graph,
            "graph": self._capture,
        }
        for name, stand_in in stand_ins.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        monkeypatch.setattr(torch, "Generator", HostGenerator)
        monkeypatch.setattr("tailrace.engine.kernels.cuda.backend.CudaBackend", Kernels)

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = function.__name__, dict(options or {})
        if name in ("to", "cpu"):
            return self._move(*arguments, *["cpu"] * (name == "cpu"), **options)
        if name == "pin_memory":
            return _placed(arguments[0].clone(), "pinned")
        given = _tensors([arguments, options])
        is_on_gpu = any(_memory_of(tensor) == "gpu" for tensor in given)
        if options.get("device") is not None and (is_on_gpu := _names_gpu(options["device"])):
            options["device"] = "cpu"
        if not is_on_gpu:
            return function(*arguments, **options)
        if name == "__get__" and function.__self__.__name__ in _PROPERTIES:
            return _PROPERTIES[function.__self__.__name__]
        assert name != "numpy", "numpy cannot read a GPU's memory"
        is_mixed = any(_memory_of(tensor) != "gpu" and tensor.dim() for tensor in given)
        assert not is_mixed or name in _MAY_MIX, f"{name} got tensors on two devices"
        assert name not in ("__getitem__", "__setitem__") or _memory_of(arguments[0]) == "gpu", "a GPU indexes the host"
        if is_mixed or name in _READS or name == "tensor":
            self._wait(name)
        result = function(*arguments, **options)
        if self._graph:
            self._graph.calls.append((partial(function, *arguments, **options), _tensors(result)))
        return result if name == "copy_" else _placed(result, "gpu")

    def _move(self, tensor, *arguments, non_blocking=False, copy=False, **options):
        given, source = [*arguments, *options.values()], _memory_of(tensor)
        dtypes = [getattr(each, "dtype", each) for each in given if isinstance(each, torch.dtype | Tensor)]
        places = [each for each in given if isinstance(each, str | torch.device | Tensor)]
        dtype, to_gpu = [*dtypes, tensor.dtype][0], _names_gpu([*places, tensor][0])
        if to_gpu == (source == "gpu"):
            return self.__torch_function__(lambda same: same.to(dtype, copy=copy), (), [tensor])
        if self._graph or not non_blocking or source == "host":
            self._wait("a copy")
        moved = tensor.to(dtype, copy=True)
        if to_gpu or not non_blocking:
            return _placed(moved, "gpu" if to_gpu else "host")
        self._downloads.append((unfilled := torch.full_like(moved, -99), moved))
        return unfilled

    def _wait(self, cause):
        assert not self._graph and not self._forbids_waits, f"{cause} makes the host wait for the GPU"

    def _record_event(self):
        earlier = list(self._downloads)

        def reach():
            for unfilled, contents in earlier:
                unfilled.copy_(contents)
            self._downloads = [each for each in self._downloads if not any(each is done for done in earlier)]
            return True

        return SimpleNamespace(synchronize=reach, query=reach)

    @contextmanager
    def _capture(self, graph, pool, capture_error_mode):
        self._graph = graph
        yield
        self._graph = None
