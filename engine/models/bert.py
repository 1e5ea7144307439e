"""BERT, RoBERTa and XLM-RoBERTa: learnt positions, attention both ways, and a layer norm after each layer.

No step goes on from another, so keys and values are needed only while their own layer runs. All layers therefore write
theirs to one cache, and attend over it with the same kernels as a decoder.
"""

from dataclasses import replace
from typing import Literal

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace.engine.kernels.activation import GELU, GELU_TANH
from tailrace.engine.kernels.backend import LayerCache, PagedBatch
from tailrace.engine.layers import Attention, Heads, Layer, Loader, Mlp
from tailrace.engine.layers.layer_norm import LayerNorm
from tailrace.engine.layers.pooling import Classifier, Dense, PoolingHead
from tailrace.engine.layers.vocabulary import Embeddings
from tailrace.engine.models.config import Count, Positive
from tailrace.engine.models.model import Model
from tailrace.ipc.pooling import Pooling


class Config(msgspec.Struct, frozen=True, kw_only=True):
    model_type: str
    vocab_size: Positive = 30522
    hidden_size: Positive = 768
    intermediate_size: Positive = 3072
    num_hidden_layers: Positive = 12
    num_attention_heads: Positive = 12
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh"] = "gelu"
    layer_norm_eps: float = 1e-12
    max_position_embeddings: Positive = 512
    position_embedding_type: Literal["absolute"] = "absolute"
    type_vocab_size: Positive = 2
    pad_token_id: Count | None = 1  # only RoBERTa's counts: its positions begin after it

    @property
    def is_roberta(self) -> bool:
        return self.model_type != "bert"


class Encoder(Model):
    """A batch's `positions` are rows of one table, with the summed embeddings of each token type and position."""

    is_capturable = True

    def __init__(self, config: Config, loader: Loader, prefix: str) -> None:
        self.backend, self.group, self._config = loader.backend, loader.group, config
        self.vocab_size, self.hidden_size = _, size = config.vocab_size, config.hidden_size
        tables = loader.at_root(f"{prefix}embeddings")
        self._words = Embeddings(tables.at("word_embeddings"), config.vocab_size, size)
        self.vocab_ranges = self._words.ranges
        positions = tables.at("position_embeddings").tensor("weight", config.max_position_embeddings, size)
        types = tables.at("token_type_embeddings").tensor("weight", config.type_vocab_size, size)
        self._positions = (
            (types[:2, None].float() + positions).flatten(0, 1).to(self.backend.device, self.backend.dtype)
        )

        heads = Heads(config.num_attention_heads, config.num_attention_heads, size // config.num_attention_heads)
        activation = GELU if config.hidden_act == "gelu" else GELU_TANH
        norm = LayerNorm(tables.at("LayerNorm"), size, config.layer_norm_eps)
        self._layers: list[Layer] = []
        for index in range(config.num_hidden_layers):
            layer = loader.at_root(f"{prefix}encoder.layer.{index}")
            names = {"q_proj": "self.query", "k_proj": "self.key", "v_proj": "self.value", "o_proj": "output.dense"}
            attention = layer.at("attention").renamed(**names)
            self._layers += [Attention(attention, norm, heads, None, qkv_bias=True, output_bias=True, sees_ahead=True)]
            norm = LayerNorm(layer.at("attention.output.LayerNorm"), size, config.layer_norm_eps)
            mlp = layer.renamed(up_proj="intermediate.dense", down_proj="output.dense")
            self._layers += [Mlp(mlp, norm, config.intermediate_size, activation=activation, bias=True)]
            norm = LayerNorm(layer.at("output.LayerNorm"), size, config.layer_norm_eps)
            loader.on_progress(index + 1, config.num_hidden_layers)
        self._last_norm = norm
        self.cache_specs = [layer.cache_spec for layer in self._layers[:1] if layer.cache_spec]
        self._taped_forward = self.backend.taped(self._forward)

    def position_rows(self, token_ids: NDArray[np.int32], second_text: int | None) -> NDArray[np.int64]:
        """The `positions` of a whole prompt."""
        config, rows = self._config, np.arange(len(token_ids))
        if config.is_roberta:  # it does not count a padding token, even one that a text spells
            counts = token_ids != config.pad_token_id
            rows = counts.cumsum() * counts + (config.pad_token_id or 0)
        if second_text is not None and config.type_vocab_size > 1:
            rows[second_text:] += config.max_position_embeddings
        return rows

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._words(token_ids)

    def forward(self, hidden: Tensor, batch: PagedBatch, caches: list[LayerCache]) -> Tensor:
        hidden += self._positions.index_select(0, batch.positions)
        tokens = torch.arange(len(hidden), dtype=torch.int32, device=hidden.device)
        sequences = torch.searchsorted(batch.query_starts[1:-1], tokens, right=True)
        return self._taped_forward(hidden, replace(batch, last_visible=batch.context_lengths[sequences] - 1), caches)

    def _forward(self, hidden: Tensor, batch: PagedBatch, caches: list[LayerCache]) -> Tensor:
        update = None
        for layer in self._layers:
            update = layer.forward(hidden, update, batch, caches[0])
        return self._last_norm(hidden, update)

    def logits(self, hidden: Tensor) -> Tensor:
        raise TypeError("an encoder predicts no tokens")


def load(config: Config, loader: Loader, pooling: Pooling) -> tuple[Encoder, PoolingHead]:
    prefix = "roberta." if config.is_roberta else "bert."  # a checkpoint of the bare encoder has none
    prefix *= loader.at_root(f"{prefix}embeddings").is_stored()
    encoder, size, at = Encoder(config, loader, prefix), config.hidden_size, loader.at_root
    if pooling.task == "embed":
        head = PoolingHead(pooling)
    elif config.is_roberta:
        head = PoolingHead(
            pooling, [Dense(at("classifier.dense"), size, size)], Classifier(at("classifier.out_proj"), size)
        )
    else:
        head = PoolingHead(
            pooling, [Dense(at(f"{prefix}pooler.dense"), size, size)], Classifier(at("classifier"), size)
        )
    for pretraining_head in (f"{prefix}pooler", "cls", "lm_head"):
        at(pretraining_head).skip()
    loader.weights.unread -= {f"{prefix}embeddings.position_ids", f"{prefix}embeddings.token_type_ids"}
    return encoder, head
