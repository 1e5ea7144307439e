"""Moving a torch module onto a back end, one tensor at a time, so that its matrices run on the kernels."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tailrace.engine.kernels.backend import Backend


class PackedLinear(nn.Module):
    def __init__(self, backend: Backend, multiply: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._multiply = multiply
        self.weight = torch.empty(0, dtype=backend.dtype, device=backend.device)  # some models ask for its dtype

    def forward(self, x: Tensor) -> Tensor:
        rows = self._multiply(x.reshape(-1, x.shape[-1]).to(self.weight.dtype).contiguous())
        return rows.view(*x.shape[:-1], rows.shape[1])


def pack_module(root: nn.Module, backend: Backend, on_progress: Callable[[int, int], None]) -> None:
    names = [name for name, module in root.named_modules() if type(module) in (nn.Linear, Conv1D)]
    for done, name in enumerate(names, 1):
        linear = root.get_submodule(name)
        weight, bias = linear.get_parameter("weight").data, getattr(linear.bias, "data", None)
        matrix = backend.pack(weight.T if isinstance(linear, Conv1D) else weight, bias)
        root.set_submodule(name, PackedLinear(backend, partial(backend.linear, matrix=matrix)))
        on_progress(done, len(names))
    for parameter in root.requires_grad_(False).parameters():
        parameter.data = parameter.data.to(backend.device, backend.dtype, copy=True)
    for module in root.modules():
        for name, buffer in module.named_buffers(recurse=False):
            # Rotary frequencies and the like are float32 on purpose.
            is_narrow = buffer.dtype in (torch.bfloat16, torch.float16)
            setattr(module, name, buffer.to(backend.device, backend.dtype if is_narrow else None, copy=True))
