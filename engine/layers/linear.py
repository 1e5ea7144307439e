"""The two ways to share a projection among ranks. Columns and rows are those of W in x·W: its outputs and inputs."""

import torch
from torch import Tensor

from tailrace.engine.kernels.backend import Matrix
from tailrace.engine.layers.loader import Loader

# A projection, its number of outputs, and those that this rank computes: one run of them, or several in any order.
Columns = tuple[Loader, int, range | list[range]]


def column_parallel(inputs: int, *projections: Columns, bias: bool = False) -> Matrix:
    """Each rank computes some outputs from all inputs. Several projections are fused, with their outputs end to end."""
    weights, biases = zip(*(_read_columns(inputs, each, bias) for each in projections), strict=True)
    return projections[0][0].backend.pack(torch.cat(weights), torch.cat(biases) if bias else None)


def gated_column_parallel(inputs: int, gate: Columns, up: Columns, bias: bool = False) -> Matrix:
    """The same, for `Backend.gated_linear`."""
    (gate_weight, gate_bias), (up_weight, up_bias) = (_read_columns(inputs, each, bias) for each in (gate, up))
    return gate[0].backend.pack_gated(gate_weight, up_weight, gate_bias, up_bias)


def row_parallel(loader: Loader, inputs: int, own: range, outputs: int, bias: bool = False) -> Matrix:
    """Each rank multiplies its `own` inputs. An all-reduce sums the results, so only rank 0 adds the bias."""
    weight = loader.matrix((outputs, inputs), inputs=own)
    whole_bias = loader.tensor("bias", outputs) if bias else None
    return loader.backend.pack(weight, whole_bias if loader.group.rank == 0 else None)


def _read_columns(inputs: int, projection: Columns, bias: bool) -> tuple[Tensor, Tensor | None]:
    loader, outputs, own = projection
    if isinstance(own, list):
        rows = [row for run in own for row in run]
        return loader.matrix((outputs, inputs))[rows], loader.tensor("bias", outputs)[rows] if bias else None
    weight = loader.matrix((outputs, inputs), outputs=own)
    return weight, loader.tensor("bias", outputs)[own.start : own.stop] if bias else None
