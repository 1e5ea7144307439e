"""`quant_method: compressed-tensors`, as llm-compressor writes it: groups of modules, each with a scheme."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import torch
from torch import Tensor

from tailrace.engine.kernels.caches import FP8
from tailrace.engine.kernels.quantized import QuantizedWeight
from tailrace.engine.quantization import mxfp4, nvfp4
from tailrace.engine.quantization.format import CacheScheme, CheckpointFormat, Rule, named
from tailrace.engine.quantization.integers import WORD, PackedIntegers
from tailrace.engine.quantization.scaled import BY_CHANNEL, BY_TENSOR, Block, ScaledBytes
from tailrace.engine.quantization.scheme import SCALES, WHOLE_ROW, Bits, GroupSize, Part, Scheme, as_bytes, grouping

A_BYTE_EACH = ("float-quantized", "int-quantized", "naive-quantized")


class Numbers(msgspec.Struct):
    """How a group's weights are quantized: `QuantizationArgs`, in the format's own library."""

    num_bits: Bits = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block", "tensor_group"] | None = None
    group_size: GroupSize | None = None
    block_structure: Block | None = None
    actorder: str | bool | None = None

    @property
    def block(self) -> Block:
        if self.strategy == "block" and self.block_structure:
            return self.block_structure
        if self.strategy == "channel":
            return BY_CHANNEL
        return (1, self.group_size) if self.group_size else BY_TENSOR


class Group(msgspec.Struct):
    targets: list[str] = []
    weights: Numbers | None = None
    format: str | None = None


class Sparsity(msgspec.Struct):
    format: Literal["dense"] = "dense"


class Target(msgspec.Struct):
    location: Literal["weight_input", "weight_output"]  # those are already in the weights; others rotate activations


class Transform(msgspec.Struct):
    apply: list[Target] = []


class Transforms(msgspec.Struct):
    config_groups: dict[str, Transform] = {}


class Config(msgspec.Struct):
    format: str = "dense"
    config_groups: dict[str, Group] | None = None
    ignore: list[str] | None = None
    kv_cache_scheme: CacheScheme | None = None
    sparsity_config: Sparsity | None = None
    transform_config: Transforms | None = None


@dataclass(frozen=True)
class PackQuantized(PackedIntegers):
    """Codes are packed along the inputs, and zeros along the outputs."""

    def parts(self, outputs: int, inputs: int) -> dict[str, Part]:
        groups = grouping(self.group_size, inputs)[1]
        parts = {
            "weight_packed": Part((outputs, self.num_words(inputs)), WORD, dummy=None),
            "weight_scale": Part((outputs, groups), SCALES),
            "weight_g_idx": Part((inputs,), (torch.int32, torch.int64), is_optional=True),
        }
        zeros = Part((self.num_words(outputs), groups), WORD, dummy=0x88888888)
        return parts if self.is_symmetric else parts | {"weight_zero_point": zeros}

    def decode(self, tensors: dict[str, Tensor], inputs: int) -> QuantizedWeight:
        scales = tensors["weight_scale"]
        zeros = None if self.is_symmetric else self.unpack(tensors["weight_zero_point"].T).T[: len(scales)]
        return self.weight(as_bytes(tensors["weight_packed"]), scales, zeros, inputs, tensors.get("weight_g_idx"))


def parse(settings: dict[str, Any]) -> CheckpointFormat:
    config = msgspec.convert(settings, Config)
    groups = (config.config_groups or {}).values()
    rules = [
        Rule(_modules(target), _scheme(group.format or config.format, group.weights))
        for group in groups
        if group.weights
        for target in group.targets or ["Linear"]
    ]
    rules.sort(key=lambda rule: not rule.modules)  # a name goes before a class
    reorders = any(group.weights and group.weights.actorder in (True, "group", "dynamic") for group in groups)
    return CheckpointFormat([*(Rule(_modules(target), None) for target in config.ignore or ()), *rules], reorders)


def _modules(target: str) -> str:
    if target == "Linear":
        return ""
    return target.removeprefix("re:") if target.startswith("re:") else named(target)


def _scheme(layout: str, weights: Numbers) -> Scheme:
    kind, (rows, group_size) = (weights.type, weights.num_bits), weights.block
    if layout == "pack-quantized" and weights.type == "int" and rows == 1:
        return PackQuantized(weights.num_bits, group_size, weights.symmetric)
    if weights.symmetric:
        if layout in A_BYTE_EACH and weights.num_bits == 8:
            return ScaledBytes(FP8 if weights.type == "float" else torch.int8, weights.block)
        if (layout, kind, group_size) == ("nvfp4-pack-quantized", ("float", 4), nvfp4.GROUP_SIZE):
            return nvfp4.Nvfp4("weight_packed", "weight_global_scale", divides=True)
        if (layout, kind, group_size) == ("mxfp4-pack-quantized", ("float", 4), mxfp4.GROUP_SIZE):
            return mxfp4.Mxfp4("weight_packed", "weight_scale", is_blocked=False)
    symmetry = "symmetric" if weights.symmetric else "asymmetric"
    groups = "" if group_size == WHOLE_ROW else f" of {group_size}"
    numbers = f"{symmetry} {weights.type}{weights.num_bits} weights by {weights.strategy}{groups}"
    raise ValueError(f"format {layout} with {numbers}")
