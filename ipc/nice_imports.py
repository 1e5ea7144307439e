"""`python -m tailrace.ipc.nice_imports PACKAGE` runs a child, whose imports give way to those of the fork server.

A launch lasts as long as the fork server imports, which on few cores it would do at a fraction of its speed beside the
other children. A process cannot take its priority back, but on Linux each thread has its own, so a thread imports.
"""

import importlib
import os
import runpy
import sys
import threading
from contextlib import suppress

_NICENESS = 7  # a fifth of the usual share, for a fifth of the work or less: even on a busy machine it is not the last


def _import(module: str) -> None:
    with suppress(Exception):  # the main thread meets the same fault, and reports it
        os.nice(_NICENESS)
        importlib.import_module(module)
        del sys.modules[module]  # it is run next, under another name


if __name__ == "__main__":
    package = sys.argv.pop()
    importer = threading.Thread(target=_import, args=[f"{package}.__main__"])
    importer.start()
    importer.join()
    runpy.run_module(package, run_name="__main__", alter_sys=True)
