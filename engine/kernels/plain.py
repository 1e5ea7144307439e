"""Every operation in plain torch: the specification, the tests' oracle and the fallback, on any device.

Only `attention`, `mla` and `moe` wait for the device, so they alone cannot be captured in a CUDA graph.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.engine.kernels.activation import SILU, Activation
from tailrace.engine.kernels.backend import (
    TOKENS_PER_BLOCK,
    AttentionSpec,
    Backend,
    LayerCache,
    Matrix,
    MlaSpec,
    PagedBatch,
    SplitNorm,
)
from tailrace.engine.kernels.caches import KvCache, LatentCache, narrowed
from tailrace.engine.kernels.experts import (
    Experts,
    ExpertsSpec,
    PlainExperts,
    ReadExpert,
    Routing,
    choose_experts,
    mix_experts,
    stack_experts,
)
from tailrace.engine.kernels.lora import PlainLora
from tailrace.engine.kernels.memory import zeros
from tailrace.engine.kernels.plain_recurrent import PlainRecurrent
from tailrace.engine.kernels.quantized import QuantizedStack, Weight, expanded, fuse


@dataclass(frozen=True, slots=True)
class PlainMatrix(Matrix):
    weight: Tensor  # [outputs, inputs]; of a gated pair, the gate's rows and then the other's
    bias: Tensor | None


@dataclass(frozen=True, slots=True)
class QuantizedMatrix(Matrix):
    """As the CUDA back end holds one. To check a kernel, or to stand in for it, the twin expands it at each use."""

    weight: QuantizedStack
    bias: Tensor | None
    library_scales: Tensor | None = None  # see cuda/fp8_products.py


@dataclass(eq=False)
class PlainCache(KvCache):
    keys: Tensor  # [blocks, kv_heads, TOKENS_PER_BLOCK, head_dim]
    values: Tensor

    def read_blocks(self, blocks: Tensor, kv_head: int) -> Tensor:
        return torch.stack([self.keys[blocks, kv_head], self.values[blocks, kv_head]], dim=1)

    def write_blocks(self, blocks: Tensor, kv_head: int, contents: Tensor) -> None:
        stored = narrowed(contents.to(self.keys.device), self.keys.dtype)
        self.keys[blocks, kv_head], self.values[blocks, kv_head] = stored.unbind(1)

    def alias(self, num_kv_heads: int, head_dim: int, first_block: int) -> KvCache:
        shape = (-1, num_kv_heads, TOKENS_PER_BLOCK, head_dim)
        return PlainCache(self.keys.view(shape)[first_block:], self.values.view(shape)[first_block:])


class PlainBackend(Backend):
    """Holds weights, activations and the cache in one dtype."""

    name = "plain"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = self.cache_dtype = dtype
        self.recurrent = PlainRecurrent()
        self.lora = PlainLora(device, dtype)

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        return PlainMatrix(self._own(expanded(weight)), None if bias is None else self._own(bias))

    def pack_gated(
        self, gate: Weight, up: Weight, gate_bias: Tensor | None = None, up_bias: Tensor | None = None
    ) -> Matrix:
        biases = [bias for bias in (gate_bias, up_bias) if bias is not None]
        return self.pack(fuse([gate, up]), torch.cat(biases) if biases else None)

    def pack_heads(self, weights: Tensor) -> Matrix:
        return self.pack(weights)

    def pack_experts(self, spec: ExpertsSpec, read: ReadExpert) -> Experts:
        return stack_experts(spec, read, self.dtype, self.device)

    def _own(self, tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=self.dtype, device=self.device).copy_(tensor)

    def embed(self, token_ids: Tensor, matrix: Matrix) -> Tensor:
        if isinstance(matrix, QuantizedMatrix):
            return matrix.weight[0][token_ids].expand().to(self.dtype)
        assert isinstance(matrix, PlainMatrix)
        return functional.embedding(token_ids, matrix.weight)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if isinstance(matrix, QuantizedMatrix):
            return functional.linear(x, matrix.weight[0].expand().to(x.dtype), matrix.bias)
        assert isinstance(matrix, PlainMatrix)
        return functional.linear(x, matrix.weight, matrix.bias)

    def gated_linear(self, x: Tensor, matrix: Matrix, activation: Activation = SILU) -> Tensor:
        return activation.gated(*self.linear(x, matrix).chunk(2, dim=-1))

    def activated_linear(self, x: Tensor, matrix: Matrix, activation: Activation) -> Tensor:
        return activation(self.linear(x, matrix))

    def route(self, x: Tensor, router: Matrix, routing: Routing) -> tuple[Tensor, Tensor]:
        assert isinstance(router, PlainMatrix)
        bias = None if router.bias is None else router.bias.float()
        return choose_experts(functional.linear(x.float(), router.weight.float(), bias), routing)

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
        return mix_experts(x, experts, chosen, weights, shared, shared_gate)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x.float(), x.shape[-1:], weight.float(), eps).to(x.dtype)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self.rms_norm(residual.add_(x), weight, eps)

    def layer_norm(self, x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        total = x.float() if update is None else x.float() + update
        return x.copy_(functional.layer_norm(total, x.shape[-1:], weight, bias, eps))

    def sum_squares(self, x: Tensor, norms: tuple[SplitNorm, ...]) -> Tensor:
        return torch.stack([x[:, norm.counted.start : norm.counted.stop].float().square().sum(1) for norm in norms], 1)

    def split_rms_norm(self, x: Tensor, sums: Tensor, norms: tuple[SplitNorm, ...]) -> Tensor:
        for norm, total in zip(norms, sums.unbind(1), strict=True):
            own = x.narrow(1, norm.start, len(norm.weight))
            own.copy_(own * torch.rsqrt(total[:, None] / norm.size + norm.eps) * norm.weight)
        return x

    def add(self, x: Tensor, other: Tensor, scale: float = 1.0) -> Tensor:
        return x.add_(other) if scale == 1 else x.add_(other).mul_(scale)

    def multiply(self, x: Tensor, other: Tensor) -> Tensor:
        return x.mul_(other)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return x.div_(cap).tanh_().mul_(cap)

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        return x[:, start:stop].clone(memory_format=torch.contiguous_format)

    def new_cache(self, num_blocks: int, num_kv_heads: int, head_dim: int) -> KvCache:
        shape = (2, num_blocks, num_kv_heads, TOKENS_PER_BLOCK, head_dim)
        return PlainCache(*zeros(shape, self.cache_dtype, self.device))

    def attention(self, qkv: Tensor, spec: AttentionSpec, cache: LayerCache, batch: PagedBatch) -> Tensor:
        assert isinstance(cache, PlainCache)
        heads, num_query_parts = qkv.unflatten(1, (-1, spec.head_dim)), (1 + spec.has_gate) * spec.num_heads
        queries, norm = heads[:, : num_query_parts : 1 + spec.has_gate], spec.head_norm
        queries = self._norm_and_rotate(queries, norm.query_weight if norm else None, spec, batch)
        if spec.query_scales is not None:
            queries = (queries * spec.query_scales[batch.positions, None, None]).to(qkv.dtype)

        slots, tables = batch.slots[cache.group], batch.block_tables[cache.group]
        if spec.writes_cache:
            keys, values = heads[:, num_query_parts:].chunk(2, dim=1)
            keys = self._norm_and_rotate(keys, norm.key_weight if norm else None, spec, batch)
            if norm and norm.norms_values:
                values = functional.rms_norm(values.float(), (spec.head_dim,), eps=norm.eps)
            blocks, offsets = slots // TOKENS_PER_BLOCK, slots % TOKENS_PER_BLOCK
            if spec.cache_scales is not None:
                keys, values = keys / spec.cache_scales[:, :1], values / spec.cache_scales[:, 1:]
            cache.keys[blocks, :, offsets] = narrowed(keys, cache.keys.dtype)
            cache.values[blocks, :, offsets] = narrowed(values, cache.values.dtype)

        output: Tensor = queries.new_empty(queries.shape)
        starts = batch.query_starts.tolist()
        for sequence, context_length in enumerate(batch.context_lengths.tolist()):
            rows = slice(starts[sequence], starts[sequence + 1])
            if rows.start < rows.stop:
                last = batch.last_visible[rows] if spec.sees_ahead and batch.last_visible is not None else None
                output[rows] = _attend(queries[rows], spec, cache, tables[sequence], context_length, last)
        if spec.has_gate:
            output *= heads[:, 1:num_query_parts:2].sigmoid()
        return output.flatten(1)

    def _norm_and_rotate(self, heads: Tensor, weight: Tensor | None, spec: AttentionSpec, batch: PagedBatch) -> Tensor:
        if spec.head_norm and weight is not None:
            heads = PlainBackend.rms_norm(self, heads, weight, spec.head_norm.eps)  # a subclass's takes only rows
        return heads if spec.rotary is None else rotate(heads, spec.rotary[batch.positions])

    def mla(self, queries: Tensor, latents: Tensor, spec: MlaSpec, cache: LayerCache, batch: PagedBatch) -> Tensor:
        assert isinstance(cache, LatentCache)
        assert isinstance(spec.to_latent, PlainMatrix) and isinstance(spec.from_latent, PlainMatrix)
        (num_heads, rank, nope_dim), angles = spec.to_latent.weight.shape, spec.rotary[batch.positions]
        normed = functional.rms_norm(latents[:, :rank].float(), (rank,), spec.norm_weight, spec.eps)
        latents = torch.cat([normed, rotate(latents[:, None, rank:], angles)[:, 0]], dim=1)
        cache.latents.flatten(0, 1)[batch.slots[cache.group]] = narrowed(
            latents / spec.cache_scale, cache.latents.dtype
        )

        heads = queries.unflatten(1, (num_heads, -1))
        absorbed = torch.einsum("thn,hrn->thr", heads[..., :nope_dim], spec.to_latent.weight)
        heads = torch.cat([absorbed, rotate(heads[..., nope_dim:], angles)], dim=2)
        mixed, starts = torch.empty_like(absorbed), batch.query_starts.tolist()
        for sequence, length in enumerate(batch.context_lengths.tolist()):
            rows = slice(starts[sequence], starts[sequence + 1])
            blocks = batch.block_tables[cache.group][sequence, : -(-length // TOKENS_PER_BLOCK)]
            seen = cache.latents[blocks].flatten(0, 1)[:length].float() * spec.cache_scale
            tokens = torch.arange(length, device=self.device)
            is_later = tokens > tokens[length - (rows.stop - rows.start) :, None, None]
            scores = (heads[rows].float() @ seen.T).mul_(spec.scale).masked_fill_(is_later, -torch.inf)
            mixed[rows] = scores.softmax(-1) @ seen[:, :rank]
        return torch.einsum("thr,hvr->thv", mixed, spec.from_latent.weight).flatten(1).contiguous()

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def sample(
        self, logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, uniform: Tensor
    ) -> Tensor:
        running = cut_logits(logits, temperature, top_k, top_p, min_p).softmax(-1).cumsum(-1, dtype=torch.float64)
        drawn = (running <= uniform[:, None] * running[:, -1:]).sum(-1).clamp(max=logits.shape[1] - 1)
        return torch.where(temperature > 0, drawn, logits.argmax(-1))


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """Turn `[tokens, heads, head_dim]` by each token's row of the rotary table."""
    cos, sin = angles[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    first, second, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(heads.dtype)


def _attend(
    queries: Tensor,
    spec: AttentionSpec,
    cache: PlainCache,
    table: Tensor,
    context_length: int,
    last_visible: Tensor | None,
) -> Tensor:
    """One sequence, whose `[tokens, heads, head_dim]` queries are the last of its context."""
    oldest = max(context_length - len(queries) + 1 - (spec.window or context_length), 0)
    blocks = table[oldest // TOKENS_PER_BLOCK : -(-context_length // TOKENS_PER_BLOCK)]
    seen = slice(oldest % TOKENS_PER_BLOCK, oldest % TOKENS_PER_BLOCK + context_length - oldest)
    keys, values = (
        stored[blocks].transpose(0, 1).flatten(1, 2)[list(spec.kv_head_of), seen].to(queries.dtype)
        for stored in (cache.keys, cache.values)
    )  # each [heads, tokens seen, head_dim]
    if spec.cache_scales is not None:
        scales = spec.cache_scales[list(spec.kv_head_of), :, None, None]
        keys, values = (keys * scales[:, 0]).to(queries.dtype), (values * scales[:, 1]).to(queries.dtype)
    tokens = torch.arange(oldest, context_length, device=queries.device)
    own, window = tokens[-len(queries) :, None], spec.window or context_length
    first = own - own % window if spec.is_chunked else own - window + 1
    visible = (tokens >= first) & (tokens <= (own if last_visible is None else last_visible[:, None]))
    queries = queries.transpose(0, 1)
    if spec.logit_cap is None and spec.sinks is None:  # this never holds all the scores at once
        attended = functional.scaled_dot_product_attention(
            queries[None], keys[None], values[None], visible, scale=spec.scale
        )
        return attended[0].transpose(0, 1)
    scores = queries.float() @ keys.float().mT * spec.scale
    if spec.logit_cap is not None:
        scores = spec.logit_cap * torch.tanh(scores / spec.logit_cap)
    scores.masked_fill_(~visible, -torch.inf)
    if spec.sinks is not None:
        scores = torch.cat([scores, spec.sinks[:, None, None].expand(-1, len(own), 1)], dim=-1)
    return (scores.softmax(-1)[..., : len(tokens)].to(values.dtype) @ values).transpose(0, 1)


def cut_logits(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """The logits that `sample` draws from: tempered, at most 0, and -inf where cut. Temperature 0 counts as 1."""
    vocabulary = logits.shape[1]
    scaled = (logits - logits.amax(-1, keepdim=True)) / torch.where(temperature > 0, temperature, 1)[:, None]
    ranked = scaled.sort(-1, descending=True).values

    last = torch.where(top_k > 0, top_k.clamp(max=vocabulary), vocabulary).long() - 1
    floor = ranked.gather(-1, last[:, None])

    running = ranked.masked_fill(ranked < floor, -torch.inf).softmax(-1).cumsum(-1, dtype=torch.float64)
    last = (running < top_p[:, None] * running[:, -1:]).sum(-1)
    last = torch.where(top_p < 1, last, vocabulary).clamp(max=vocabulary - 1)
    floor = floor.maximum(ranked.gather(-1, last[:, None])).maximum(min_p[:, None].log())
    return scaled.masked_fill(scaled < floor, -torch.inf)
