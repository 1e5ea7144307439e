import pytest
import torch

from tailrace.engine.kernels import select_backend
from tests.engine.kernels.cuda.agreement import Arithmetic, Sampling
from tests.engine.kernels.cuda.recurrent import Recurrent


def checked_backend(dtype):
    torch.cuda.set_device(0)
    return select_backend("cuda", "cuda:0", dtype)


class TestArithmetic(Arithmetic, Recurrent):
    @pytest.fixture(params=["bfloat16", "float16", "float32"])
    def backend(self, request):
        return checked_backend(request.param)


class TestSampling(Sampling):
    @pytest.fixture
    def backend(self):
        return checked_backend("bfloat16")
