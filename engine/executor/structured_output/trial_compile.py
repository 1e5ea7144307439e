"""A new grammar is first compiled in a process of its own, since a thread can be neither stopped nor saved from a
stack overflow. Only a grammar that comes through quickly is compiled in the rank.
"""

import json
import re
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from llguidance import GrammarFormat, LLMatcher, grammar_from

from tailrace.engine.executor.structured_output.schemas import make_enforceable

_CPU_SECONDS = 3
_MEMORY_BYTES = 2 * 2**30
_STACK_BYTES = 2**20  # less than any thread of the rank has
_INVALID = 3
_MARKED_START = re.compile(r"^([ \t]*)[?!]+(?=start\s*:)", re.MULTILINE)
# Lark's strings, comments and expressions are matched too, so that the search steps over them.
_JSON_IN_LARK = re.compile(r'"(?:\\.|[^"\\])*"|(?://|#).*|/(?:\\.|[^/\\])+/|(%json\s*)(?=\{)')


def try_out(form: GrammarFormat, text: str, strict_schemas: Sequence[str] = ()) -> tuple[str, list[str]]:
    """The grammar in llguidance's own form, and what its JSON schemas ask that it does not enforce.

    A ValueError says that it can't be read, is too much to compile, or falls short of one of `strict_schemas`.
    """
    asked = json.dumps([form, text, strict_schemas]).encode()
    trial = subprocess.run([sys.executable, "-P", "-m", __name__], input=asked, capture_output=True)
    if trial.returncode == 0:
        source, notes = json.loads(trial.stdout)
        return source, notes
    if trial.returncode == _INVALID:
        raise ValueError(trial.stdout.decode())
    if trial.returncode in (-signal.SIGXCPU, -signal.SIGKILL):
        raise ValueError(f"it is too complex: compiling it takes over {_CPU_SECONDS} s")
    if trial.returncode < 0:
        raise ValueError("it is too complex: its rules are nested too deeply, or need too much memory")
    raise RuntimeError(f"a grammar could not be tried out: {trial.stderr.decode(errors='replace')[-500:]}")


def compile_here(form: GrammarFormat, text: str, strict_schemas: Sequence[str] = ()) -> tuple[str, list[str]]:
    """What `try_out` does in the other process. The rank will name the faults that llguidance finds."""
    if form == "grammar":  # llguidance takes a Lark grammar for GBNF if its first rule is `?start`
        text = _MARKED_START.sub(r"\1", text)
    source = grammar_from(form, text)
    if form in ("llguidance", "json_schema"):  # llguidance's wrapper around a JSON schema
        wrapped = json.loads(source)
        notes = make_enforceable(wrapped["grammars"][0]["json_schema"])
        source = json.dumps(wrapped)
    else:
        source, notes = _with_enforceable_schemas(source)
    is_error, warnings = LLMatcher.validate_grammar_with_warnings(source)
    notes += [] if is_error else map(_reworded, warnings)
    for schema in strict_schemas if notes else ():
        if unenforced := compile_here("json_schema", schema)[1]:
            raise ValueError(f"it is strict, and this cannot be enforced: {'; '.join(unenforced)}")
    return source, list(dict.fromkeys(notes))


def _with_enforceable_schemas(lark: str) -> tuple[str, list[str]]:
    pieces, notes, copied, position = [], [], 0, 0
    while found := _JSON_IN_LARK.search(lark, position):
        position = found.end()
        if found[1]:
            schema, position = json.JSONDecoder().raw_decode(lark, position)
            notes += make_enforceable(schema)
            pieces += [lark[copied : found.end()], json.dumps(schema)]
            copied = position
    return "".join([*pieces, lark[copied:]]), notes


def _reworded(warning: str) -> str:
    """llguidance's two usual warnings, as the names of what is not enforced."""
    return "oneOf, whose branches may overlap" if "oneOf" in warning else warning.removeprefix("Unimplemented keys: ")


def _main() -> int:
    for kind, most in (("CPU", _CPU_SECONDS), ("AS", _MEMORY_BYTES), ("CORE", 0)):
        limit = getattr(resource, f"RLIMIT_{kind}")
        if not 0 <= resource.getrlimit(limit)[1] <= most:
            resource.setrlimit(limit, (most, most))
    threading.stack_size(_STACK_BYTES)
    try:
        json.dump(ThreadPoolExecutor(1).submit(compile_here, *json.load(sys.stdin)).result(), sys.stdout)
    except (ValueError, RecursionError) as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        return _INVALID
    return 0


if __name__ == "__main__":
    sys.exit(_main())
