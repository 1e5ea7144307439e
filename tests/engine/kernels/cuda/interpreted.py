"""The kernels in Triton's interpreter: `TRITON_INTERPRET=1 pytest` this file. Its bfloat16 is wrong, so is unused."""

import pytest
import torch

from tailrace.engine.executor import startup
from tailrace.engine.executor.kernel_check import check_kernels
from tailrace.engine.kernels import cuda
from tailrace.engine.kernels.cuda.backend import CudaBackend
from tests.engine.executor.rig import Engine
from tests.engine.kernels.cuda import interpreter
from tests.engine.kernels.cuda.agreement import SPECS, Arithmetic, Attention, Experts, Sampling
from tests.engine.kernels.cuda.invariance import Invariance
from tests.engine.kernels.cuda.lora import Lora
from tests.engine.kernels.cuda.mla import LatentAttention
from tests.engine.kernels.cuda.quantized import Quantized, scaled_mm
from tests.engine.kernels.cuda.recurrent import Recurrent
from tests.engine.kernels.quantized_cases import KINDS
from tests.gpu.families import every_family, family, logprobs, requests, use_lively_weights

SMALL = {"kv_cache_tokens": 256, "max_num_seqs": 2}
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


class TestRecurrentLatentAndLora(Recurrent, LatentAttention, Lora):
    @pytest.fixture
    def backend(self, request):
        """The interpreter is slow, so each case gets one precision."""
        return CudaBackend(CPU, torch.float32 if "odd" in request.node.name else torch.float16)


class TestQuantized(Quantized):
    @pytest.fixture
    def backend(self, monkeypatch):
        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
        return CudaBackend(CPU, torch.float16)

    @pytest.mark.parametrize("name", ["int4 with zeros", "fp8"])
    def test_in_float32(self, name):
        self.test_products_ragged_gated_and_split(CudaBackend(CPU, torch.float32), KINDS[name])


class TestSampling(Sampling):
    @pytest.fixture
    def backend(self):
        return CudaBackend(CPU, torch.float32)


class TestInvariance(Invariance):
    @pytest.fixture
    def backend(self):
        return CudaBackend(CPU, torch.float16, is_batch_invariant=True)


def on_the_kernels(case, dtype, is_batch_invariant=False, **settings):
    """Padded as for graphs, and overlapped."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(startup, "select_backend", lambda *_: cuda.load_backend(CPU, dtype, True, is_batch_invariant))
        engine = Engine(family(case), async_scheduling=True, enforce_eager=True, **SMALL | settings)
    engine.rank.runner.capture_graphs(lambda run: run, 16)
    return engine


@every_family
def test_a_native_family_agrees_with_plain_torch(monkeypatch, case):
    use_lively_weights(monkeypatch)
    work = requests(12, 3, max_tokens=2)  # past the windows and the chunks, with a token of padding
    expected = logprobs(Engine(family(case), backend="plain", dtype="float32", **SMALL).together(work))
    torch.testing.assert_close(
        logprobs(on_the_kernels(case, torch.float32).together(work)), expected, atol=2e-4, rtol=0
    )


@pytest.mark.parametrize("case", ["qwen3.5 moe", "deepseek"])
def test_a_family_passes_the_check_at_start_up_and_has_the_same_bits_alone_and_in_chunks(monkeypatch, case):
    use_lively_weights(monkeypatch)
    engine, work = on_the_kernels(case, torch.float16, True, max_num_batched_tokens=4), requests(1, 4, max_tokens=1)
    with torch.inference_mode():
        check_kernels(engine.rank.runner.model, 2, 1, 16)
    assert torch.equal(logprobs(engine.together(work)), logprobs(engine.alone(work)))
