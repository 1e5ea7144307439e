import subprocess
import sys

import pytest

from tailrace.ipc.routes import ROUTES
from tailrace.workers.routes import find_handler


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_in_the_table_names_a_handler(route):
    assert callable(find_handler(route))


def test_a_worker_starts_without_importing_grpc_or_image_libraries():
    code = "import sys, tailrace.workers.__main__; print({'smg_grpc_proto', 'PIL', 'numpy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
