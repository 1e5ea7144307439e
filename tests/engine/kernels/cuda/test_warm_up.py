"""After the steps at start-up, no step of any size has a kernel to compile. Launches are only recorded here."""

import random
from contextlib import nullcontext

import pytest
import torch

from tailrace.engine.executor import startup
from tailrace.engine.executor.kernel_check import check_kernels
from tailrace.engine.models.registry import FAMILIES
from tests.engine.executor.rig import Engine
from tests.gpu.families import CASES, family

triton = pytest.importorskip("triton")

from tests.engine.kernels.cuda.compiler import backend_for, compiling  # noqa: E402

LIMITS = {"max_num_batched_tokens": 2500, "max_num_seqs": 100, "max_model_len": 2600}


def test_every_native_family_has_a_case():
    assert {FAMILIES[model_type].module for model_type, _ in CASES.values()} == {f.module for f in FAMILIES.values()}


@pytest.mark.parametrize("is_batch_invariant", [False, True])
@pytest.mark.parametrize("case", ["gemma 4, experts", "qwen3.5 moe", "deepseek"])
def test_nothing_is_left_to_compile(monkeypatch, case, is_batch_invariant):
    variants, backend = set(), backend_for(90, is_batch_invariant=is_batch_invariant)
    sample, backend.checking = backend.sample, nullcontext
    backend.sample = lambda *arguments: sample(*arguments).fill_(5)
    monkeypatch.setattr(startup, "select_backend", lambda *_: backend)
    engine = Engine(family(case, max_position_embeddings=2600), kv_cache_tokens=8192, enforce_eager=True, **LIMITS)
    with compiling(90), pytest.MonkeyPatch.context() as patch, torch.inference_mode():
        patch.setattr(triton.JITFunction, "_do_compile", lambda self, key, *_: variants.add((self.__name__, key)))
        check_kernels(engine.rank.runner.model, *LIMITS.values())
        at_start, lengths = set(variants), random.Random(0)
        for count, longest in [(1, 1), (1, 3), (2, 2), (3, 9), (1, 33), (17, 5), (70, 3), (99, 20), (1, 2500)]:
            prompts = [lengths.choices(range(3, 200), k=longest - index % longest) for index in range(count)]
            engine.together([(each, {"max_tokens": 2, "top_k": 3, "logprobs": 1}) for each in prompts])
    assert len(at_start) > 20 and variants == at_start
