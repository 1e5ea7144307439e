"""What the CUDA kernels of LoRA must do, whether interpreted or on a GPU. A subclass gives the `backend`."""

import pytest

from tests.engine.kernels.cases import TWIN
from tests.engine.kernels.cuda.agreement import assert_agrees
from tests.engine.kernels.lora_cases import adapted, assert_same_bits_alone_and_in_any_slot


class Lora:
    @pytest.mark.parametrize("inputs", [70, 600])
    def test_adapters_match_their_twin(self, backend, inputs):
        assert_agrees(backend, adapted(backend, inputs), adapted(TWIN, inputs))

    def test_an_adapter_has_the_same_bits_alone_and_in_any_slot(self, backend):
        assert_same_bits_alone_and_in_any_slot(backend, 70)
