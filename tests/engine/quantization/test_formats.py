"""Checkpoints as the formats' own libraries write them, and what is refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tailrace.engine.quantization import quantization_at_load, select_format
from tests.engine.kernels.cases import relative_error
from tests.engine.models import rig
from tests.engine.quantization.write_samples import SAMPLES, TOKENS, WRITERS

every_sample = pytest.mark.parametrize("sample", WRITERS)


def logits(folder, backend=rig.PLAIN, size=1):
    shares = rig.on_ranks(size, lambda group: rig.paged_logits(rig.load(folder, backend, group), TOKENS))
    return torch.cat(shares, dim=1)


def error(found, sample):
    return relative_error(found, load_file(SAMPLES / sample / "expected.safetensors")["logits"])


def copy_of(sample, tmp_path):
    return shutil.copytree(SAMPLES / sample, tmp_path / sample)


@every_sample
def test_a_sample_gives_the_logits_of_its_library(sample, cpu):
    """The libraries round the weights that they stand for to 16 bits."""
    for size in (1, 2):
        assert error(logits(SAMPLES / sample, size=size), sample) < 0.01
    assert error(logits(SAMPLES / sample, cpu), sample) < 0.04


@every_sample
def test_a_dummy_load_holds_as_many_bytes_as_the_real_one(sample, cpu, monkeypatch):
    sizes, pack = [], cpu._packer.pack

    def pack_and_count(*arguments, **options):
        matrix = pack(*arguments, **options)
        sizes.append(matrix.memory["words"].nbytes)
        return matrix

    monkeypatch.setattr(cpu._packer, "pack", pack_and_count)
    rig.load(SAMPLES / sample, cpu)
    real, sizes[:] = sizes[:], []
    assert rig.paged_logits(rig.load(SAMPLES / sample, cpu, dummy=True), TOKENS).isfinite().all()
    assert sizes == real


def test_older_tools_keep_their_config_in_a_file_of_its_own(tmp_path):
    for sample, name in (("gptq", "quantize_config.json"), ("modelopt-nvfp4", None)):
        folder = copy_of(sample, tmp_path)
        if name:
            settings = json.loads((folder / "config.json").read_text())["quantization_config"]
            (folder / name).write_text(json.dumps({key: settings[key] for key in ("bits", "group_size", "sym")}))
        rig.edit_config(folder, without=["quantization_config"])
        assert error(logits(folder), sample) < 0.01


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes are not supported"),
        ({"quant_method": "gptq", "bits": 3}, "variant of gptq.*bits"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 24}, "24 is not a multiple of 16"),
        ({"quant_method": "gptq", "bits": 8, "sym": False}, "asymmetric"),
        ({"quant_method": "gptq", "bits": 4, "is_marlin_format": True}, "is_marlin_format"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (
            {"quant_method": "compressed-tensors", "format": "marlin-24", "config_groups": {"a": {"weights": {}}}},
            "marlin-24",
        ),
    ],
)
def test_an_unknown_variant_is_refused_by_name(settings, words):
    with pytest.raises(ValueError, match=words):
        select_format(settings)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors, name: tensors.pop(f"{name}.scales"), "no tensor .*o_proj.scales"),
        (lambda tensors, name: tensors.update({f"{name}.scales": torch.ones(3, 64)}), "o_proj.scales has shape"),
        (lambda tensors, name: tensors[f"{name}.g_idx"].zero_(), "g_idx does not put 32 inputs"),
        (lambda tensors, name: tensors.update({f"{name}.pre_quant_scale": torch.ones(64)}), "pre_quant_scale"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_refused(tmp_path, change, words):
    def changed(tensors):
        change(tensors, "model.layers.0.self_attn.o_proj")
        return tensors

    rig.edit_tensors(folder := copy_of("gptq", tmp_path), changed)
    with pytest.raises(ValueError, match=words):
        rig.load(folder)


def test_codes_without_a_config_are_never_taken_for_weights(tmp_path):
    rig.edit_config(folder := copy_of("compressed-fp8-block", tmp_path), without=["quantization_config"])
    with pytest.raises(ValueError, match="no quantization config accounts"):
        rig.load(folder)


def test_the_flag_quantizes_an_ordinary_checkpoint_or_confirms_a_quantized_one():
    assert quantization_at_load("int4", {}) == "int4"
    for asked, method in ((None, "awq"), ("awq", "awq"), ("fp8", "fp8"), ("fp8", "fbgemm_fp8")):
        assert quantization_at_load(asked, {"quant_method": method}) is None
    with pytest.raises(ValueError, match="this one is not quantized"):
        quantization_at_load("awq", {})
    for asked in ("int4", "fp8", "gptq"):
        with pytest.raises(ValueError, match="already quantized, by awq"):
            quantization_at_load(asked, {"quant_method": "awq"})
