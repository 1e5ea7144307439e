"""Rewrites a tiny checkpoint in a format, beside a copy with the very weights that the codes stand for."""

import re
import shutil
import zlib

import torch

from tailrace.engine.kernels.caches import FP8
from tailrace.engine.kernels.quantized import E2M1
from tests.engine.models import rig

GROUP = 16
NOT_LINEAR = re.compile(r"embed|lm_head|conv|\.(gate|router|router\.layer|router\.proj|shared_expert_gate)\.weight")


def _spread(scales, rows, columns, shape):
    return scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: shape[0], : shape[1]]


def _words(nibbles, order=range(8)):
    padded = torch.nn.functional.pad(nibbles.long(), (0, -nibbles.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return (padded[..., list(order)] << torch.arange(0, 32, 4)).sum(-1).int()


def fp8_block(outputs, inputs):
    codes = (120 * torch.randn(outputs, inputs)).clamp(-448, 448).to(FP8)
    scales = (1 + torch.rand(-(-outputs // 8), -(-inputs // GROUP))) / 2000
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * _spread(scales, 8, GROUP, codes.shape)


def fp8_channel(outputs, inputs):
    codes, scales = (120 * torch.randn(outputs, inputs)).clamp(-448, 448).to(FP8), (1 + torch.rand(outputs, 1)) / 2000
    return {"weight": codes, "weight_scale": scales, "input_scale": torch.ones(1)}, codes.float() * scales


def gptq_desc_act(outputs, inputs):
    groups, shape = torch.randperm(inputs) // GROUP, (outputs, -(-inputs // GROUP))
    codes, zeros = torch.randint(16, (outputs, inputs)), torch.randint(6, 10, shape)
    scales = ((1 + torch.rand(shape)) / 70).half()
    parts = {"qweight": _words(codes).T, "qzeros": _words(zeros.T - 1), "scales": scales.T, "g_idx": groups.int()}
    return parts, (codes - zeros[:, groups]) * scales.float()[:, groups]


def mxfp4(outputs, inputs):
    codes, exponents = torch.randint(16, (outputs, inputs)), torch.randint(-6, -3, (outputs, inputs // 32))
    pairs = (codes[:, ::2] | codes[:, 1::2] << 4).byte().unflatten(1, (-1, 16))
    exact = torch.tensor(E2M1)[codes] * _spread(2.0**exponents, 1, 32, codes.shape)
    return {"blocks": pairs, "scales": (exponents + 127).byte()}, exact


CONFIGS = {
    fp8_block: {"quant_method": "fp8", "weight_block_size": [8, GROUP]},
    fp8_channel: {"quant_method": "fp8", "activation_scheme": "static"},
    gptq_desc_act: {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False, "desc_act": True},
    mxfp4: {"quant_method": "mxfp4"},
}


def quantize(folder, write, spared=NOT_LINEAR):
    """Returns the folder of the copy. MXFP4 takes gpt-oss's stacked experts, and the others every linear layer."""
    exact_folder, exact = shutil.copytree(folder, folder.with_name(f"{folder.name}-exact")), {}

    def convert(tensors):
        for name, tensor in list(tensors.items()):
            torch.manual_seed(zlib.crc32(name.encode()))
            if write is mxfp4 and name.endswith("_proj"):
                count, inputs, outputs = tensors.pop(name).shape
                parts, weight = write(count * outputs, inputs)
                exact[name] = weight.unflatten(0, (count, -1)).mT.contiguous()
                tensors |= {f"{name}_{part}": value.unflatten(0, (count, -1)) for part, value in parts.items()}
            elif write is not mxfp4 and tensor.ndim == 2 and name.endswith(".weight") and not spared.search(name):
                parts, exact[name] = write(*tensors.pop(name).shape)
                tensors |= {name.removesuffix("weight") + part: value.contiguous() for part, value in parts.items()}
        return tensors

    rig.edit_tensors(folder, convert)
    rig.edit_tensors(exact_folder, lambda tensors: tensors | exact)
    rig.edit_config(folder, quantization_config=CONFIGS[write])
    assert exact
    return exact_folder
