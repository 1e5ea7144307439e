"""The two ways to share a projection among ranks. Columns and rows are those of W in x·W: its outputs and inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.engine.kernels.activation import Activation
from tailrace.engine.kernels.backend import Backend, Matrix
from tailrace.engine.kernels.quantized import Weight, can_fuse
from tailrace.engine.layers.loader import Loader
from tailrace.engine.layers.lora import Lora, Target
from tailrace.engine.layers.sharding import Features, as_index, split_inputs, take_inputs

# A projection, its number of outputs, and those that this rank computes.
Columns = tuple[Loader, int, Features]
Projection = tuple[Weight, Tensor | None]  # a weight and its bias


class Linear:
    """Projections of one input, with their outputs end to end. Neighbours that are stored alike become one matrix."""

    def __init__(self, backend: Backend, projections: Sequence[Projection], lora: Lora | None = None) -> None:
        runs: list[list[Projection]] = []
        for projection in projections:
            if runs and can_fuse(runs[-1][0][0], projection[0]):
                runs[-1].append(projection)
            else:
                runs.append([projection])
        self._backend, self.matrices = backend, [_pack_fused(backend, run) for run in runs]
        self._lora, self._is_gated = lora, len(projections) == 2

    def __call__(self, x: Tensor) -> Tensor:
        return self._lora.add(self._product(x), x) if self._lora else self._product(x)

    def _product(self, x: Tensor) -> Tensor:
        if len(self.matrices) == 1:
            return self._backend.linear(x, self.matrices[0])
        return self._backend.fallback(_side_by_side, *(self._backend.linear(x, matrix) for matrix in self.matrices))

    def activated(self, x: Tensor, activation: Activation) -> Tensor:
        """Of a single projection; or with adapters, which come ahead of the activation, of a gate and its partner."""
        if self._lora:
            return self._backend.lora.activate(self(x), activation, self._is_gated)
        (matrix,) = self.matrices
        return self._backend.activated_linear(x, matrix, activation)


class GatheringLinear(Linear):
    """Has its own inputs, but multiplies others: with GPTQ's `desc_act`, a group's inputs lie on all the ranks."""

    def __init__(self, loader: Loader, projection: Projection, own: range, lora: Lora | None) -> None:
        super().__init__(loader.backend, [projection], lora)
        self._group, self._padding = loader.group, (own.start, projection[0].shape[1] - own.stop)

    def _product(self, x: Tensor) -> Tensor:
        return super()._product(self._backend.fallback(self._all_inputs, x))

    def _all_inputs(self, x: Tensor) -> Tensor:
        """A sum with zeros, since an all-gather needs equal shares."""
        return self._group.all_reduce(functional.pad(x, self._padding))


class GatedLinear:
    """`activation(gate(x)) * up(x)`: one product, unless the two are not stored alike."""

    def __init__(self, backend: Backend, gate: Projection, up: Projection) -> None:
        self._backend = backend
        if can_fuse(gate[0], up[0]):
            self.matrices = [backend.pack_gated(gate[0], up[0], gate[1], up[1])]
        else:
            self.matrices = [backend.pack(*gate), backend.pack(*up)]

    def activated(self, x: Tensor, activation: Activation) -> Tensor:
        backend = self._backend
        if len(self.matrices) == 1:
            return backend.gated_linear(x, self.matrices[0], activation)
        assert activation.limit == torch.inf and not activation.up_offset  # only experts have those
        gate, up = self.matrices
        return backend.multiply(backend.activated_linear(x, gate, activation), backend.linear(x, up))


def column_parallel(inputs: int, *projections: Columns, bias: bool = False) -> Linear:
    """Each rank computes some outputs from all inputs."""
    lora = lora_for(inputs, range(inputs), *projections)
    return Linear(projections[0][0].backend, [read_columns(inputs, each, bias) for each in projections], lora)


def gated_column_parallel(inputs: int, gate: Columns, up: Columns, bias: bool = False) -> GatedLinear | Linear:
    if gate[0].lora:
        return column_parallel(inputs, gate, up, bias=bias)
    return GatedLinear(gate[0].backend, read_columns(inputs, gate, bias), read_columns(inputs, up, bias))


def replicated(loader: Loader, inputs: int, outputs: int, bias: bool = False) -> Linear:
    """Each rank computes all outputs."""
    return column_parallel(inputs, (loader, outputs, range(outputs)), bias=bias)


def row_parallel(loader: Loader, inputs: int, own: range, outputs: int, bias: bool = False) -> Linear:
    """Each rank multiplies its `own` inputs. An all-reduce sums the results, so only rank 0 adds the bias."""
    weight, own_bias = loader.matrix((outputs, inputs)), _bias_of_rank(loader, outputs, bias)
    lora = lora_for(inputs, own, (loader, outputs, range(outputs)))
    if len(own) == inputs:
        return Linear(loader.backend, [(weight, own_bias)], lora)
    if isinstance(weight, Tensor) or weight.order is None:
        return Linear(loader.backend, [(take_inputs(weight, own, loader.module)[0], own_bias)], lora)
    columns = split_inputs(weight, loader.group.size, f"inputs of {loader.module}")[loader.group.rank]
    return GatheringLinear(loader, (weight.take_columns(columns), own_bias), own, lora)


def down_projection(loader: Loader, inputs: int, outputs: int, bias: bool = False) -> tuple[Linear, Features]:
    """A `row_parallel` whose inputs may be any, in any order, as an MLP's may. Also returns those that it chose."""
    weight = loader.matrix((outputs, inputs))
    columns = split_inputs(weight, loader.group.size, "MLP features")[loader.group.rank]
    weight, own = take_inputs(weight, columns, loader.module)
    lora = lora_for(inputs, own, (loader, outputs, range(outputs)))
    return Linear(loader.backend, [(weight, _bias_of_rank(loader, outputs, bias))], lora), own


def lora_for(inputs: int, own_inputs: Features, *projections: Columns) -> Lora | None:
    """Room for adapters, if the engine takes any. Like the product, theirs is linear, so ranks' shares add up."""
    if (slots := projections[0][0].lora) is None:
        return None
    device, targets = slots.backend.device, []
    columns = torch.arange(inputs, device=device)[as_index(own_inputs)]
    for loader, outputs, own in projections:
        rows, total = loader.stored_outputs(outputs)
        targets.append(Target(loader.module, (total, inputs), rows.to(device)[as_index(own)], columns))
    return Lora(slots, targets)


def read_columns(inputs: int, projection: Columns, bias: bool) -> Projection:
    loader, outputs, own = projection
    rows = as_index(own)
    return loader.matrix((outputs, inputs))[rows], loader.tensor("bias", outputs)[rows] if bias else None


def _bias_of_rank(loader: Loader, outputs: int, bias: bool) -> Tensor | None:
    whole = loader.tensor("bias", outputs) if bias else None
    return whole if loader.group.rank == 0 else None


def _pack_fused(backend: Backend, projections: list[Projection]) -> Matrix:
    biases = [bias for _, bias in projections if bias is not None]
    return backend.pack_fused([weight for weight, _ in projections], torch.cat(biases) if biases else None)


def _side_by_side(*parts: Tensor) -> Tensor:
    return torch.cat(parts, dim=1)
