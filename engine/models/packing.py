"""Moving a torch module onto a back end, one tensor at a time, so that its matrices run on the kernels."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tailrace.engine.kernels.backend import Backend
from tailrace.engine.kernels.quantized import Weight
from tailrace.engine.layers import Loader

Readers = Mapping[str, Callable[[], Weight]]  # of the matrices that are stored quantized, by the name of their module


class PackedLinear(nn.Module):
    """Takes the place of an `nn.Linear`, and multiplies on the back end."""

    def __init__(self, backend: Backend, multiply: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._multiply = multiply
        self.weight = torch.empty(0, dtype=backend.dtype, device=backend.device)  # some models ask for its dtype

    def forward(self, x: Tensor) -> Tensor:
        rows = self._multiply(x.reshape(-1, x.shape[-1]).to(self.weight.dtype).contiguous())
        return rows.view(*x.shape[:-1], rows.shape[1])


def quantized_linears(root: nn.Module, loader: Loader, places: Callable[[str], list[str]]) -> Readers:
    """`places` gives the names that a module may have in the checkpoint."""
    readers = {}
    for name, module in root.named_modules():
        if type(module) is nn.Linear:
            candidates = map(loader.at_root, places(name))
            if stored := next((each for each in candidates if each.is_quantized()), None):
                readers[name] = partial(stored.matrix, (module.out_features, module.in_features))
    return readers


def placeholder(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Stands for a quantized weight until `pack_module` reads it, and takes no memory."""
    return torch.zeros((), dtype=dtype).expand(shape)


def pack_module(root: nn.Module, backend: Backend, quantized: Readers, on_progress: Callable[[int, int], None]) -> None:
    names = [name for name, module in root.named_modules() if type(module) in (nn.Linear, Conv1D)]
    for done, name in enumerate(names, 1):
        linear = root.get_submodule(name)
        weight, bias = linear.get_parameter("weight").data, getattr(linear.bias, "data", None)
        floats = weight.T if isinstance(linear, Conv1D) else weight
        matrix = backend.pack(quantized[name]() if name in quantized else floats, bias)
        root.set_submodule(name, PackedLinear(backend, partial(backend.linear, matrix=matrix)))
        on_progress(done, len(names))
    for parameter in root.requires_grad_(False).parameters():
        parameter.data = parameter.data.to(backend.device, backend.dtype, copy=True)
    for module in root.modules():
        for name, buffer in module.named_buffers(recurse=False):
            # Rotary frequencies and the like are float32 on purpose.
            is_narrow = buffer.dtype in (torch.bfloat16, torch.float16)
            setattr(module, name, buffer.to(backend.device, backend.dtype if is_narrow else None, copy=True))
