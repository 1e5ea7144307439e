import resource

import pytest

from tailrace.engine.replay.trace import Recorder, read_trace
from tailrace.ipc.event_log import Started, Tokens
from tests.rig import Rig

TEXT = '{"steps": [[12], [7, 99, 4]]}\n{"steps": [[], [5]]}\n'
LINES = [[[12], [7, 99, 4]], [[], [5]]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\n \n"])
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, encoding, ending):
    (tmp_path / "t").write_bytes(TEXT.rstrip().replace("\n", ending).encode(encoding))
    assert read_trace(tmp_path / "t") == LINES


@pytest.mark.parametrize("line", [b"{", b"[]", b'{"steps": [1]}', b'{"steps": [[-1]]}', b'{"step": []}', b"\xff"])
def test_a_bad_line_is_reported_with_its_number(tmp_path, line):
    (tmp_path / "t").write_bytes(TEXT.encode() + b"\n" + line)
    with pytest.raises(ValueError, match="line 4"):
        read_trace(tmp_path / "t")


def test_an_empty_or_missing_trace_is_refused(tmp_path):
    with pytest.raises(ValueError, match="cannot read"):
        read_trace(tmp_path / "t")
    (tmp_path / "t").touch()
    with pytest.raises(ValueError, match="no lines"):
        read_trace(tmp_path / "t")


def test_recording_appends_a_line_for_each_choice(tmp_path):
    (tmp_path / "t").write_text(TEXT.rstrip())
    Recorder(tmp_path / "t").write([Started(1, 0), Tokens(1, 1, [3]), Tokens(1, 0, [4, 5]), Tokens(1, 1, [6])])
    assert read_trace(tmp_path / "t") == [*LINES, [[4, 5]], [[3], [6]]]


def played(rig, **body):
    answer = rig.ask("/v1/completions", {"prompt": "Hi", "return_token_ids": True, **body})
    return [choice["token_ids"] for choice in answer.json()["choices"]]


def test_choices_play_the_lines_that_their_seed_picks_or_else_the_next():
    rig = Rig([[[100]], [[], [101]], [[102, 103]]])
    assert played(rig, seed=2, n=2) == [[102, 103, 2], [100, 2]]
    assert played(rig, n=2) + played(rig) + played(rig) == [[100, 2], [101, 2], [102, 103, 2], [100, 2]]


def test_a_disk_that_fills_up_and_is_freed_leaves_whole_lines(tmp_path, caplog):
    recorder, before = Recorder(tmp_path / "t"), resource.getrlimit(resource.RLIMIT_FSIZE)
    recorder.write([Tokens(1, 0, [1])])
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, before[1]))
    try:
        recorder.write([Tokens(2, 0, [2] * 2**20)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    recorder.write([Tokens(3, 0, [3])])
    assert read_trace(tmp_path / "t") == [[[1]], [[3]]] and "missing from the trace" in caplog.text
