"""The records that the CPU kernels take for activations, routing and experts."""

import math
import struct
from functools import cache

from tailrace.engine.kernels.activation import Activation
from tailrace.engine.kernels.experts import Routing

_NONE, _SIGMOID_WEIGHTED, _RELU_SQUARED, _GELU = range(4)
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(z)) / 2 is sigmoid(2z)


@cache
def activation_record(activation: Activation | None) -> bytes:
    """An `Activation` of csrc/activation.h."""
    if activation is None:
        return struct.pack("i4f", _NONE, 0, 0, 0, 0)
    function = {
        "silu": (_SIGMOID_WEIGHTED, activation.alpha, 0),
        "gelu": (_GELU, 0, 0),
        "gelu_tanh": (_SIGMOID_WEIGHTED, _GELU_SLOPE, _GELU_SLOPE * 0.044715),
        "relu2": (_RELU_SQUARED, 0, 0),
    }[activation.function]
    return struct.pack("i4f", *function, activation.limit, activation.up_offset)


def routing_record(routing: Routing, correction_bias: int, expert_scales: int) -> bytes:
    """A `Routing` of csrc/routing.h, given the addresses of its two tensors."""
    counts = routing.top_k, routing.num_groups, routing.top_groups
    flags = routing.scoring == "sigmoid", routing.renormalize
    return struct.pack("2P5qd", correction_bias, expert_scales, *counts, *flags, routing.scale)


def choices_record(chosen: int, weights: int, tokens: int, top_k: int, first_expert: int) -> bytes:
    """A `Choices` of csrc/experts.h."""
    return struct.pack("2P3q", chosen, weights, tokens, top_k, first_expert)
