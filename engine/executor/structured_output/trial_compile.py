"""A new grammar is first compiled in a process of its own, since a thread can be neither stopped nor saved from a
stack overflow. Only a grammar that comes through quickly is compiled in the rank.
"""

import resource
import signal
import subprocess
import sys
import threading

from llguidance import GrammarFormat, LLMatcher, grammar_from

_CPU_SECONDS = 3
_MEMORY_BYTES = 2 * 2**30
_STACK_BYTES = 2**20  # less than any thread of the rank has
_INVALID = 3


def try_out(form: GrammarFormat, text: str) -> str:
    """The grammar in llguidance's own form. A ValueError says that it can't be read, or is too much to compile."""
    trial = subprocess.run([sys.executable, "-P", "-m", __name__, form], input=text.encode(), capture_output=True)
    if trial.returncode == 0:
        return trial.stdout.decode()
    if trial.returncode == _INVALID:
        raise ValueError(trial.stdout.decode())
    if trial.returncode in (-signal.SIGXCPU, -signal.SIGKILL):
        raise ValueError(f"it is too complex: compiling it takes over {_CPU_SECONDS} s")
    if trial.returncode < 0:
        raise ValueError("it is too complex: its rules are nested too deeply, or need too much memory")
    raise RuntimeError(f"a grammar could not be tried out: {trial.stderr.decode(errors='replace')[-500:]}")


def _main(form: GrammarFormat) -> int:
    for kind, most in (("CPU", _CPU_SECONDS), ("AS", _MEMORY_BYTES), ("CORE", 0)):
        limit = getattr(resource, f"RLIMIT_{kind}")
        if not 0 <= resource.getrlimit(limit)[1] <= most:
            resource.setrlimit(limit, (most, most))
    try:
        source = grammar_from(form, sys.stdin.buffer.read().decode())
    except ValueError as error:
        sys.stdout.buffer.write(str(error).encode())
        return _INVALID
    threading.stack_size(_STACK_BYTES)
    compiling = threading.Thread(target=LLMatcher.validate_grammar, args=[source])  # the rank will name other faults
    compiling.start()
    compiling.join()
    sys.stdout.buffer.write(source.encode())
    return 0


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1]))  # type: ignore[arg-type]
