import pytest
import torch

from tailrace.engine.kernels import select_backend
from tests.engine.kernels.cuda.agreement import Arithmetic, Attention, Experts, Sampling
from tests.engine.kernels.cuda.invariance import Invariance
from tests.engine.kernels.cuda.lora import Lora
from tests.engine.kernels.cuda.mla import LatentAttention
from tests.engine.kernels.cuda.quantized import Quantized
from tests.engine.kernels.cuda.recurrent import Recurrent


def on_the_gpu(dtype, **options):
    torch.cuda.set_device(0)
    return select_backend("cuda", "cuda:0", dtype, **options)


class TestArithmetic(Arithmetic, Attention, Experts, LatentAttention, Lora, Quantized, Recurrent):
    @pytest.fixture(params=["bfloat16", "float16", "float32"])
    def backend(self, request):
        return on_the_gpu(request.param)


class TestSampling(Sampling):
    @pytest.fixture
    def backend(self):
        return on_the_gpu("bfloat16")


class TestInvariance(Invariance):
    @pytest.fixture(params=["bfloat16", "float32"])
    def backend(self, request):
        return on_the_gpu(request.param, batch_invariant=True)
