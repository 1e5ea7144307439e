"""The walk-throughs of docs/contributing.md, followed to the letter, and the layout that it describes."""

import re
import subprocess
import sys
from types import ModuleType

from tailrace.engine.models.registry import FAMILIES, Family
from tailrace.ipc.routes import ROUTES, Route
from tests.engine.models import rig
from tests.rig import Rig
from tests.test_docs import FENCE, ROOT


def follow(heading, module_name, table, monkeypatch):
    """Adds the section's file as that module, and its line to the table."""
    section = (ROOT / "docs/contributing.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    monkeypatch.setitem(sys.modules, module_name, module := ModuleType(module_name))
    exec(FENCE.search(section)[2], vars(module))
    [(key, row)] = eval(
        "{" + re.search(r' is `(".*?\))`', section)[1] + "}", {"Family": Family, "Route": Route}
    ).items()
    monkeypatch.setitem(table, key, row)


def test_a_family_is_one_file_and_one_line(tmp_path, monkeypatch):
    follow("Adding a family", "tailrace.engine.models.smollm3", FAMILIES, monkeypatch)
    reference = rig.save_tiny(tmp_path, "smollm3", no_rope_layers=[1, 0])
    rig.assert_close(rig.sharded_logits(tmp_path, 2), rig.reference_logits(reference))


def test_a_route_is_one_file_and_one_line(monkeypatch):
    follow("Adding a route", "tailrace.workers.protocols.native.count", ROUTES, monkeypatch)
    engine = Rig()
    expected = engine.ask("/tokenize", {"prompt": "One, two"}).json()["count"]
    assert engine.ask("/count", {"text": "One, two"}).json() == {"tokens": expected}


def test_a_wheel_has_every_package_inside_tailrace():
    code = "import setuptools; setuptools.setup = lambda packages, **_: print(*packages); exec(open('setup.py').read())"
    packages = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    inner = [path.parent for top in ("engine", "ipc", "workers") for path in (ROOT / top).rglob("__init__.py")]
    assert {package.split(".")[0] for package in packages} == {"tailrace"}
    assert {".".join(["tailrace", *folder.relative_to(ROOT).parts]) for folder in inner} <= set(packages)
