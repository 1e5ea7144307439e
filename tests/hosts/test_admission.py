"""Which hosts the first lets serve with it. The cluster and the nodes' sessions are real, and start no process."""

import asyncio
import os
import shutil
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from tailrace.errors import EngineError
from tailrace.ipc import nodes
from tailrace.ipc.control import Address
from tailrace.ipc.model import ModelInfo
from tailrace.ipc.settings import Settings
from tailrace.ipc.sockets import Link
from tailrace.launcher.multinode import model_copy, node, node_session
from tailrace.launcher.multinode.cluster import Cluster
from tailrace.launcher.multinode.handshake import hello_with_ranks
from tailrace.launcher.multinode.model_copy import ModelCopy
from tailrace.launcher.multinode.node_session import NodeConfig, NodeSession
from tailrace.launcher.multinode.topology import find_task
from tests.hosts.test_tasks import words

WEIGHTS = bytes(300_000)
SRUN = words("SLURM_JOB_ID=70 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2")
BY_HAND = {"nnodes": 2, "node_rank": 1}
ADMITTED = "admitted"


@pytest.fixture
def folders(tmp_path):
    """The first host's model, and a copy of it."""
    (ours := tmp_path / "ours").mkdir()
    for name in "config.json", "tokenizer.json":
        (ours / name).write_text("{}")
    (ours / "model.safetensors").write_bytes(WEIGHTS)
    return ours, shutil.copytree(ours, tmp_path / "theirs")


@pytest.fixture
def meet(tmp_path_factory, monkeypatch):
    """Gives what the second host is told, and whether the engine was ended."""
    monkeypatch.setattr(nodes, "PULSE_SECONDS", 0.002)

    def host(folder, index, variables, **flags):
        settings = Settings(model="m", master_addr="127.0.0.1", **{"tensor_parallel_size": 2, **flags})
        where = {"folder": str(folder), "tokenizer_folder": str(folder)}
        model = ModelInfo(**where, vocab_size=9, max_model_len=9, eos_token_ids=[])
        return settings, model, find_task(settings, variables | {"SLURM_PROCID": str(index)})

    async def meet(ours, theirs, job=SRUN, flags=None, common=None, meanwhile=lambda: None, served=None):
        address, supervisor = Address(f"ipc://{tmp_path_factory.mktemp('s')}/nodes"), Mock()
        supervisor.ended.done.return_value = supervisor.started.is_set.return_value = False
        settings, model, task = host(ours, 0, SRUN, **common or {})
        cluster = Cluster([address], task)
        supervisor.reinstate.side_effect = lambda arrived: arrived.dismiss(ADMITTED)
        with cluster:
            cluster.begin(supervisor, Mock(settings=settings, model=model, launch_id="this"))
            meanwhile()
            settings, model, task = host(theirs, 1, job, **(common or {}) | (flags or {}))
            copy = ModelCopy(model, settings)
            hello = replace(hello_with_ranks(task, settings, copy, None), launch_id=served)
            config = NodeConfig(address, lambda: hello, None, model=copy)
            with pytest.raises(EngineError) as told:
                await asyncio.wait_for(NodeSession(config, Link(address, nodes.ToNode), "").run(), 30)
        return str(told.value), supervisor.end.called

    return lambda *arguments, **options: asyncio.run(meet(*arguments, **options))


def test_a_copy_of_the_checkpoint_is_admitted_whatever_its_dates(meet, folders):
    os.utime(folders[1] / "model.safetensors", (1, 1))
    assert meet(*folders) == (ADMITTED, False)


def test_files_that_both_hosts_share_are_not_read(meet, folders, monkeypatch):
    monkeypatch.setattr(model_copy, "hashlib", None)
    assert meet(folders[0], folders[0]) == (ADMITTED, False)


def test_a_file_of_the_hubs_cache_is_known_by_its_name(meet, folders):
    (blobs := folders[1].parent / "blobs").mkdir()
    weights, digest = folders[1] / "model.safetensors", model_copy.hashlib.sha256(WEIGHTS).hexdigest()
    weights.rename(blobs / digest).write_text("never read")
    weights.symlink_to(f"../blobs/{digest}")
    assert meet(*folders) == (ADMITTED, False)


@pytest.mark.parametrize(
    ("name", "data", "reason"),
    [
        ("model.safetensors", WEIGHTS[:200_000] + b"\1" + WEIGHTS[200_001:], "its model.safetensors differs"),
        ("config.json", b"[]", "its config.json differs"),
        ("hf_quant_config.json", b"{}", "the hf_quant_config.json is there alone"),
    ],
    ids=["one byte", "config", "another file"],
)
def test_another_model_is_refused_though_its_sizes_and_dates_are_the_same(meet, folders, name, data, reason):
    (folders[1] / name).write_bytes(data)
    for path in [*folders[0].iterdir(), *folders[1].iterdir()]:
        os.utime(path, (1, 1))
    told, has_ended = meet(*folders)
    assert f"has another model: {reason}" in told and has_ended


