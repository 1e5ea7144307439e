import http.client
import json
import queue
import signal
import subprocess

import pytest

from tailrace.api.client import connect
from tailrace.api.http_server import HttpServer
from tailrace.batch.items import read_items
from tailrace.batch.senders import send
from tailrace.cli.client_options import given_sampling
from tailrace.cli.main import parse
from tailrace.connection import Connection
from tailrace.ipc.priority import BACKGROUND_HEADER
from tailrace.workers.protocols.openai.structured_outputs import requested_grammar
from tests.servers import TAILRACE, model_folder, serve, wait_for
from tests.tailrace.replays import SENTENCE, cut

CHAT = {
    "custom_id": "é",
    "method": "POST",
    "url": "/v1/chat/completions",
    "body": {"messages": [{"role": "user", "content": "Hi"}]},
}
COMPLETION = {"custom_id": "b", "body": {"prompt": "Hi", "stream": True, "max_tokens": 2}}
LINES = [json.dumps(request, ensure_ascii=False) for request in (CHAT, COMPLETION)]


@pytest.fixture(scope="module")
def server():
    with serve(
        "--max-num-seqs", 16, "--max-queued-requests", 16, "--replay-step-ms", 30, trace=[cut(SENTENCE, 99)]
    ) as server:
        yield server


def batch(server, source, *flags):
    return [TAILRACE, "batch", server.status()["endpoint"], source, "-o", source.with_name("out"), *flags]


def rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def items(path, data, input_format=None):
    path.write_bytes(data)
    return list(read_items(str(path), input_format, None))


def test_bad_lines_get_error_rows_and_the_rest_run(server, tmp_path):
    bad = [b"{oops", b"[1]", b'{"custom_id": "c"}', b'{"url": "/v1/images", "body": {}}', b'{"a": "\xe9"}']
    refused = b'{"custom_id": 7, "body": {"prompt": [99999]}}'
    (source := tmp_path / "in.jsonl").write_bytes(
        b"\n".join([LINES[0].encode(), b"", *bad, refused, LINES[1].encode()])
    )
    done = subprocess.run(batch(server, source), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "8 of 8 rows written, 6 with errors\n")
    first, *errors, last = rows(tmp_path / "out")
    assert (first["custom_id"], first["error"], first["response"]["status_code"]) == ("é", None, 200)
    assert first["response"]["body"]["choices"][0]["message"]["content"] == SENTENCE
    assert last["response"]["body"]["usage"]["completion_tokens"] == 2
    codes = [
        "invalid_json_line",
        "invalid_request",
        "invalid_request",
        "invalid_url",
        "invalid_encoding",
        "invalid_request_error",
    ]
    assert [(row["error"]["line"], row["error"]["code"]) for row in errors] == list(enumerate(codes, 3))
    assert (errors[-1]["custom_id"], errors[-1]["response"]["status_code"]) == (7, 400)


def test_interrupted_and_killed_runs_lose_and_repeat_nothing(server, tmp_path):
    (source := tmp_path / "in.txt").write_text("".join(f"Prompt {number}\n" for number in range(800)))
    out, command = tmp_path / "out", batch(server, source)
    out.touch()
    for how in (signal.SIGINT, signal.SIGKILL):
        size = out.stat().st_size
        with subprocess.Popen(command) as process:
            wait_for(lambda size=size: out.stat().st_size > size)
            process.send_signal(how)
        assert process.returncode != 0
    before = out.read_bytes()
    out.write_bytes(before + b'{"id":"batch_req_12')
    subprocess.run(command, check=True)
    assert out.read_bytes().startswith(before)
    assert [row["custom_id"] for row in rows(out)] == [f"request-{number}" for number in range(1, 801)]
    assert not any(row["error"] for row in rows(out))


