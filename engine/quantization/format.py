"""The one way in which a matrix gets out of a checkpoint.

A matrix's own tensors say whether it is quantized, and by which of the config's schemes. The config's lists of targets
and exceptions are no safe guide, since they keep the names that modules had in the tool that wrote them. They serve
dummy loads, which have no tensors.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import msgspec

from tailrace.engine.kernels.quantized import QuantizedWeight, Weight
from tailrace.engine.quantization.scheme import Scheme
from tailrace.engine.quantization.stored import StoredMatrix
from tailrace.engine.weights import RandomWeights

# No back end uses a fixed scale for activations: they stay wider, or get a scale for each token as they come.
UNUSED_PARTS = ("input_scale", "input_zero_point", "input_global_scale", "activation_scale", "weight_shape")
_WRAPPERS = re.compile(r"^(model\.|language_model\.)*")


class Rule(NamedTuple):
    """The modules in whose name a regex is found use this scheme, or none."""

    modules: str
    scheme: Scheme | None


class CacheScheme(msgspec.Struct):
    """The `kv_cache_scheme` of a config. `layers/cache_scales.py` reads the scales that come with it."""

    type: Literal["float"]
    num_bits: Literal[8]


class CheckpointFormat:
    """The schemes that a config allows. Of its `rules`, the first that matches a module counts."""

    def __init__(self, rules: Sequence[Rule] = (), reorders_inputs: bool = False) -> None:
        self.reorders_inputs = reorders_inputs  # its matrices may have an `order`
        self._rules = [(re.compile(rule.modules), rule.scheme) for rule in rules]
        self._schemes = list(dict.fromkeys(rule.scheme for rule in rules if rule.scheme))

    def read(self, stored: StoredMatrix, shape: tuple[int, int]) -> Weight:
        """The whole `[outputs, inputs]` matrix. As far as the scheme allows, it is made of views of the file."""
        weight = self.read_quantized(stored, shape)
        return stored.read_floats(shape) if weight is None else weight

    def read_quantized(self, stored: StoredMatrix, shape: tuple[int, int]) -> QuantizedWeight | None:
        if not self.is_quantized(stored):
            return None
        if isinstance(stored.weights, RandomWeights):
            scheme = self._declared(stored.module)
            assert scheme
            return scheme.dummy(stored.weights, stored.module, shape)
        found = [(*scheme.find(stored, shape), scheme) for scheme in self._schemes]
        tensors, fault, scheme = max(found, key=lambda each: (each[1] is None, len(each[0])))
        if fault:
            raise ValueError(fault)
        stored.mark_read(*tensors, *UNUSED_PARTS)
        if stored.has("bias") and not stored.view("bias").any():  # AutoGPTQ gives every matrix a bias
            stored.mark_read("bias")
        try:
            return scheme.decode(tensors, shape[1])
        except ValueError as error:
            raise ValueError(f"{stored.module} is not supported: {error}") from None

    def is_quantized(self, stored: StoredMatrix) -> bool:
        if isinstance(stored.weights, RandomWeights):
            return self._declared(stored.module) is not None
        return any(stored.has(scheme.codes) for scheme in self._schemes) and not stored.has_floats()

    def _declared(self, module: str) -> Scheme | None:
        """Tools leave embeddings alone, and nearly always the head."""
        matches = (scheme for modules, scheme in self._rules if modules.search(module))
        return next(matches, None) if re.search(r"\.\d+\.", module) else None


def named(name: str) -> str:
    """A regex for a module and all within it. `name` may have wildcards, and may be only the end of a module's."""
    return rf"(^|\.){re.escape(_WRAPPERS.sub('', name))}(\.|$)".replace(r"\*", ".*")


def all_but(ignored: Iterable[str] | None, *schemes: Scheme) -> CheckpointFormat:
    return CheckpointFormat([*(Rule(named(name), None) for name in ignored or ()), *(Rule("", s) for s in schemes)])