def test_the_digest_that_engines_compare_tells_one_byte_of_the_weights(folders):
    def digest(folder):
        model = ModelInfo(folder=str(folder), tokenizer_folder="", vocab_size=9, max_model_len=9, eos_token_ids=[])
        return ModelCopy(model, Settings(model="m")).exact_digest()

    assert digest(folders[0]) == digest(folders[1])
    (folders[1] / "model.safetensors").write_bytes(WEIGHTS[:-1] + b"\1")
    assert digest(folders[0]) != digest(folders[1])


def test_weights_that_were_overwritten_after_the_launch_do_not_vouch_for_a_newcomer(meet, folders):
    told, _ = meet(folders[0], folders[0], meanwhile=lambda: (folders[0] / "model.safetensors").write_text("new"))
    assert "has been written since the launch" in told


def test_a_host_that_leaves_out_a_flag_of_the_layout_is_told_so(meet, folders):
    told, _ = meet(*folders, common={"data_parallel_size": 2}, flags={"data_parallel_size": 1})
    assert "--data-parallel-size is 1 on node 1" in told


def test_only_what_a_host_reads_must_agree(meet, folders):
    (folders[1] / "tokenizer.json").write_text("[]")
    assert meet(*folders)[0] == ADMITTED
    assert "its tokenizer's tokenizer.json differs" in meet(*folders, common={"data_parallel_size": 2})[0]
    (folders[1] / "model.safetensors").write_text("other")
    assert meet(*folders, common={"load_format": "dummy"})[0] == ADMITTED


@pytest.mark.parametrize(
    ("job", "flags"),
    [
        (SRUN | words("SLURM_JOB_ID=71"), {}),
        (SRUN | words("SLURM_STEP_ID=1"), {}),
        (SRUN | words("SLURM_JOB_ID=71"), BY_HAND),
        (words("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=other"), {}),
        (words("TORCHELASTIC_RUN_ID=none RANK=1 WORLD_SIZE=2"), {}),
    ],
)
def test_a_task_of_another_job_is_turned_away_and_ends_nothing_even_with_the_same_model(meet, folders, job, flags):
    told, has_ended = meet(*folders, job, flags | {"dtype": "float16"})
    assert "is of another job" in told and not has_ended


@pytest.mark.parametrize("job", [{}, SRUN | words("SLURM_STEP_ID=1")])
def test_a_host_that_is_started_by_hand_may_stand_in_for_a_task_but_not_end_its_job(meet, folders, job):
    assert meet(*folders, job, BY_HAND) == (ADMITTED, False)
    (folders[1] / "model.safetensors").write_text("other")
    told, has_ended = meet(*folders, job, BY_HAND)
    assert "another model" in told and not has_ended


def test_a_host_that_served_an_earlier_engine_is_turned_away_and_ends_nothing(meet, folders):
    assert meet(*folders, served="this") == (ADMITTED, False)
    told, has_ended = meet(*folders, served="another")
    assert "served an earlier engine" in told and not has_ended


def test_a_host_names_the_engine_that_it_has_served_when_it_connects_again(monkeypatch):
    monkeypatch.setattr(node, "_serve", serve := Mock())
    monkeypatch.setattr(node, "_localize_rank", Mock())
    monkeypatch.setattr(node.curve, "require_key", Mock())
    monkeypatch.setattr(node, "resolve_model", Mock(side_effect=ValueError("none is needed")))
    settings = Settings(model="m", data_parallel_size=2, master_addr="127.0.0.1", **BY_HAND)
    node.join_with_ranks(find_task(settings), settings, Mock())
    config = serve.call_args.args[0]
    assert config.hello().launch_id is None
    config.localize(Mock(launch_id="first"))
    assert config.hello().launch_id == "first"


@pytest.mark.parametrize("is_told_to_stop", [False, True])
def test_a_host_that_was_told_to_stop_does_not_connect_again(monkeypatch, is_told_to_stop):
    async def play():
        session = NodeSession(NodeConfig(None, Mock(), None, drain_seconds=60), Mock(), "")
        session._children["rank"] = Mock()
        if is_told_to_stop:
            session._terminate()
        return await session.run()  # its link is cut

    monkeypatch.setattr(node_session, "LoopLink", Mock())
    assert asyncio.run(play()) == is_told_to_stop
