"""A rank leaves its packed weights to the next. Here a death is a copy of its files, as they are at that moment."""

import os
import resource
import shutil

import pytest

from tailrace.engine.executor.packed_weights import PackedWeights, RankFiles
from tailrace.engine.executor.startup import load_rank
from tailrace.engine.kernels import memory
from tailrace.engine.kernels.cpu import kept
from tailrace.engine.kernels.cpu.matrices import Packer
from tailrace.engine.tensor_files import StoredTensor
from tailrace.ipc import commands
from tailrace.operating import reload_command
from tests.engine.executor import rig
from tests.engine.models.rig import edit_config, save_tiny
from tests.engine.quantization.rig import gptq_desc_act, quantize
from tests.gpu.families import CASES
from tests.lora.rig import save_adapter, tiny_llama
from tests.weights.test_ranks import changed, engine_of

pytestmark = pytest.mark.skipif(not kept.has_shared_huge_pages(), reason="shared memory has no huge pages here")
WORK = [([5, 6, 7, 8], {"temperature": 0, "max_tokens": 3, "logprobs": 2})]


class Host:
    """Stands for the fork server, and counts what the latest rank has packed and read ahead."""

    def __init__(self):
        self.files, self.opened = [], []
        self.num_packed = self.num_read = 0
        self.die()

    def die(self):
        """The rank's own files are left to it, since in one process it is collected, and empties them."""
        old, self.files = self.files, [kept.new_file() for _ in range(3)]
        self.opened += self.files
        for source, target in zip(old, self.files, strict=False):
            os.sendfile(target, source, 0, os.fstat(source).st_size)

    def load_rank(self, start, on_progress):
        self.die()
        self.num_packed = self.num_read = 0
        return load_rank(start, on_progress, files=RankFiles(self.files))

    def num_sets(self):
        return sum(os.fstat(file).st_size > 0 for file in self.files)


@pytest.fixture
def host(monkeypatch):
    def fill(*arguments, real=Packer._fill):
        host.num_packed += 1
        real(*arguments)

    host = Host()
    monkeypatch.setattr(memory, "SLAB_BYTES", memory.HUGE_PAGE_BYTES)
    monkeypatch.setattr(rig, "load_rank", host.load_rank)
    monkeypatch.setattr(Packer, "_fill", fill)
    monkeypatch.setattr(StoredTensor, "read_ahead", lambda *_: setattr(host, "num_read", host.num_read + 1))
    # A model that is collected after the test must not empty whatever file has its number by then.
    release = PackedWeights._release
    monkeypatch.setattr(PackedWeights, "_release", lambda *arguments: host.opened and release(*arguments))
    yield host
    while host.opened:
        os.close(host.opened.pop())


@pytest.mark.parametrize(
    ("case", "writer", "settings"),
    [
        ("qwen3", None, {"quantization": "int4", "num_threads": 2}),
        ("deepseek", None, {}),
        ("qwen3.5 moe", gptq_desc_act, {}),
        ("gpt2", None, {}),
    ],
)
def test_a_replacement_packs_nothing_and_gives_the_same_bits(case, writer, settings, host, tmp_path):
    model_type, options = CASES.get(case, (case, {}))
    save_tiny(tmp_path, model_type, **options | {"max_position_embeddings": 128, "vocab_size": 12_000})  # two slabs
    if writer:
        quantize(tmp_path, writer)
    engine = engine_of(tmp_path, **settings)
    expected = engine.together(WORK)
    assert host.num_packed and host.num_read
    engine.replace_rank()
    assert engine.together(WORK) == expected and not host.num_packed and (writer or not host.num_read)


def test_a_draft_model_and_adapters_come_back_too_and_a_draft_that_was_written_is_packed_again(host):
    folder, base = tiny_llama()
    draft, work = changed(folder), [(prompt, sampling | {"adapter": "fern"}) for prompt, sampling in WORK]
    engine = engine_of(folder, speculative=str(draft), enable_lora=True, lora_modules=[f"fern={save_adapter(base)[0]}"])
    expected, num_packed = engine.together(work), host.num_packed
    engine.replace_rank()
    assert engine.together(work) == expected and (host.num_packed, host.num_sets()) == (0, 2)
    shutil.copy(folder / "model.safetensors", draft)
    engine.replace_rank()
    assert engine.together(work) == expected and 0 < host.num_packed < num_packed


def test_only_the_weights_in_use_are_kept_through_reloads_and_sleeps(host):
    new = changed(tiny_llama()[0])
    expected, engine = engine_of(new).together(WORK), engine_of(tiny_llama()[0])
    assert engine.together(WORK) != expected
    for command in (reload_command(changed(new), None), reload_command(new, None)):
        assert engine.operate(command).error is None and host.num_sets() == 1
    assert engine.operate(commands.Sleep(2)).is_sleeping and host.num_sets() == 0
    engine.operate(commands.WakeUp())
    engine.replace_rank()
    assert engine.together(WORK) == expected and (host.num_packed, host.num_sets()) == (0, 1)


def test_a_rank_that_dies_while_it_packs_leaves_nothing_that_is_taken_for_weights(host, monkeypatch):
    engine = engine_of(tiny_llama()[0])
    expected = engine.together(WORK)

    def die(arena):
        host.die()
        raise KeyboardInterrupt

    def dying(work):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(kept.KeptArena, "seal", die)
            work()

    dying(lambda: engine.rank.builder.load(str(changed(tiny_llama()[0]))))
    assert host.num_sets() == 2
    engine.replace_rank()
    assert engine.together(WORK) == expected and (host.num_packed, host.num_sets()) == (0, 1)

    host.files = []
    dying(engine.replace_rank)
    assert host.num_sets() == 1
    engine.replace_rank()
    assert engine.together(WORK) == expected and host.num_packed


def test_pages_that_were_made_ready_and_not_needed_are_freed(host, monkeypatch):
    monkeypatch.setattr(memory, "SLAB_BYTES", 16 * memory.HUGE_PAGE_BYTES)
    engine = engine_of(tiny_llama()[0])
    assert engine.rank and sum(os.fstat(file).st_blocks for file in host.files) * 512 < 2 * memory.HUGE_PAGE_BYTES


def write_with_the_same_time(folder):
    before = (path := folder / "model.safetensors").stat()
    shutil.copy(changed(folder) / path.name, path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


@pytest.mark.parametrize("change", [write_with_the_same_time, lambda folder: edit_config(folder, rms_norm_eps=0.5)])
def test_kept_matrices_are_never_joined_with_the_rest_of_another_checkpoint(change, host):
    engine = engine_of(folder := changed(tiny_llama()[0]))
    change(folder)
    with pytest.raises(ValueError, match="have been written since the launch"):
        engine.replace_rank()


def test_weights_that_the_file_has_no_room_for_are_private_and_not_kept(host, tmp_path):
    save_tiny(tmp_path, "qwen3", max_position_embeddings=128, vocab_size=12_000)
    expected, limits = engine_of(tmp_path).together(WORK), resource.getrlimit(resource.RLIMIT_FSIZE)
    host.files = []
    resource.setrlimit(resource.RLIMIT_FSIZE, (3 * memory.HUGE_PAGE_BYTES, limits[1]))
    try:
        engine = engine_of(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert engine.together(WORK) == expected and host.num_sets() == 1
    engine.replace_rank()
    assert engine.together(WORK) == expected and host.num_packed
