"""What native families have in common: embeddings, a stack of layers on one residual stream, a norm and a head."""

from collections.abc import Callable, Iterable

from torch import Tensor

from tailrace.engine.kernels.backend import LayerCache, PagedBatch
from tailrace.engine.layers import Layer, Loader
from tailrace.engine.layers.vocabulary import Vocabulary
from tailrace.engine.models.config import DecoderConfig
from tailrace.engine.models.model import Model


class Decoder(Model):
    """A family gives it `block`, which loads the layers that the checkpoint keeps under `layers.INDEX`."""

    def __init__(self, config: DecoderConfig, loader: Loader, block: Callable[[int, Loader], Iterable[Layer]]) -> None:
        self.backend, self.group = loader.backend, loader.group
        self.vocab_size, self.hidden_size = config.vocab_size, config.hidden_size
        # The largest matrices come first, while there is the most room to pack them.
        table, head = loader.at("embed_tokens"), loader.at_root("lm_head")
        self.vocabulary = Vocabulary(table, head, self.vocab_size, self.hidden_size, tied=config.tie_word_embeddings)
        self.vocab_ranges = self.vocabulary.ranges
        self.layers: list[Layer] = []
        modules = [head.module]
        for index in range(config.num_hidden_layers):
            layer = loader.at(f"layers.{index}")
            self.layers += block(index, layer)
            modules.append(layer.module)
            loader.on_progress(index + 1, config.num_hidden_layers)
        self.norm = config.norm(loader.at("norm"))
        _refuse_unread(loader.weights.unread, modules)

        self.cache_specs = [layer.cache_spec for layer in self.layers if layer.cache_spec]
        self.is_capturable = all(layer.is_capturable for layer in self.layers)
        self._taped_forward = self.backend.taped(self._forward)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.vocabulary.embed(token_ids)

    def forward(self, hidden: Tensor, batch: PagedBatch, caches: list[LayerCache]) -> Tensor:
        return self._taped_forward(hidden, batch, caches)

    def _forward(self, residual: Tensor, batch: PagedBatch, caches: list[LayerCache]) -> Tensor:
        assert len(caches) == len(self.cache_specs)
        update, remaining = None, iter(caches)
        for layer in self.layers:
            update = layer.forward(residual, update, batch, next(remaining) if layer.cache_spec else None)
        return self.norm(residual, update)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.vocabulary.logits(hidden)


def _refuse_unread(unread: set[str], modules: list[str]) -> None:
    """A tensor of one of these modules that was not read, such as a bias or a scale, would change the answer."""
    prefixes = tuple(f"{module}." for module in modules)
    if unused := [name for name in unread if name.startswith(prefixes) and "rotary_emb" not in name]:
        raise ValueError(f"the checkpoint has a tensor that this architecture does not use: {min(unused)}")
