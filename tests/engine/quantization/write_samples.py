"""Rewrites `samples/`: a tiny Llama as each format's own library exports it, with the logits of that library's weights.

Those libraries are too heavy for the test environment. With compressed-tensors 0.21, auto-round 0.16 and
nvidia-modelopt 0.49 installed:

    python -m tests.engine.quantization.write_samples
"""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.engine.models import rig

SAMPLES = Path(__file__).with_name("samples")
SIZES = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
TOKENS = [[3, 30, 7, 7, 12, 1, 25, 18]]
KEPT = ("config.json", "hf_quant_config.json", "model.safetensors")


def by_auto_round(source, folder, layout, **settings):
    """Returns the weights that the export stands for."""
    from auto_round import AutoRound

    tokenizer = transformers.AutoTokenizer.from_pretrained(rig.hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct"))
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float16)
    tool = AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, group_size=32, device_map="cpu", **settings)
    model, _ = tool.quantize()
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    tool.save_quantized(str(folder), format=layout)
    return weights


def by_modelopt(source, folder, recipe):
    from modelopt.torch import export, quantization
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    quantization.quantize(model, getattr(quantization, recipe), lambda model: model(torch.tensor(TOKENS)))
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    projections = {name: module for name, module in model.named_modules() if name.endswith("_proj")}
    with pytest.MonkeyPatch.context() as patch:
        if "NVFP4" in recipe:  # it rounds to NVFP4 on a CPU only to export, and not in the pass that goes before that
            patch.setattr(quantization.nn.TensorQuantizer, "_fake_quantize", lambda _, values: values)
        weights |= {f"{name}.weight": each.weight_quantizer(each.weight.float()) for name, each in projections.items()}
        export.export_hf_checkpoint(model, export_dir=folder)
    if "NVFP4" in recipe:
        for name, each in projections.items():
            codes = NVFP4QTensor(torch.Size([len(each.weight), 2 * each.weight.shape[1]]), torch.float32, each.weight)
            scales = {"scale": each.weight_scale, "double_scale": each.weight_scale_2, "block_sizes": {-1: 16}}
            weights[f"{name}.weight"] = codes.dequantize(**scales)
    return weights


def by_compressed_tensors(source, folder, preset, **changes):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = numbers = scheme.weights.model_copy(update=changes)
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            weight, (rows, groups) = module.weight.data, module.weight_scale.view(len(module.weight_scale), -1).shape
            tiles, overall = weight.view(rows, len(weight) // rows, groups, -1), None
            if hasattr(module, "weight_global_scale"):
                module.weight_global_scale.data = overall = generate_gparam(weight.min(), weight.max())
            scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), numbers, overall)
            module.weight_scale.data.copy_(scale.view(module.weight_scale.shape))
            module.weight_zero_point.data.copy_(zero.view(module.weight_scale.shape))
            for part, parameter in module.named_parameters():
                if part.startswith("input_"):
                    parameter.data.fill_("scale" in part)
            parts = module.weight_scale, module.weight_zero_point
            codes = quantization.quantize(weight, *parts, numbers, global_scale=overall)
            exact = parts[0].float(), parts[1]
            weights[f"{name}.weight"] = quantization.dequantize(codes.float(), *exact, numbers, global_scale=overall)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return weights


WRITERS = {
    "compressed-fp8-tensor": partial(by_compressed_tensors, preset="FP8"),
    "compressed-fp8-block": partial(by_compressed_tensors, preset="FP8_BLOCK", block_structure=[16, 32]),
    "compressed-int8": partial(by_compressed_tensors, preset="W8A8"),
    "compressed-int4": partial(by_compressed_tensors, preset="W4A16", group_size=32),
    "compressed-int4-zeros": partial(by_compressed_tensors, preset="W4A16_ASYM", group_size=32),
    "compressed-nvfp4": partial(by_compressed_tensors, preset="NVFP4"),
    "compressed-mxfp4": partial(by_compressed_tensors, preset="MXFP4A16"),
    "gptq": partial(by_auto_round, layout="auto_gptq", bits=4, sym=True),
    "gptq-zeros": partial(by_auto_round, layout="auto_gptq", bits=4, sym=False),
    "gptq-int8": partial(by_auto_round, layout="auto_gptq", bits=8, sym=True),
    "awq": partial(by_auto_round, layout="auto_awq", bits=4, sym=False),
    "modelopt-fp8": partial(by_modelopt, recipe="FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": partial(by_modelopt, recipe="NVFP4_DEFAULT_CFG"),
}

if __name__ == "__main__":
    for sample, write in WRITERS.items():
        with tempfile.TemporaryDirectory() as scratch:
            reference = rig.save_tiny(Path(scratch, "source"), "llama", **SIZES)
            weights = write(Path(scratch, "source"), Path(scratch, "export"))
            reference.load_state_dict({name: weights[name] for name in reference.state_dict()})
            (SAMPLES / sample).mkdir(parents=True, exist_ok=True)
            for path in Path(scratch, "export").rglob("*"):
                if path.name in KEPT:
                    shutil.copy(path, SAMPLES / sample)
            save_file({"logits": rig.reference_logits(reference, TOKENS)}, SAMPLES / sample / "expected.safetensors")
