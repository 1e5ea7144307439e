"""The kernels in Triton's interpreter: `TRITON_INTERPRET=1 pytest` this file. Its bfloat16 is wrong, so is unused."""

import pytest
import torch

from tailrace.engine.executor import startup
from tailrace.engine.kernels import cuda
from tailrace.engine.kernels.cuda.backend import CudaBackend
from tests.engine.executor.rig import Engine, tiny_model
from tests.engine.kernels.cuda.agreement import SPECS, Arithmetic, Sampling
from tests.engine.kernels.cuda.recurrent import Recurrent

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, at log(0) and inf - inf


class TestArithmetic(Arithmetic):
    @pytest.fixture(params=[torch.float32, torch.float16], ids=str)
    def backend(self, request):
        return CudaBackend(CPU, request.param)

    @pytest.mark.parametrize("name", SPECS)
    def test_attention_whole_and_split_over_a_cache_of_stale_nan(self, name):
        """The interpreter is slow, so each shape gets one precision."""
        backend = CudaBackend(CPU, torch.float32 if name in ("uneven", "window") else torch.float16)
        super().test_attention_whole_and_split_over_a_cache_of_stale_nan(backend, SPECS[name])


class TestRecurrent(Recurrent):
    @pytest.fixture
    def backend(self, request):
        """The interpreter is slow, so each case gets one precision."""
        return CudaBackend(CPU, torch.float32 if "odd" in request.node.name else torch.float16)


class TestSampling(Sampling):
    @pytest.fixture
    def backend(self):
        return CudaBackend(CPU, torch.float32)


def test_the_kernels_pass_their_check_at_start_up():
    assert cuda.load_backend(CPU, torch.float16, required=True).name == "cuda"


def test_a_model_on_the_kernels_padded_and_overlapped_agrees_with_plain_torch(monkeypatch):
    model, settings = tiny_model(64, layers=1), {"dtype": "float32", "backend": "plain", "enforce_eager": True}
    sampling = {"max_tokens": 3, "ignore_eos": True, "logprobs": 0, "temperature": 0.1, "top_k": 5}
    expected = Engine(model, **settings).generate([3, 4, 5], **sampling)
    monkeypatch.setattr(startup, "select_backend", lambda *_: CudaBackend(CPU, torch.float32))
    engine = Engine(
        model, lambda rank: rank.runner.capture_graphs(lambda run: run, 2), async_scheduling=True, **settings
    )
    found = engine.generate([3, 4, 5], **sampling)
    assert found.token_ids == expected.token_ids
    assert [each.logprob for each in found.logprobs] == pytest.approx([each.logprob for each in expected.logprobs])
