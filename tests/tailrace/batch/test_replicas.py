"""A batch that starts replicas of its own, as one job of two tasks with a replica each."""

import json
from contextlib import ExitStack

import pytest

from tailrace.cli.main import parse
from tailrace.launcher.multinode import topology
from tests.hosts.network import Host, write_key
from tests.servers import TAILRACE, free_port, model_folder

# A request's seed picks its line, and each scheduler counts its seeds from elsewhere: the first one from 0.
TRACE = "".join(json.dumps({"steps": [[1000 + line]]}) + "\n" for line in range(1000))
REQUEST = json.dumps({"body": {"prompt": "Hi", "return_token_ids": True}}) + "\n"


def test_the_first_task_writes_every_row_and_both_replicas_work(tmp_path):
    (trace := tmp_path / "trace").write_text(TRACE)
    (source := tmp_path / "in").write_text(REQUEST * 40)
    command = [TAILRACE, "batch", model_folder(), source, "-o", tmp_path / "out", "-dp", 2, "--replay", trace]
    command += ["--key-file", write_key(tmp_path / "key"), "--master-port", free_port()]
    job = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
    with ExitStack() as stack:
        host = Host("127.0.0.1", None, tmp_path / "host", stack)
        first, second = (
            host.run(*command, env=job | {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_LOCAL_RANK": rank})
            for rank in "01"
        )
        assert (second.exit_status(), first.exit_status()) == (0, 0)
    rows = [json.loads(line) for line in (tmp_path / "out").read_bytes().splitlines()]
    lines = {row["response"]["body"]["choices"][0]["token_ids"][0] - 1000 for row in rows}
    assert len(rows) == len(lines) == 40 and 0 < sum(line < 40 for line in lines) < 40


@pytest.mark.parametrize("words", [["batch", "m", "missing"], ["batch", "m", "-"], ["generate", "m", "-"]])
def test_another_task_serves_its_ranks_without_reading_the_input(monkeypatch, words):
    def execve(program, command, environment):
        raise SystemExit(command[-2])

    monkeypatch.setattr(topology.os, "execve", execve)
    arguments = parse([*words, "-dp", "2", "--nnodes", "2", "--node-rank", "1", "--master-addr", "127.0.0.1"])
    with pytest.raises(SystemExit, match=r"multinode\.node"):
        arguments.run(arguments)
