import json

import pytest
import torch

from bench import gpu, servers
from bench.gpu_models import SHAPES, TINY
from bench.load import Workload
from tailrace.engine.models.registry import find_family

ON_A_CPU = ["--device", "cpu", "--backend", "auto", "--num-threads", "1"]


@pytest.mark.parametrize(("name", "published"), [("1B", 1_235_814_400), ("8B", 8_030_261_248 - 128256 * 4096)])
def test_the_shapes_have_the_published_numbers_of_parameters(name, published):
    assert SHAPES[name].bytes_per_token / 2 == pytest.approx(published, rel=1e-4)


def test_every_shape_is_written_as_a_native_family(tmp_path, monkeypatch):
    monkeypatch.setattr(type(TINY), "vocabulary", 256)
    gpu.main(["--write", str(tmp_path)])
    for name in SHAPES:
        raw = json.loads((tmp_path / name / "config.json").read_text())
        assert find_family(raw).code.Config.parse(raw).hidden_size == raw["hidden_size"]


def test_the_table_says_which_goals_are_met_and_who_is_faster():
    ours = [[1069.0], [1000.0], [1069.0], [1.0], [1.0], [5.0], [1.0], [1.0]]
    run = gpu.Run(ours, [[2 * figure] for [figure] in ours], 11, 8)
    lines = "\n".join(gpu.report("1B", run, 4.3e12, gpu.Run(ours, None, 11, 0))).splitlines()
    assert lines[2] == "| 1 stream, 32 in, 256 out | 1,069 | 1,069, met | 2,138, 0.50x | 1,069, 1.00x |"
    assert "15,500, missed" in lines[5]
    assert lines[7] == "| a prompt of 128: first token, ms | 5.0 | 5.6, met | 10.0, 2.00x | 5.0, 1.00x |"
    assert "reaches 61% of the bandwidth (goal: 60%)" in lines[-4] and "costs 6.9% over greedy, and 0.0%" in lines[-3]


@pytest.mark.parametrize(
    ("arguments", "message"), [([], "needs a CUDA GPU"), (["--against", "http://127.0.0.1:1"], "name that shape")]
)
def test_what_it_cannot_do_it_says(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        gpu.main(arguments)
    assert message in capsys.readouterr().err


def test_a_tiny_shape_on_a_cpu_fills_the_table_beside_another_server(monkeypatch, capsys, tmp_path):
    bandwidth = gpu.copy_bandwidth("cpu", 2**20)
    loads = [gpu.Load(Workload(each.workload.name, 2, 2, 4, 3), {}, each.fields) for each in gpu.LOADS]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "no GPU")
    monkeypatch.setattr(gpu, "copy_bandwidth", lambda device: bandwidth)
    monkeypatch.setattr(gpu, "LOADS", loads)
    monkeypatch.setattr(gpu, "SHAPES", {"tiny": TINY})
    gpu.main(["--write", str(tmp_path)])
    with servers.tailrace(str(tmp_path / "tiny"), "--served-model-name", "other", trace=[[[300]]]) as other:
        gpu.main(["--skip-tests", "--rounds", "1", "--against", other.url, *ON_A_CPU])
    printed = capsys.readouterr().out
    assert sum(line.count("x |") == 2 for line in printed.splitlines()) == len(loads)
    assert "0 of 8 answers changed their logprobs, and 0 with --batch-invariant" in printed
