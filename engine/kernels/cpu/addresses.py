"""The kernels take bare addresses, so a tensor's dtype, shape and strides are checked as its address is taken."""

import torch
from torch import Tensor, float32


def address_of(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype = float32) -> int:
    if tensor.dtype is not dtype or tensor.shape != shape or not tensor.is_contiguous() or not tensor.is_cpu:
        found = f"{tensor.dtype} {tuple(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"
        raise ValueError(f"expected a contiguous {dtype} {tuple(shape)} on the cpu, not {found}")
    return tensor.data_ptr()


def address_or_null(tensor: Tensor | None, shape: tuple[int, ...]) -> int:
    return 0 if tensor is None else address_of(tensor, shape)
