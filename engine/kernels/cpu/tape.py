"""Records a forward pass as a list of kernel calls and runs the list again: to a CPU, what a graph is to CUDA.

A decode step is hundreds of calls of a few microseconds each, and checking and allocating their tensors would take a
good part of it. So the first pass with each number of tokens is recorded, on buffers whose addresses never change.
The kernels and their arguments are the same either way, and so are the bits.

A tape is keyed by the shape of its input and by its caches, and by nothing else. Whatever would be left off the tape,
or could differ in the next batch of that shape, is therefore an error while recording: see `Backend.taped`.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tailrace.engine.kernels.backend import Forward, LayerCache, PagedBatch
from tailrace.engine.kernels.memory import lazy_zeros

MAX_TAPED_TOKENS = 64  # with more, the arithmetic dwarfs the calls

# These tell a tensor's layout and not its values, so they give the same answer whenever the tape runs.
_LAYOUT_QUERIES = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cpu")),
    *(getattr(Tensor, name) for name in ("__len__", "size", "dim", "stride", "is_contiguous", "data_ptr")),
}


class TapeError(RuntimeError):
    """A pass did something that a tape could not repeat."""


class Buffers:
    """Memory for activations, shared by all tapes. A buffer is lent again as soon as its tensor has been dropped."""

    def __init__(self) -> None:
        self._free: defaultdict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)

    def lend(self, tokens: int, width: int, dtype: torch.dtype) -> Tensor:
        free = self._free[width, dtype]
        buffer = free.pop() if free else lazy_zeros((MAX_TAPED_TOKENS, width), dtype)
        lent = buffer[:tokens]
        weakref.finalize(lent, free.append, buffer)
        return lent


class _HiddenBatch:
    """Takes the batch's place while recording: a branch on its fields would be taken again for every later batch."""

    def __getattr__(self, name: str) -> NoReturn:
        raise TapeError(f"a taped pass read batch.{name}: pass the batch to a kernel or to Backend.fallback")


class Tape(TorchFunctionMode):
    """The calls of one pass. While it records it sees every torch operation of its thread, in order to refuse them.

    It keeps aliases of lent tensors, made by `detach`: holding one itself would keep its buffer from other tapes.
    """

    def __init__(self, buffers: Buffers, num_tokens: int, caches: list[LayerCache]) -> None:
        super().__init__()
        self.num_tokens, self.caches = num_tokens, list(caches)
        self.calls: list[Callable[[], object]] = []
        self.batch_records: list[bytearray] = []  # by group: recorded calls point to them, and each run rewrites them
        self.is_recording = False
        self._buffers = buffers

    def record(self, forward: Forward, hidden: Tensor, batch: PagedBatch, batch_records: list[bytes]) -> Tensor:
        self._batch, self.batch_records = batch, list(map(bytearray, batch_records))
        hidden = self._buffers.lend(self.num_tokens, hidden.shape[1], torch.float32).copy_(hidden)
        self._hidden, self.is_recording = hidden.detach(), True
        try:
            with self:
                result = forward(hidden, cast(PagedBatch, _HiddenBatch()), self.caches)
        finally:
            self.is_recording = False
        self._result = result.detach()
        return result.clone()

    def run(self, hidden: Tensor, batch: PagedBatch, batch_records: list[bytes]) -> Tensor:
        self._batch = batch
        for kept, record in zip(self.batch_records, batch_records, strict=True):
            kept[:] = record
        self._hidden.copy_(hidden)
        for call in self.calls:
            call()
        return self._result.clone()

    def lend(self, tokens: int, width: int, dtype: torch.dtype) -> Tensor:
        with self.paused():
            return self._buffers.lend(tokens, width, dtype)

    def record_fallback(self, function: Callable[..., Any], arguments: tuple[object, ...]) -> Any:
        """The function's results are copied to buffers, since the kernels after it hold their addresses."""

        def call() -> Any:
            return function(*[self._batch if type(each) is _HiddenBatch else each for each in kept])

        def call_and_copy() -> None:
            for alias, result in zip(aliases, _as_tuple(call()), strict=True):
                if result.shape != alias.shape or result.dtype is not alias.dtype:
                    raise TapeError(f"the result of {function} has another shape or dtype than when it was recorded")
                alias.copy_(result)

        with self.paused():
            kept = [each.detach() if isinstance(each, Tensor) else each for each in arguments]
            results = call()
            lent = tuple(self._lend_like(each).copy_(each) for each in _as_tuple(results))
            aliases = [each.detach() for each in lent]
        self.calls.append(call_and_copy)
        return lent if isinstance(results, tuple) else lent[0]

    def _lend_like(self, result: Tensor) -> Tensor:
        if result.ndim != 2 or len(result) != self.num_tokens:
            raise TapeError(f"the result of a fallback must be [tokens, width], not {list(result.shape)}")
        return self._buffers.lend(self.num_tokens, result.shape[1], result.dtype)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Torch operations are allowed meanwhile, and kernels are not recorded."""
        self.is_recording = False
        try:
            yield
        finally:
            self.is_recording = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_recording and func not in _LAYOUT_QUERIES:
            name = torch.overrides.resolve_name(func) or func
            raise TapeError(f"a taped pass called {name}, which the tape would leave out: use Backend.fallback")
        return func(*args, **kwargs or {})


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)
