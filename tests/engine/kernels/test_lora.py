import pytest

from tailrace.engine.kernels.cpu.backend import CpuBackend
from tests.engine.kernels.cases import ACTIVATIONS, TWIN, every_level, ints, normal, relative_error
from tests.engine.kernels.lora_cases import WIDTHS, adapted, assert_same_bits_alone_and_in_any_slot, filled

pytestmark = every_level


@pytest.mark.parametrize("inputs", [1, 70, 576])
def test_adapters_match_the_twin_and_keep_their_bits(level, inputs):
    assert relative_error(adapted(CpuBackend(level, 2), inputs), adapted(TWIN, inputs)) < 0.006
    assert_same_bits_alone_and_in_any_slot(CpuBackend(level, 3), inputs)


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
@pytest.mark.parametrize("is_gated", [False, True])
def test_an_activation_by_itself_matches_the_twin(level, activation, is_gated):
    found, expected = (each.lora.activate(normal(5, 74), activation, is_gated) for each in (CpuBackend(level, 2), TWIN))
    assert relative_error(found, expected) < 1e-4


def test_slots_are_checked(level):
    backend = CpuBackend(level, 1)
    with pytest.raises(IndexError, match="outside the slots"):
        backend.lora.add_lora(normal(1, sum(WIDTHS)), normal(1, 8), filled(backend, 8), ints([3]))
