"""From a checkpoint's tensors to one rank's decoder. Each matrix is sliced, packed and dropped before the next."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tailrace.engine.distributed.group import RankGroup
from tailrace.engine.kernels.backend import AttentionSpec, Backend, HeadNorm, Matrix
from tailrace.engine.models.config import DecoderConfig
from tailrace.engine.models.decoder import Decoder, Layer
from tailrace.engine.models.mlp import Experts, Mlp
from tailrace.engine.models.rotary import rotary_table
from tailrace.engine.models.sharding import PREFERRED_MULTIPLE, HeadShard, split, split_heads
from tailrace.engine.models.weights import Weights

HEAD = "lm_head.weight"
MLP_NAMES = ("gate_proj", "up_proj", "down_proj")
MIXTRAL_MLP_NAMES = ("w1", "w3", "w2")


@dataclass(frozen=True)
class DecoderReader:
    config: DecoderConfig
    weights: Weights
    backend: Backend
    group: RankGroup
    prefix: str = "model"

    def read(self, max_model_len: int, on_progress: Callable[[int, int], None]) -> Decoder:
        config, group = self.config, self.group
        heads = split_heads(config.num_attention_heads, config.num_kv_heads, group.size)
        vocab_ranges = split(config.vocab_size, group.size, "tokens", PREFERRED_MULTIPLE)
        rotary = rotary_table(config, max_model_len).to(self.backend.device)
        # The largest matrices come first, while there is the most room to pack them.
        embeddings, head = self._vocabulary(vocab_ranges[group.rank])
        first_norm = self._norm("layers.0.input_layernorm", config.hidden_size)
        layers = []
        for index in range(config.num_hidden_layers):
            layers.append(self._layer(index, heads[group.rank], rotary))
            on_progress(index + 1, config.num_hidden_layers)
        self._refuse_unread()
        return Decoder(config, self.backend, group, vocab_ranges, heads, embeddings, first_norm, layers, head)

    def _vocabulary(self, own: range) -> tuple[Matrix, Matrix]:
        def read(name: str) -> Tensor:
            return self.weights.read(name, self.config.vocab_size, self.config.hidden_size)

        def pack(name: str) -> Matrix:
            return self.backend.pack_vocabulary(read(name)[own.start : own.stop])

        table = f"{self.prefix}.embed_tokens.weight"
        if self.config.tie_word_embeddings:
            stored = [name for name in (table, HEAD) if name in self.weights] or [table]
            # As in transformers, a checkpoint that holds two different matrices is not tied after all.
            if len(stored) == 1 or torch.equal(read(table), read(HEAD)):
                shared = pack(stored[0])
                return shared, shared
        return pack(table), pack(HEAD)

    def _layer(self, index: int, heads: HeadShard, rotary: Tensor) -> Layer:
        config, name = self.config, f"layers.{index}"
        size, hidden = config.head_size, config.hidden_size
        head_norm = None
        if config.head_norm:
            norms = [self._norm(f"{name}.self_attn.{part}_norm", size) for part in "qk"]
            head_norm = HeadNorm(norms[0], norms[1], config.rms_norm_eps)
        is_last = index == config.num_hidden_layers - 1
        width, own = config.num_attention_heads * size, _features(heads.queries, size)
        return Layer(
            qkv=self._qkv(f"{name}.self_attn", heads),
            attention=AttentionSpec(heads.kv_head_of, size, size**-0.5, rotary, head_norm, config.window(index)),
            output=self._columns(f"{name}.self_attn.o_proj", width, own, config.attention_bias),
            mlp_norm=self._norm(f"{name}.post_attention_layernorm", hidden),
            mlp=self._experts(name)
            if config.has_experts(index)
            else self._mlp(f"{name}.mlp", config.intermediate_size),
            next_norm=self._norm("norm" if is_last else f"layers.{index + 1}.input_layernorm", hidden),
        )

    def _qkv(self, name: str, heads: HeadShard) -> Matrix:
        config, size = self.config, self.config.head_size
        has_bias = config.attention_bias or config.qkv_bias
        parts = [
            self._rows(f"{name}.q_proj", config.num_attention_heads * size, _features(heads.queries, size), has_bias),
            self._rows(f"{name}.k_proj", config.num_kv_heads * size, _features(heads.kv, size), has_bias),
            self._rows(f"{name}.v_proj", config.num_kv_heads * size, _features(heads.kv, size), has_bias),
        ]
        biases = [bias for _, bias in parts if bias is not None]
        return self.backend.pack(torch.cat([weight for weight, _ in parts]), torch.cat(biases) if biases else None)

    def _mlp(self, name: str, width: int, parts: tuple[str, str, str] = MLP_NAMES) -> Mlp:
        own = _features(split(width, self.group.size, "MLP features", PREFERRED_MULTIPLE)[self.group.rank], 1)
        gate, gate_bias = self._rows(f"{name}.{parts[0]}", width, own, self.config.mlp_bias)
        up, up_bias = self._rows(f"{name}.{parts[1]}", width, own, self.config.mlp_bias)
        gate_up = self.backend.pack_gated(gate, up, gate_bias, up_bias)
        return Mlp(gate_up, self._columns(f"{name}.{parts[2]}", width, own, self.config.mlp_bias))

    def _experts(self, layer: str) -> Experts:
        config = self.config
        name, parts = f"{layer}.block_sparse_moe", MIXTRAL_MLP_NAMES
        if f"{self.prefix}.{name}.gate.weight" not in self.weights:
            name, parts = f"{layer}.mlp", MLP_NAMES
        width = config.moe_intermediate_size or config.intermediate_size
        router = self.backend.pack(self._read(f"{name}.gate.weight", config.num_experts, config.hidden_size))
        experts = [self._mlp(f"{name}.experts.{index}", width, parts) for index in range(config.num_experts)]
        return Experts(router, experts, config.num_experts_per_tok, config.norm_topk_prob)

    def _rows(self, name: str, width: int, own: slice, has_bias: bool) -> tuple[Tensor, Tensor | None]:
        """This rank's outputs of a projection from the hidden state."""
        weight = self._read(f"{name}.weight", width, self.config.hidden_size)[own]
        return weight, self._read(f"{name}.bias", width)[own] if has_bias else None

    def _columns(self, name: str, width: int, own: slice, has_bias: bool) -> Matrix:
        """This rank's inputs of a projection to the hidden state. The results are summed, so one rank adds the bias."""
        weight = self._read(f"{name}.weight", self.config.hidden_size, width)[:, own]
        bias = self._read(f"{name}.bias", self.config.hidden_size) if has_bias else None
        return self.backend.pack(weight, bias if self.group.rank == 0 else None)

    def _norm(self, name: str, size: int) -> Tensor:
        return self._read(f"{name}.weight", size).to(self.backend.device, self.backend.dtype, copy=True)

    def _read(self, name: str, *shape: int) -> Tensor:
        return self.weights.read(f"{self.prefix}.{name}", *shape)

    def _refuse_unread(self) -> None:
        """A tensor of one of our layers that we did not read, such as a bias or a scale, would change the answer."""
        ours = ("lm_head.", *(f"{self.prefix}.layers.{index}." for index in range(self.config.num_hidden_layers)))
        if unread := [name for name in self.weights.unread if name.startswith(ours) and "rotary_emb" not in name]:
            raise ValueError(f"the checkpoint has a tensor that this architecture does not use: {min(unread)}")


def _features(heads: range, size: int) -> slice:
    return slice(heads.start * size, heads.stop * size)
