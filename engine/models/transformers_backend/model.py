"""A transformers model behind our interface. It is served only if, paged, it gives the logits that it gives whole."""

from typing import Any

import torch
from torch import Tensor

from tailrace.engine.distributed.group import SingleRank
from tailrace.engine.kernels.backend import AttentionSpec, Backend, LayerCache, PagedBatch
from tailrace.engine.kernels.batches import paged_batch
from tailrace.engine.kernels.plain import PlainBackend
from tailrace.engine.models.model import Model
from tailrace.engine.models.transformers_backend.attention import PAGED, SURVEY, Step, Survey, handled_by
from tailrace.ipc.cache_spec import CacheSpec, Full, Window

SELF_CHECK_TOKENS, SELF_CHECK_TRIES = 8, 3
TOLERANCE = {torch.float32: 0.03, torch.float16: 0.05, torch.bfloat16: 0.15}  # of the logits' spread; allows for int8


class TransformersModel(Model):
    """Runs transformers' module on one rank. A first pass at load time finds out what its layers cache."""

    is_capturable = is_batch_invariant = False

    def __init__(self, causal_lm: Any, backend: Backend, vocab_size: int, max_model_len: int) -> None:
        self._causal_lm, self.backend, self.group = causal_lm, backend, SingleRank()
        self._embeddings = causal_lm.get_input_embeddings()
        body = causal_lm.get_decoder() if hasattr(causal_lm.base_model, "decoder") else causal_lm.base_model
        self._run_body = body.forward
        count = SELF_CHECK_TRIES * min(SELF_CHECK_TOKENS, max_model_len)
        tries = (torch.arange(count, device=backend.device) * 7919 % vocab_size).view(SELF_CHECK_TRIES, -1)

        causal_lm.config._attn_implementation = SURVEY
        with handled_by(survey := Survey()):
            self._output_type = type(body(input_ids=tries[:1], use_cache=False))
        if not survey.specs:
            raise ValueError("it does not use transformers' attention interface")
        self._specs = survey.specs
        self.vocab_size, self.vocab_ranges = vocab_size, [range(vocab_size)]
        self.hidden_size = self.embed(tries[0]).shape[1]
        self.cache_specs = [_cache_spec(spec) for spec in survey.specs]

        causal_lm.config._attn_implementation = "eager"
        expected = causal_lm(input_ids=tries, use_cache=False).logits
        causal_lm.config._attn_implementation = PAGED
        # Families scale or cap their logits in the outer forward. With the body cut out, that is all it does.
        body.forward = lambda *_, inputs_embeds, **__: self._output_type(last_hidden_state=inputs_embeds)
        # Rounding may tip a near-tie between experts in one sequence. A fault of ours shows in all of them.
        errors = list(map(self._paged_error, tries, expected))
        if not any(error < TOLERANCE[backend.dtype] for error in errors):
            raise ValueError(f"on a paged cache its logits differ from its own by {min(errors):.0%}")

    def embed(self, token_ids: Tensor) -> Tensor:
        embedded: Tensor = self._embeddings(token_ids[None])[0]
        return embedded

    def forward(self, hidden: Tensor, batch: PagedBatch, caches: list[LayerCache]) -> Tensor:
        return self._forward(self.backend, hidden, batch, caches)

    def _forward(self, attention: Backend, hidden: Tensor, batch: PagedBatch, caches: list[LayerCache]) -> Tensor:
        with handled_by(Step(attention, batch, zip(self._specs, caches, strict=True))):
            positions = batch.positions[None].long()
            output: Tensor = self._run_body(inputs_embeds=hidden[None], position_ids=positions, use_cache=False)[0][0]
        return output

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._causal_lm(inputs_embeds=hidden[None], use_cache=False).logits[0]
        return logits.float()

    def _paged_error(self, token_ids: Tensor, expected: Tensor) -> float:
        """Two copies of a sequence, side by side and in two chunks: any state outside attention shows up.

        The plain twin attends, since it rounds as transformers does. The CPU kernels round their cache, and each
        instruction set in its own way, which would make the verdict depend on the machine.
        """
        twin, middle, errors = PlainBackend(self.backend.device, self.backend.dtype), len(token_ids) // 2, []
        caches: list[LayerCache] = [twin.new_cache(2, spec.num_kv_heads, spec.head_dim) for spec in self._specs]
        for chunk in filter(None, (range(middle), range(middle, len(token_ids)))):
            batch = paged_batch([chunk, chunk], [[0], [1]], device=token_ids.device)
            own = slice(chunk.start, chunk.stop)
            logits = self.logits(self._forward(twin, self.embed(token_ids[own].repeat(2)), batch, caches))
            errors.append((logits - expected[own].repeat(2, 1)).std(-1).mean() / expected.std(-1).mean())
        return torch.stack(errors).max().item()


def _cache_spec(spec: AttentionSpec) -> CacheSpec:
    heads = ((0, spec.num_kv_heads),)
    return Window(heads, spec.head_dim, spec.window) if spec.window else Full(heads, spec.head_dim)
