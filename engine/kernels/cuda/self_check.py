"""The check at start-up: on the model's own calls, each kernel must agree with plain torch, or it gives way to it.

It catches a broken compiler, driver or kernel, and a shape that a kernel cannot be compiled for.
"""

import copy
import dataclasses
import inspect
import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tailrace.engine.kernels.backend import Backend, LayerCache
from tailrace.engine.kernels.caches import FP8
from tailrace.engine.kernels.plain import PlainBackend

log = logging.getLogger(__name__)

TOLERANCE = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}  # of a row's length
# With FP8 weights a kernel may round its activations, and in an FP8 cache a near tie moves an element by a tenth.
FP8_TOLERANCE = 0.1
# The twins that make the host wait for the device, which no graph can hold, are those that read a batch or a choice.
_READ_ON_THE_HOST = {"batch", "chosen"}
Operation = Callable[..., Any]


class SelfCheck:
    """Stands between a back end and its kernels. With `required_by`, a failure is an error that names that flag."""

    def __init__(self, backend: Backend, required_by: str | None) -> None:
        self._failed: set[str] = set()
        self._backend, self._required_by = backend, required_by
        self._seen: set[Hashable] | None = None  # while checking, the kinds of call that have been
        plain = PlainBackend(backend.device, backend.dtype)
        for owner, twin in ((backend, plain), (backend.recurrent, plain.recurrent), (backend.lora, plain.lora)):
            for name, member in vars(type(owner)).items():
                if inspect.isfunction(member) and not name.startswith(("_", "pack", "new_")):
                    # Once and for all, since a layer may keep the method that it is handed.
                    setattr(owner, name, self._guard(name, getattr(owner, name), getattr(twin, name)))

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Meanwhile the first call of each kernel with each shape is first made on copies, and compared."""
        self._seen = set()
        try:
            yield
        finally:
            self._seen = None

    def _guard(self, name: str, kernel: Operation, twin: Operation) -> Operation:
        signature = inspect.signature(kernel)

        def call(*arguments: Any, **options: Any) -> Any:
            if self._seen is not None and name not in self._failed:
                bound = signature.bind(*arguments, **options)
                bound.apply_defaults()
                if (kind := _describe((name, bound.args))) not in self._seen:
                    self._seen.add(kind)
                    self._check(name, kernel, twin, bound.args)
            return (twin if name in self._failed else kernel)(*arguments, **options)

        return call

    def _check(self, name: str, kernel: Operation, twin: Operation, arguments: tuple[Any, ...]) -> None:
        expected, dtype = _outcome(twin, arguments), self._backend.dtype
        tolerance = FP8_TOLERANCE if _has_fp8(_describe(arguments)) else TOLERANCE[dtype]
        try:
            error = _distance(_outcome(kernel, arguments), expected)
            # A sharp softmax or a near tie magnifies rounding. So the twin is asked how far as small a change moves it.
            if error > tolerance:
                nudged = (_outcome(twin, (x, *arguments[1:])) for x in _nudges(arguments[0], TOLERANCE[dtype] / 4))
                if error > tolerance + 2 * max(_distance(each, expected) for each in nudged):
                    raise ArithmeticError(f"it differs from plain torch by {error:.1%}")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the compilers, the driver and the kernels each fail in their own way
            self._fall_back(name, twin, error)

    def _fall_back(self, name: str, twin: Operation, error: Exception) -> None:
        log.debug("the kernel %s failed", name, exc_info=True)
        problem = f"the CUDA kernel {name} failed its check at start-up"
        reason = str(error).strip() or type(error).__name__
        if self._required_by:
            raise ValueError(f"{self._required_by} cannot be honoured, since {problem}: {reason}") from error
        self._failed.add(name)
        waits = not _READ_ON_THE_HOST.isdisjoint(inspect.signature(twin).parameters)
        self._backend.is_capturable &= not waits
        cost = "with no graphs, many times slower" if waits else "more slowly"
        log.warning("Plain torch takes over, %s, since %s: %s", cost, problem, reason)


def _describe(value: Any) -> Hashable:
    """What a kernel's choice of code could depend on."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, tuple | list):
        return tuple(map(_describe, value))
    if dataclasses.is_dataclass(value):
        return tuple(_describe(getattr(value, field.name)) for field in dataclasses.fields(value))
    return repr(value)


def _has_fp8(description: Hashable) -> bool:
    return any(map(_has_fp8, description)) if isinstance(description, tuple) else description == FP8


def _outcome(operation: Operation, arguments: tuple[Any, ...]) -> list[Tensor]:
    """Its results, and what it leaves in copies of the tensors and caches that it is given."""
    copies = [_copy(argument) for argument in arguments]
    result = operation(*copies)
    # An operation may use its first argument as scratch space.
    return [*(result if isinstance(result, tuple) else [result]), *(part for each in copies[1:] for part in _own(each))]


def _own(argument: Any) -> list[Tensor]:
    parts = vars(argument).values() if isinstance(argument, LayerCache) else [argument]
    return [part for part in parts if isinstance(part, Tensor)]


def _copy(argument: Any) -> Any:
    if not isinstance(argument, LayerCache):
        return argument.clone() if isinstance(argument, Tensor) else argument
    cache = copy.copy(argument)
    vars(cache).update({name: _copy(part) for name, part in vars(argument).items()})
    return cache


def _nudges(x: Tensor, size: float) -> list[Tensor]:
    """In a random direction and in the opposite one, so that one of them crosses any near tie."""
    signs = torch.randint(2, x.shape, generator=torch.Generator().manual_seed(0)).to(x.device) * 2 - 1
    return [(x * (1 + signs * step)).to(x.dtype) for step in (size, -size)]


def _distance(found: list[Tensor], expected: list[Tensor]) -> float:
    """Of the worst row. A row counts as no shorter than the average one, since it may be short by cancellation."""
    worst = 0.0
    for ours, theirs in zip(found, expected, strict=True):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            raise TypeError(f"it gives {ours.dtype} {list(ours.shape)}, not {theirs.dtype} {list(theirs.shape)}")
        if not theirs.is_floating_point():
            # Rounding may decide a near tie, so a row among thousands may differ.
            differs = (ours != theirs).reshape(len(ours), -1).any(1)
            worst = max(worst, float(differs.float().mean()))
            continue
        ours, theirs = (each.float().nan_to_num(1e9, 1e9, -1e9) for each in (ours, theirs))
        lengths = theirs.norm(dim=-1)
        worst = max(worst, float(((ours - theirs).norm(dim=-1) / lengths.maximum(lengths.mean() + 1e-30)).max()))
    return worst
