"""The kernels in Triton's interpreter: `TRITON_INTERPRET=1 pytest` this file. Its bfloat16 is wrong, so is unused."""

from pathlib import Path

import pytest
import torch

from tailrace.engine.executor import startup
from tailrace.engine.kernels.cuda.backend import CudaBackend
from tests.engine.executor.rig import Engine, tiny_model
from tests.engine.kernels.cuda import interpreter
from tests.engine.kernels.cuda.agreement import SPECS, Arithmetic, Attention, Experts, Sampling
from tests.engine.kernels.cuda.invariance import Invariance
from tests.engine.kernels.cuda.mla import LatentAttention
from tests.engine.kernels.cuda.recurrent import Recurrent
from tests.engine.models.rig import edit_config

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, at log(0) and inf - inf
interpreter.adjust()


class TestArithmetic(Arithmetic):
    @pytest.fixture(params=[torch.float32, torch.float16], ids=str)
    def backend(self, request):
        return CudaBackend(CPU, request.param)


class TestAttentionAndExperts(Attention, Experts):
    """The interpreter is slow, so these get the tiles of 16 bits, and float32 gets a few of them."""

    @pytest.fixture
    def backend(self):
        return CudaBackend(CPU, torch.float16)

    def test_in_float32(self):
        backend = CudaBackend(CPU, torch.float32)
        self.test_whole_and_split_over_a_cache_of_stale_nan(backend, SPECS["window"])
        self.test_experts_with_each_tile(backend, "biased", range(2, 5), 5, 2)


class TestRecurrentAndLatent(Recurrent, LatentAttention):
    @pytest.fixture
    def backend(self, request):
        """The interpreter is slow, so each case gets one precision."""
        return CudaBackend(CPU, torch.float32 if "odd" in request.node.name else torch.float16)


class TestSampling(Sampling):
    @pytest.fixture
    def backend(self):
        return CudaBackend(CPU, torch.float32)


class TestInvariance(Invariance):
    @pytest.fixture
    def backend(self):
        return CudaBackend(CPU, torch.float16, is_batch_invariant=True)


DELTA_LAYER = {"model_type": "qwen3_5_text", "architectures": None, "layer_types": ["linear_attention"]}
DELTA_LAYER |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
DELTA_LAYER |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}


@pytest.mark.parametrize("keys", [{}, DELTA_LAYER], ids=["attention", "recurrent"])
def test_a_model_on_the_kernels_padded_and_overlapped_agrees_with_plain_torch(monkeypatch, keys):
    model, settings = tiny_model(64, layers=1), {"dtype": "float32", "backend": "plain", "enforce_eager": True}
    edit_config(Path(model), **keys)
    sampling = {"max_tokens": 3, "ignore_eos": True, "logprobs": 0, "temperature": 0.1, "top_k": 5}
    expected = Engine(model, **settings).generate([3, 4, 5], **sampling)
    monkeypatch.setattr(startup, "select_backend", lambda *_: CudaBackend(CPU, torch.float32))
    engine = Engine(
        model, lambda rank: rank.runner.capture_graphs(lambda run: run, 2), async_scheduling=True, **settings
    )
    found = engine.generate([3, 4, 5], **sampling)
    assert found.token_ids == expected.token_ids
    assert [each.logprob for each in found.logprobs] == pytest.approx([each.logprob for each in expected.logprobs])
