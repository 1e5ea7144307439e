"""Changes to Triton's interpreter: a product that rounds as tensor cores do, and several times the speed."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def _dot(_, left, right, sums, *options):
    """A tensor core adds 16 products at a time to a float32 sum. numpy's order would depend on the tile's shape."""
    total, left, right = sums.data, left.data.astype(np.float64), right.data.astype(np.float64)
    for start in range(0, len(right), 16):
        total = (total + left[:, start : start + 16] @ right[start : start + 16]).astype(np.float32)
    return interpreter.TensorHandle(total, sums.dtype.scalar)


def _sort(x, descending):
    """Triton's own would be interpreted an element at a time."""
    ascending = np.sort(x.handle.data)
    return tl.tensor(interpreter.TensorHandle(ascending[::-1] if descending else ascending, x.dtype), x.type)


def _remember_types():
    """Much of the interpreter's time goes to building and checking the same few types of blocks."""
    build_type, build_tensor, types, fields = tl.block_type.__init__, tl.tensor.__init__, {}, {}

    def block_type(self, element, shape):
        if (key := (element.name, *map(int, shape))) not in types:
            build_type(self, element, shape)
            types[key] = vars(self)
        self.__dict__ = types[key]

    def tensor(self, handle, kind):
        if kind.name not in fields:
            build_tensor(self, None, kind)
            fields[kind.name] = dict(vars(self))
        vars(self).update(fields[kind.name], handle=handle)

    tl.block_type.__init__, tl.tensor.__init__ = block_type, tensor


def adjust():
    _remember_types()
    patch, patched, builder = interpreter._patch_lang, set(), interpreter.interpreter_builder

    def patch_once(function):
        """Triton swaps the whole language for its numpy version at every call of a function, and back afterwards."""
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang, interpreter.InterpreterBuilder.create_dot, tl.sort = patch_once, _dot, _sort
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # its asserts are off anyway
