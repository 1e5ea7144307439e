"""Plain torch, with Triton kernels wherever one launch can do the work of several. Weights and caches are the same."""

import torch
from torch import Tensor

from tailrace.engine.kernels.activation import SILU, Activation
from tailrace.engine.kernels.backend import AttentionSpec, LayerCache, Matrix, PagedBatch
from tailrace.engine.kernels.cuda import attention, cache_write, matmul, norm, sampling
from tailrace.engine.kernels.cuda.recurrent import CudaRecurrent
from tailrace.engine.kernels.plain import PlainBackend, PlainCache, PlainMatrix


class CudaBackend(PlainBackend):
    """Triton launches on the current device, which must be this one. On a CPU it needs Triton's interpreter."""

    name = "cuda"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.recurrent = CudaRecurrent()
        is_gpu = device.type == "cuda"
        self.num_multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 4

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        assert isinstance(matrix, PlainMatrix)
        return matmul.multiply_row(x, matrix, self.dtype) if len(x) == 1 else super().linear(x, matrix)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        assert isinstance(matrix, PlainMatrix)
        return matmul.multiply_row(x, matrix, torch.float32) if len(x) == 1 else super().logits(x, matrix)

    def gated_linear(self, x: Tensor, matrix: Matrix, activation: Activation = SILU) -> Tensor:
        assert isinstance(matrix, PlainMatrix)
        if activation != SILU:
            return super().gated_linear(x, matrix, activation)
        if len(x) == 1:
            return matmul.multiply_row(x, matrix, self.dtype, is_gated=True)
        return matmul.gate(super().linear(x, matrix))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return norm.rms_norm(x, None, weight, eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return norm.rms_norm(x, residual, weight, eps)

    def attention(self, qkv: Tensor, spec: AttentionSpec, cache: LayerCache, batch: PagedBatch) -> Tensor:
        assert isinstance(cache, PlainCache)
        tensors = spec.query_scales, spec.sinks, batch.last_visible if spec.sees_ahead else None
        options = spec.is_chunked, spec.logit_cap, spec.has_gate, spec.head_norm and spec.head_norm.norms_values
        if any(each is not None for each in tensors) or any(options) or not spec.writes_cache:
            return super().attention(qkv, spec, cache, batch)
        queries = cache_write.rotate_and_cache(qkv, spec, cache, batch)
        return attention.attend(queries, spec, cache, batch, self.num_multiprocessors)

    def sample(
        self, logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, uniform: Tensor
    ) -> Tensor:
        return sampling.sample(logits, temperature, top_k, top_p, min_p, uniform)
