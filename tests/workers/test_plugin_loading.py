import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from tailrace.workers.registry import load_plugins
from tests.rig import Rig
from tests.servers import SMALL, model_folder, serve
from tests.workers.protocols.cases import CHAT, MESSAGES, ROOT, SENTENCE, invoke, module_of, trace_of
from tests.workers.protocols.fastdeploy.test_adapter import gathered

SHOUT = """
from tailrace import Formatter

class Shout(Formatter):
    name = "shout"
    def format(self, delta):
        return delta.text.upper()
"""
PROCESSOR = """
from tailrace.fastdeploy import DataProcessor

class Mine(DataProcessor):
    pass

def load():
    return Mine
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    sys.modules.pop("theirs", None)


def install(source, group, target):
    Path("theirs.py").write_text(source)
    Path("theirs-1.dist-info").mkdir()
    Path("theirs-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: theirs\nVersion: 1\n")
    Path("theirs-1.dist-info/entry_points.txt").write_text(f"[{group}]\nmine = {target}\n")


@pytest.mark.parametrize("sources", [["theirs"], ["theirs.py"], ["theirs.py", "./theirs.py"]])
def test_a_file_or_a_module(sources):
    Path("theirs.py").write_text(SHOUT)
    assert list(load_plugins(sources).formatters) == ["shout"]


@pytest.mark.parametrize("target", ["theirs", "theirs:Shout"])
def test_an_entry_point(target):
    install(SHOUT, "tailrace.plugins", target)
    assert list(load_plugins([]).formatters) == list(load_plugins(["theirs"]).formatters) == ["shout"]


def test_fastdeploys_entry_point_counts_only_if_it_is_listed(monkeypatch):
    install(PROCESSOR, "fastdeploy.input_processor_plugins", "theirs:load")
    monkeypatch.setenv("FD_PLUGINS", "other")
    assert not load_plugins([]).processors
    monkeypatch.setenv("FD_PLUGINS", "other, mine")
    assert load_plugins([]).adopted["fastdeploy"]["adapter"].kind.__name__ == "Mine"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "no such Python file"),
        ("x = 1", "defines no formatter"),
        ("x = 1\nimport djl_python", r"djl_python.*line 2"),
        ("raise SystemExit(3)", "SystemExit"),
        (SHOUT + "class Again(Shout):\n    name = 'shout'", "'shout' is taken"),
    ],
)
def test_a_plugin_that_does_not_load_says_why(source, cause):
    if source is not None:
        Path("theirs.py").write_text(source)
    with pytest.raises(ValueError, match=cause):
        load_plugins(["theirs.py"])


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_examples_of_the_plugins_page():
    formatter, processor, parser = map(module_of, blocks("plugins.md", "python"))
    rig = Rig(trace_of("Dusk?\nAt dusk."), plugins=[formatter, processor, parser], reasoning_parser="first-line")
    assert invoke(rig, output_formatter="shout").data == b"DUSK?\nAT DUSK."
    assert gathered(rig, CHAT, True, seed=1) == [["At dusk.", "Dusk?", "", "stop"]]
    assert rig.ask(CHAT, {"messages": MESSAGES, "n": 5}).status == 400


def test_the_examples_of_the_lmi_page():
    iterator, payloads = map(module_of, blocks("lmi.md", "python"))
    assert json.loads(invoke(Rig(trace_of(), plugins=[iterator]), seed=1).data.splitlines()[-1])["last"] is True
    rig = Rig(trace_of(), plugins=[payloads], lmi_dialect="async")
    assert rig.ask("/invocations", {"question": "Why?"}).json() == {"answer": SENTENCE}


def test_the_example_of_the_fastdeploy_page():
    rig = Rig(trace_of(), plugins=[module_of(*blocks("fastdeploy.md", "python"))])
    assert gathered(rig, CHAT, True)[0][0] == gathered(rig, CHAT, False)[0][0] == SENTENCE.upper()


def test_a_real_server_loads_what_it_is_given_and_not_the_model_folders_code(folder):
    model = folder / "model"
    model.mkdir()
    for path in Path(model_folder(SMALL)).iterdir():
        (model / path.name).symlink_to(path)
    (model / "model.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    install(PROCESSOR, "tailrace.plugins", "theirs")
    Path("shout.py").write_text(SHOUT)
    flags = "--plugin", "shout.py", "--max-model-len", 64
    with serve(*flags, model=model, trace=trace_of(), env={"PYTHONPATH": str(folder)}) as server:
        [command] = [shlex.split(block.replace("\\\n", "")) for block in blocks("lmi.md", "sh") if "curl" in block]
        assert server.call("/invocations", json.loads(command[-1]))["generated_text"] == SENTENCE
        body = {"inputs": "Hi", "parameters": {"output_formatter": "shout"}, "stream": True}
        assert server.ask(f"/predictions/{model}", body) == (200, SENTENCE.upper().encode())
        assert server.ask("/invocations", {"inputs": ""})[0] == 424
        too_long = server.call("/v1/completions", {"prompt": "a " * 99})  # refused, but for the installed processor
        assert too_long["usage"]["prompt_tokens"] == 63
    assert not (folder / "ran").exists()
