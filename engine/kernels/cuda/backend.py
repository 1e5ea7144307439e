"""Plain torch, with Triton kernels wherever one launch can do the work of several. Quantized weights stay small."""

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.engine.kernels.activation import SILU, Activation
from tailrace.engine.kernels.backend import AttentionSpec, LayerCache, Matrix, MlaSpec, PagedBatch, SplitNorm
from tailrace.engine.kernels.caches import LatentCache
from tailrace.engine.kernels.cuda import attention, cache_write, matmul, matvec, mla, norm, sampling
from tailrace.engine.kernels.cuda.activation import activate
from tailrace.engine.kernels.cuda.experts import choose_experts, mix_experts
from tailrace.engine.kernels.cuda.fp8_products import library_scales
from tailrace.engine.kernels.cuda.gpu import Gpu
from tailrace.engine.kernels.cuda.lora import CudaLora
from tailrace.engine.kernels.cuda.recurrent import CudaRecurrent
from tailrace.engine.kernels.cuda.weights import hold, hold_experts
from tailrace.engine.kernels.experts import Experts, ExpertsSpec, ExpertWeights, PlainExperts, ReadExpert, Routing
from tailrace.engine.kernels.fp8 import quantize_fp8
from tailrace.engine.kernels.plain import PlainBackend, PlainCache, PlainMatrix, QuantizedMatrix
from tailrace.engine.kernels.quantized import Weight


class CudaBackend(PlainBackend):
    """Triton launches on the current device, which must be this one. On a CPU it needs Triton's interpreter.

    Every public method that it overrides counts as a kernel, and so comes under the check at start-up.
    """

    name = "cuda"
    is_capturable = True

    def __init__(
        self, device: torch.device, dtype: torch.dtype, is_batch_invariant: bool = False, to_fp8: bool = False
    ) -> None:
        """With `to_fp8`, ordinary weights are quantized as they are packed, but for the vocabulary's and routers'."""
        super().__init__(device, dtype)
        self._to_fp8 = to_fp8
        self.gpu, self.is_batch_invariant = Gpu.of(device), is_batch_invariant
        self.recurrent = CudaRecurrent(self.gpu)
        self.lora = CudaLora(device, dtype, self.gpu)

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        return self.pack_vocabulary(self._quantized(weight), bias)

    def pack_vocabulary(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        if isinstance(weight, Tensor):
            return super().pack(weight, bias)
        stack = hold(weight, self.device)
        scales = library_scales(stack.rows, self.dtype) if self.gpu.has_fp8 and self.dtype.itemsize == 2 else None
        return QuantizedMatrix(stack, None if bias is None else self._own(bias), scales)

    def pack_router(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return super().pack(weight, bias)

    def pack_heads(self, weights: Tensor) -> Matrix:
        return super().pack(weights)

    def pack_experts(self, spec: ExpertsSpec, read: ReadExpert) -> Experts:
        def read_quantized(number: int) -> ExpertWeights:
            expert = read(number)
            gate = None if expert.gate is None else self._quantized(expert.gate)
            return expert._replace(gate=gate, up=self._quantized(expert.up), down=self._quantized(expert.down))

        if not self._to_fp8 and isinstance(read(spec.own[0]).up, Tensor):
            return super().pack_experts(spec, read)
        return hold_experts(spec, read_quantized, self.dtype, self.device)

    def _quantized(self, weight: Weight) -> Weight:
        return quantize_fp8(weight.to(self.device)) if self._to_fp8 and isinstance(weight, Tensor) else weight

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._product(x, matrix, self.dtype)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._product(x, matrix, torch.float32)

    def gated_linear(self, x: Tensor, matrix: Matrix, activation: Activation = SILU) -> Tensor:
        return self._product(x, matrix, self.dtype, activation, is_gated=True)

    def activated_linear(self, x: Tensor, matrix: Matrix, activation: Activation) -> Tensor:
        return self._product(x, matrix, self.dtype, activation)

    def _product(
        self,
        x: Tensor,
        matrix: Matrix,
        dtype: torch.dtype,
        activation: Activation | None = None,
        is_gated: bool = False,
    ) -> Tensor:
        if isinstance(matrix, QuantizedMatrix):
            return matmul.multiply_quantized(x, matrix, dtype, activation, is_gated, self.gpu, self.is_batch_invariant)
        assert isinstance(matrix, PlainMatrix)
        if self.is_batch_invariant:  # cuBLAS chooses by the number of rows how to split a sum
            return matmul.multiply(x, matrix, dtype, activation, is_gated, self.gpu)
        if len(x) == 1:
            return matvec.multiply_row(x, matrix, dtype, activation, is_gated, self.gpu)
        product = functional.linear(x, matrix.weight, matrix.bias)
        return activate(product, activation, is_gated, self.gpu) if activation else product.to(dtype)

    def route(self, x: Tensor, router: Matrix, routing: Routing) -> tuple[Tensor, Tensor]:
        assert isinstance(router, PlainMatrix)
        multiply = matvec.multiply_row if len(x) == 1 and not self.is_batch_invariant else matmul.multiply
        return choose_experts(multiply(x, router, torch.float32, None, False, self.gpu), routing)

    def moe(
        self,
        x: Tensor,
        experts: Experts,
        chosen: Tensor,
        weights: Tensor,
        shared: Tensor | None = None,
        shared_gate: Tensor | None = None,
    ) -> Tensor:
        assert isinstance(experts, PlainExperts)
        return mix_experts(x, experts, chosen, weights, shared, shared_gate, self.gpu, self.is_batch_invariant)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return norm.rms_norm(x, None, weight, eps, self.gpu)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return norm.rms_norm(x, residual, weight, eps, self.gpu)

    def layer_norm(self, x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return norm.layer_norm(x, update, weight, bias, eps, self.gpu)

    def sum_squares(self, x: Tensor, norms: tuple[SplitNorm, ...]) -> Tensor:
        return norm.sum_squares(x, norms, self.gpu)

    def split_rms_norm(self, x: Tensor, sums: Tensor, norms: tuple[SplitNorm, ...]) -> Tensor:
        return norm.split_rms_norm(x, sums, norms, self.gpu)

    def attention(self, qkv: Tensor, spec: AttentionSpec, cache: LayerCache, batch: PagedBatch) -> Tensor:
        assert isinstance(cache, PlainCache)
        qkv = qkv.contiguous()
        queries = cache_write.rotate_and_cache(qkv, spec, cache, batch, self.gpu)
        return attention.attend(queries, qkv, spec, cache, batch, self.gpu, self.is_batch_invariant)

    def mla(self, queries: Tensor, latents: Tensor, spec: MlaSpec, cache: LayerCache, batch: PagedBatch) -> Tensor:
        assert isinstance(cache, LatentCache)
        return mla.mla(queries, latents, spec, cache, batch, self.gpu, self.is_batch_invariant)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return sampling.log_softmax(logits)

    def sample(
        self, logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, uniform: Tensor
    ) -> Tensor:
        return sampling.sample(logits, [temperature, top_k, top_p, min_p], uniform, self.gpu)
