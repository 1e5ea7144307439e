"""A transformers model behind our interface. It is served only if, paged, it gives the logits that it gives whole."""

from typing import Any

import torch
from torch import Tensor

from tailrace.engine.distributed.group import SingleRank
from tailrace.engine.kernels.backend import Backend, LayerCache, PagedBatch
from tailrace.engine.kernels.batches import paged_batch
from tailrace.engine.models.model import Model
from tailrace.engine.models.transformers_backend.attention import PAGED, SURVEY, Step, Survey, handled_by
from tailrace.ipc.cache_spec import Full, Window

SELF_CHECK_TOKENS = 8
TOLERANCE = {torch.float32: 0.03, torch.float16: 0.05, torch.bfloat16: 0.15}  # of the logits' spread; allows for int8


class TransformersModel(Model):
    """Runs transformers' module on one rank. A first pass at load time finds out what its layers cache."""

    is_capturable = False

    def __init__(self, causal_lm: Any, backend: Backend, vocab_size: int, max_model_len: int) -> None:
        self._causal_lm, self.backend, self.group = causal_lm, backend, SingleRank()
        self._embeddings = causal_lm.get_input_embeddings()
        body = causal_lm.get_decoder() if hasattr(causal_lm.base_model, "decoder") else causal_lm.base_model
        self._run_body = body.forward
        token_ids = torch.arange(min(SELF_CHECK_TOKENS, max_model_len), device=backend.device) * 7919 % vocab_size

        causal_lm.config._attn_implementation = SURVEY
        with handled_by(survey := Survey()):
            self._output_type = type(body(input_ids=token_ids[None], use_cache=False))
        if not survey.calls:
            raise ValueError("it does not use transformers' attention interface")
        self._calls = survey.calls
        specs = [call.spec for call in survey.calls]
        self.vocab_size, self.vocab_ranges = vocab_size, [range(vocab_size)]
        self.hidden_size = self.embed(token_ids).shape[1]
        if len({(spec.num_kv_heads, spec.head_dim) for spec in specs}) > 1:
            raise ValueError("its layers differ in the number or size of their KV heads")
        heads, size = ((0, specs[0].num_kv_heads),), specs[0].head_dim
        self.cache_specs = [Window(heads, size, spec.window) if spec.window else Full(heads, size) for spec in specs]

        causal_lm.config._attn_implementation = "eager"
        expected = causal_lm(input_ids=token_ids[None], use_cache=False).logits[0]
        causal_lm.config._attn_implementation = PAGED
        # Families scale or cap their logits in the outer forward. With the body cut out, that is all it does.
        body.forward = lambda *_, inputs_embeds, **__: self._output_type(last_hidden_state=inputs_embeds)
        self._self_check(token_ids, expected)

    def embed(self, token_ids: Tensor) -> Tensor:
        embedded: Tensor = self._embeddings(token_ids[None])[0]
        return embedded

    def forward(self, hidden: Tensor, batch: PagedBatch, caches: list[LayerCache]) -> Tensor:
        with handled_by(Step(self.backend, batch, zip(self._calls, caches, strict=True))):
            positions = batch.positions[None].long()
            output: Tensor = self._run_body(inputs_embeds=hidden[None], position_ids=positions, use_cache=False)[0][0]
        return output

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._causal_lm(inputs_embeds=hidden[None], use_cache=False).logits[0]
        return logits.float()

    def _self_check(self, token_ids: Tensor, expected: Tensor) -> None:
        """Two copies of a sequence, side by side and in two chunks: any state outside attention shows up."""
        caches, middle = self.new_caches(2), len(token_ids) // 2
        for chunk in filter(None, (range(middle), range(middle, len(token_ids)))):
            batch = paged_batch([chunk, chunk], [[0], [1]], device=token_ids.device)
            own = slice(chunk.start, chunk.stop)
            logits = self.logits(self.forward(self.embed(token_ids[own].repeat(2)), batch, caches))
            error = (logits - expected[own].repeat(2, 1)).std(-1).mean() / expected.std(-1).mean()
            if not error < TOLERANCE[self.backend.dtype]:
                raise ValueError(f"on a paged cache its logits differ from its own by {error:.0%}")