def test_a_run_that_cannot_start_destroys_nothing(tmp_path):
    (tmp_path / "in").write_text("Hi")
    (tmp_path / "out").write_text("precious")
    command = [TAILRACE, "batch", model_folder(), "in", "-o", "out"]
    for more, message in [([], "--overwrite"), (["--overwrite", "--max-model-len", "1"], "--max-model-len")]:
        done = subprocess.run(command + more, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 1 and message in done.stderr and (tmp_path / "out").read_text() == "precious"


def test_vllms_command_over_http_waits_for_room_and_names_the_model_in_each_row(server, tmp_path):
    (tmp_path / "in").write_text("".join(f"Prompt {number}\n" for number in range(48)))  # more than the server admits
    command = [TAILRACE, "run-batch", "-i", "in", "-o", "out", "--model", f"{server.url}/v1"]
    subprocess.run(command, cwd=tmp_path, check=True)
    found = {(row["fingerprint"], row["response"]["body"]["object"]) for row in rows(tmp_path / "out")}
    assert found == {(server.call("/v1/models")["data"][0]["fingerprint"], "chat.completion")}
    assert len(rows(tmp_path / "out")) == 48 and "/v1/embeddings" not in server.log


@pytest.mark.parametrize("line", ["m in", "m --raw in", "--model m in", "in --model=m", "-i in m", "-i in --model m"])
def test_a_flag_may_stand_in_for_either_word(line):
    arguments = parse(["batch", *line.split()])
    assert (arguments.model, arguments.input) == ("m", "in")


@pytest.mark.parametrize("yields", [True, False])
def test_a_row_tells_the_server_whether_it_yields_over_either_protocol(server, monkeypatch, yields):
    seen, answers = [], queue.SimpleQueue()

    def spy(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: seen.append(given[-1]) or real(*given))

    session = connect(server.status()["endpoint"])
    spy(Connection, "request")
    spy(http.client.HTTPConnection, "request")
    for way in (session, HttpServer(server.url, None, None)):
        send(way, yields, "/v1/completions", b'{"prompt": "Hi"}', answers.put)
        assert json.loads(answers.get())["choices"][0]["text"] == SENTENCE
    session.close("the test has ended")
    assert [BACKGROUND_HEADER in headers for headers in seen] == [yields] * 2


def test_a_schema_comes_as_json_or_in_a_file(tmp_path):
    def sampling(schema):
        return given_sampling(parse(["batch", "m", "in", "--json-schema", schema]), None)

    (tmp_path / "schema").write_text(schema := '{"type": "integer"}')
    assert sampling(schema) == sampling(str(tmp_path / "schema"))
    assert requested_grammar(sampling(schema)["response_format"], None).text == '{"type":"integer"}'
    with pytest.raises(ValueError, match="--json-schema"):
        sampling("{oops")


@pytest.mark.parametrize(
    ("line", "flags", "digest"),
    [
        (LINES[0], [], "7c068bbe18e0a8086c9e91e2fb4e528d"),
        ("An owl", ["--seed", "1", "--raw"], "fc0e274dcb39ef61446360246c303eb2"),
    ],
)
def test_the_results_of_the_first_release_are_still_resumed(tmp_path, line, flags, digest):
    (tmp_path / "in").write_text(line, encoding="utf-8")
    (tmp_path / "out").write_text(f'{{"id":"batch_req_{digest}","custom_id":null,"response":{{}},"error":null}}\n')
    command = [TAILRACE, "batch", "./model", "in", "-o", "out", *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stderr == "1 of 1 rows written, 0 with errors; 1 were there from an earlier run\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", " \n \n"])
@pytest.mark.parametrize("lines", [LINES, ["An owl \u2028 é", "{braces}"]])
def test_files_as_people_save_them(tmp_path, encoding, ending, lines):
    clean = items(tmp_path / "in", "".join(line + "\n" for line in lines).encode())
    saved = items(tmp_path / "in", ending.join(lines).encode(encoding))
    assert [(item.id, item.fault) for item in saved] == [(item.id, None) for item in clean] and len(saved) == 2


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("in.json", json.dumps([CHAT]).encode(), "not JSONL"),
        ("in.jsonl", json.dumps(CHAT, indent=2).encode(), "not JSONL"),
        ("in.gz", b"\x1f\x8b\x08\x00", "not a plain text file"),
        ("in.csv", b"id,prompt", "is a table"),
        ("in.txt", b"\n \n", "no requests"),
    ],
)
def test_other_files_get_a_message_that_names_the_cause(tmp_path, name, data, message):
    with pytest.raises(ValueError, match=message):
        items(tmp_path / name, data)
