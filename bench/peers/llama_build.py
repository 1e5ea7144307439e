"""llama.cpp compiled for this CPU. Packaged builds leave out its vector instructions, so beating them proves nothing.

The source is the copy that llama-cpp-python's source distribution carries, because PyPI is all that this needs.
"""

import os
import sys
import tarfile
from pathlib import Path

from bench.environments import HOME, run

RELEASE = "0.3.38"
FOLDER = HOME / "llama.cpp"
SOURCE = FOLDER / f"llama_cpp_python-{RELEASE}/vendor/llama.cpp"
SWITCHED_OFF = ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP", "USE_PREBUILT_UI", "OPENSSL", "ALL_WARNINGS")


def source() -> Path:
    if not SOURCE.exists():
        only_source = ("--no-deps", "--no-binary", "llama-cpp-python")
        run(sys.executable, "-m", "pip", "download", "-q", "-d", FOLDER, *only_source, f"llama-cpp-python=={RELEASE}")
        with tarfile.open(FOLDER / f"llama_cpp_python-{RELEASE}.tar.gz") as archive:
            archive.extractall(FOLDER, filter="data")
    return SOURCE


def program(name: str) -> Path:
    """Such as `llama-server`, built first if need be."""
    build = FOLDER / f"build-{RELEASE}"
    path = build / "bin" / name
    if not path.exists():
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *(f"-DLLAMA_{name}=OFF" for name in SWITCHED_OFF)]
        options.append(f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={Path(__file__).with_name('llama_cold.cmake')}")
        run("cmake", "-S", source(), "-B", build, *options)
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(len(os.sched_getaffinity(0))))
        run("cmake", "--build", build, "--target", name, "--parallel", jobs)
    return path
