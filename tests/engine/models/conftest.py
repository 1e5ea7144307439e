import pytest
import torch

from tailrace.engine.kernels import select_backend


@pytest.fixture(autouse=True)
def one_torch_thread():
    """On tensors this small, more threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def cpu():
    return select_backend("cpu", num_threads=1)
