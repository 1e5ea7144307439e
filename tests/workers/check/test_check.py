import re
import subprocess
from functools import partialmethod
from pathlib import Path

import pytest

from tailrace.workers.check.parsers import check_parser
from tests.servers import TAILRACE
from tests.workers.check import faulty
from tests.workers.parsers.reading import named, readers
from tests.workers.protocols.cases import ROOT

HERE = Path(__file__).parent
STUCK = """
import asyncio, os
from tailrace import Formatter
from tailrace.lmi import TextGenerationOutput, output_formatter

class Spins(Formatter):
    name = "spins"
    def format(self, delta):
        while len(delta.token_ids) > 1:
            pass
        return delta.text

class Waits(Formatter):
    name = "waits"
    async def format(self, delta):
        await asyncio.Event().wait()

class Exits(Formatter):
    name = "exits"
    def format(self, delta):
        os._exit(0)

@output_formatter
def never_last(output: TextGenerationOutput):
    return "whole" if output.sequences[0].get_next_token()[1] is True else ""
"""


def check(*arguments):
    done = subprocess.run([TAILRACE, "check", *map(str, arguments)], capture_output=True, text=True, timeout=200)
    return done.returncode, done.stdout, done.stderr


def test_sound_plugins_pass_whatever_their_framing():
    code, out, err = check(HERE / "sound.py")
    assert (code, err) == (0, ""), out
    assert out.endswith("11 of 11 passed\n") and out.count("neither text nor token ids") == 1


def test_each_fault_is_named_with_its_first_place():
    code, out, _ = check(HERE / "faulty.py")
    assert code == 1 and not re.search("^ok", out, re.MULTILINE), out
    for plugin in (each for each in vars(faulty).values() if hasattr(each, "verdict")):
        assert re.search(f"^FAIL .* {plugin.name} .*{plugin.verdict}", out, re.MULTILINE), (plugin.name, out)
    assert "in the steps ['walnutbadger', ' ', 'cobalt'" in out and "(token,) = delta.tokens" in out
    shown = re.search(r"\nFAIL .*?```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL)[0]
    assert all(piece in out for piece in re.split(r"\.\.\.|\n", shown.strip("`")))


def test_code_that_never_returns_or_exits_is_reported_and_the_rest_is_still_checked(tmp_path):
    (tmp_path / "stuck.py").write_text(STUCK.partition("@output_formatter")[0])
    code, out, err = check(tmp_path / "stuck.py", "--timeout", 0.7)
    assert code == 1 and re.search(r"stuck.py., line \d+ in format", err)
    assert "spins never finishes" in out and "waits never finishes" in out and "exits ends its process" in out


def test_the_examples_pass_beside_an_lmi_function_that_never_writes(tmp_path):
    names = {"sse_formatter": "Events", "reasoning_parser": "Plan", "fastdeploy_processor": "Discreet"}
    names["lmi_model"] = "read_question, write_token"
    source = f"import sys; sys.path.append({str(ROOT / 'examples')!r})\n"
    source += "".join(f"from {module} import {members}\n" for module, members in names.items())
    source += "from tailrace.lmi import *\n@output_formatter" + STUCK.partition("@output_formatter")[2]
    (tmp_path / "all.py").write_text(source)
    code, out, _ = check(tmp_path / "all.py", "--body", '{"question": "Why?"}')
    assert code == 1 and "never_last never finishes" in out and out.endswith("4 of 5 passed\n"), out


@pytest.mark.parametrize(("kind", "name"), [("reasoning", "think"), ("tool", "hermes"), ("tool", "mistral")])
def test_our_own_parsers_pass(kind, name):
    dialect = named(name, kind)
    [new] = readers(dialect) if kind == "tool" else readers(None, name)

    class Ours(new.func):
        markers = dialect.markers(kind)
        __init__ = partialmethod(new.func.__init__, *new.args)

    assert "found nothing" not in check_parser(Ours, [], lambda case: None)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["missing.py"], "no such Python file"), (["json"], "defines no formatter"), (["x", "--body", "["], "--body")],
)
def test_bad_arguments_get_one_clear_line(arguments, cause):
    code, out, err = check(*arguments)
    assert code == 1 and not out and cause in err and len(err.splitlines()) == 1
