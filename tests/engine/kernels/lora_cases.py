"""A product of three parts, with adapters of ragged ranks, some of which leave a part alone."""

import torch

from tests.engine.kernels.cases import exact_in_bfloat16, ints

WIDTHS, RANKS = (40, 7, 300), [(3, 0, 16), (20, 20, 20), (0, 1, 0)]
SLOTS = [1, -1, 0, 0, 2, 1] + [1] * 15 + [-1, 2]


def filled(backend, inputs, order=(0, 1, 2)):
    """Adapter `i` lies in slot `order[i]`, which held a larger one before."""
    stack = backend.lora.new_stack(inputs, WIDTHS, len(order), 32)
    for slot, ranks in zip(order, RANKS, strict=True):
        for part, (width, last) in enumerate(zip(WIDTHS, ranks, strict=True)):
            for rank in (32, last):
                halves = exact_in_bfloat16(rank, inputs, seed=part) / 8, exact_in_bfloat16(width, rank, seed=rank) / 8
                backend.lora.write(
                    stack, slot, part, tuple(half.to(backend.device) for half in halves) if rank else None
                )
    return stack


def adapted(backend, inputs, tokens=slice(None), order=(0, 1, 2)):
    x, product = (exact_in_bfloat16(len(SLOTS), width)[tokens] for width in (inputs, sum(WIDTHS)))
    x, product = (each.to(backend.device, backend.dtype) for each in (x, product))
    slots = ints([slot if slot < 0 else order[slot] for slot in SLOTS[tokens]] + [0, 1]).to(backend.device)
    return backend.lora.add_lora(product, x, filled(backend, inputs, order), slots)


def assert_same_bits_alone_and_in_any_slot(backend, inputs):
    together = adapted(backend, inputs)
    for token in (0, 2, 4, 20):
        assert torch.equal(adapted(backend, inputs, slice(token, token + 1), (2, 0, 1))[0], together[token])
    assert torch.equal(together[1].float().cpu(), exact_in_bfloat16(len(SLOTS), sum(WIDTHS))[1])
