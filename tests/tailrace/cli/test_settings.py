import shlex
import subprocess
import sys

import pytest
from msgspec.structs import replace

from tailrace.cli.flags import read_settings
from tailrace.cli.main import parse
from tailrace.compat import lmi, trtllm, vllm
from tailrace.compat.translate import NAMES
from tailrace.ipc.settings import ABOUT, Settings
from tailrace.ipc.settings_check import check
from tests.servers import TAILRACE

WANTED = Settings(model="m", max_model_len=4096, dtype="bfloat16", trust_remote_code=True, revision="1e10")
FILES = {
    "c.yaml": "# mine\nmodel: m\n\nmax-model-len: 4096\ndtype: bfloat16\ntrust_remote_code: true\nrevision: 1e10\n",
    "c.json": '{"model": "m",\n"max_model_len": 4096, "dtype": "bf16", "trust-remote-code": true, "revision": "1e10"}',
    "c.toml": 'model = "m"\nmax-model-len = "4K"\ndtype = "bfloat16"\ntrust-remote-code = true\nrevision = "1e10"\n',
    "serving.properties": "engine=Python\n! note\noption.model_id = m\noption.max_model_len=4096 \noption.dtype=bf16\n"
    "option.rolling_batch=vllm\noption.trust_remote_code=True\noption.revision=\\\n  1e10\n",
}


def settings(line):
    return read_settings(parse(["serve", *shlex.split(line)]))


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_every_kind_of_file_gives_the_same_settings(tmp_path, name, encoding, ending):
    (tmp_path / name).write_bytes(FILES[name].replace("\n", ending).encode(encoding))
    assert settings(f"--config {tmp_path / name}") == WANTED


@pytest.mark.parametrize(
    ("name", "text", "wanted"),
    [
        ("c.properties", r"tokenizer=C:\models\new\users", {"tokenizer": r"C:\models\new\users"}),
        ("c.properties", r"tokenizer=C\:\\m\\" + "\nport: 1", {"tokenizer": "C:\\m\\", "port": 1}),
        ("c.properties", r"tokenizer=caf\u00e9 é \#1 # 2", {"tokenizer": "café é #1 # 2"}),
        ("c.properties", r"chat_template={{ '\n' }}", {"chat_template": r"{{ '\n' }}"}),
        ("c.properties", "# note \\\nrevision=00\\ \n  7\nport=", {"revision": "007"}),
        ("c.properties", "chat_template=Answer\\:\\ \napi_key=k", {"chat_template": "Answer: ", "api_key": ["k"]}),
        ("c.properties", "enforce_eager=On\nlog_stats=0", {"enforce_eager": True, "log_stats": False}),
        ("c.yaml", "enforce-eager: on\nlog-stats: No", {"enforce_eager": True, "log_stats": False}),
        ("c.yaml", "max-model-len: 4k\nmax-num-seqs: 1.5K", {"max_model_len": 4000, "max_num_seqs": 1536}),
        ("c.yaml", "max-model-len: 4_096\ndrain-timeout: .5", {"max_model_len": 4096, "drain_timeout": 0.5}),
        ("c.yaml", "revision: 0123\ntokenizer: 2024-01-01", {"revision": "0123", "tokenizer": "2024-01-01"}),
        (
            "c.yaml",
            "served-model-name: [no, 1.10]\napi-key: 007",
            {"served_model_name": ["no", "1.10"], "api_key": ["007"]},
        ),
        ("c.yaml", "port: ~\nseed:\nrevision: Null\nhost: ''\ntokenizer: 'null'", {"tokenizer": "null"}),
    ],
)
def test_a_value_is_read_by_the_type_of_its_setting(tmp_path, name, text, wanted):
    (tmp_path / name).write_text(text, encoding="utf-8")
    assert settings(f"m --config {tmp_path / name}") == Settings(model="m", **wanted)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("c.yaml", "port: 1\nport: 2", "port is given twice"),
        ("c.json", '{"port": 1, "speculative_config": {"method": "ngram"}, "port": 2}', "port is given twice"),
        ("c.json", '{"gpu_memory_utilization": NaN}', "is nan"),
        ("c.json", '[{"port": 1}]', "must map names"),
        ("c.yaml", "port=1", "must map names"),
        ("c.yaml", "```\nport: 1", "at line 1"),
        ("c.yaml", "123: 4", "123 is not a setting"),
        ("c.yaml", "enforce-eager: 2", "must be true or false"),
        ("c.properties", "revision=a\\\nb\n\noption.enforce_eager", "line 4: a line is like"),
        ("c.properties", "=1", "line 1: a line is like"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=words):
        settings(f"m --config {tmp_path / name}")


def test_flags_win_over_variables_and_those_over_the_file_and_that_over_lmi_variables(tmp_path, monkeypatch):
    (tmp_path / "c.yaml").write_text("port: 2\nseed: 2\nmax-num-seqs: 2")
    variables = {"OPTION_MAX_ROLLING_BATCH_SIZE": 1, "OPTION_TENSOR_PARALLEL_DEGREE": 1000, "HF_MODEL_ID": "m"}
    for name, value in (variables | {"TAILRACE_PORT": 3, "TAILRACE_SEED": 3, "TAILRACE_API_KEY": "a,b"}).items():
        monkeypatch.setenv(name, str(value))
    wanted = Settings(model="m", tensor_parallel_size=1000, max_num_seqs=2, seed=3, port=4, api_key=["a", "b"])
    assert settings(f"--config {tmp_path / 'c.yaml'} --port 4") == wanted


def test_what_kubernetes_injects_stops_nothing(monkeypatch):
    for name in ("PORT", "GRPC_PORT", "PORT_8000_TCP", "HEADLESS_PORT"):
        monkeypatch.setenv(f"TAILRACE_{name}", "tcp://10.0.0.7:8000")
    for name in ("SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP", "PORT_8000_TCP_ADDR", "GRPC_SERVICE_HOST"):
        monkeypatch.setenv(f"TAILRACE_{name}", "80")
    assert settings("m") == Settings(model="m")


def test_a_usual_vllm_line_works():
    line = """m --host 0.0.0.0 --port=9000 -tp 2 -pp 1 --dtype half --max_model_len 8k --served-model-name a b
        --gpu-memory-utilization 0.8 --enable-chunked-prefill --no-enable-prefix-caching --disable-log-requests
        --disable-log-stats --swap-space 4 --kv-cache-dtype auto --enable-auto-tool-choice --tool-call-parser hermes
        -dp 1 --task generate --enable-reasoning --enable-request-id-headers --disable-fastapi-docs --max-log-len 9
        --speculative-config '{"method": "ngram", "num_speculative_tokens": 5}'"""
    wanted = Settings(model="m", host="0.0.0.0", port=9000, tensor_parallel_size=2, dtype="float16", log_stats=False)
    wanted = replace(wanted, max_model_len=8000, served_model_name=["a", "b"], gpu_memory_utilization=0.8)
    wanted = replace(wanted, enable_prefix_caching=False, enable_auto_tool_choice=True, tool_call_parser="hermes")
    assert settings(line) == replace(wanted, speculative="ngram", task="generate")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("m -pp 2", "only 1"),
        ("m --kv-cache-dtype fp8_e5m2", "one of auto, bfloat16, float16, fp8"),
        ("m -q bitsandbytes", "one of awq, compressed-tensors, fp8"),
        ("m --port many", "--port is 'many'"),
        ("m --gpu-memory-utilization nan", "--gpu-memory-utilization"),
        ("", "MODEL"),
    ],
)
def test_what_cannot_be_honoured_is_refused(line, words):
    with pytest.raises(ValueError, match=words):
        settings(line)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("m --kv-cache-tokens 15", "at least 16"),
        ("m --max-model-len 1", "at least 2"),
        ("m --replay t -q int8", "runs no model"),
        ("m --replay-step-ms 1", "needs --replay"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_the_start(line, words):
    with pytest.raises(ValueError, match=words):
        check(settings(line))


def test_no_name_stands_for_two_settings():
    aliases = [alias for about in ABOUT.values() for alias in (*about.aliases, *about.switches)]
    assert len(aliases) == len(set(aliases))
    assert len({*ABOUT, *NAMES}) == len(ABOUT) + len(NAMES)
    assert len(vllm.RULES | lmi.RULES | trtllm.RULES) == len(vllm.RULES) + len(lmi.RULES) + len(trtllm.RULES)


def test_a_secret_is_in_no_error_and_is_not_passed_on(tmp_path):
    assert settings("m --api-key a b --port 1").without_secrets() == Settings(model="m", port=1)
    (tmp_path / "c.yaml").write_text("api-key: hunter1\napi-key: hunter2")
    with pytest.raises(ValueError, match="given twice") as caught:
        settings(f"m --config {tmp_path / 'c.yaml'}")
    assert "hunter" not in str(caught.value)


def test_a_misspelt_flag_key_or_variable_gets_a_suggestion(tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        settings("m --max-model-length 5")
    assert "did you mean --max-model-len?" in capsys.readouterr().err
    (tmp_path / "serving.properties").write_text("\noption.max_modle_len=5")
    with pytest.raises(ValueError, match=r"line 2.*did you mean max_model_len"):
        settings(f"m --config {tmp_path / 'serving.properties'}")
    monkeypatch.setenv("TAILRACE_MAX_NUM_SEQ", "5")
    with pytest.raises(ValueError, match=r"TAILRACE_MAX_NUM_SEQ.*did you mean max_num_seqs"):
        settings("m")


def test_help_imports_nothing_heavy_and_the_version_shows():
    command = [sys.executable, "-X", "importtime", TAILRACE, "serve", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "scheduling:" in done.stdout
    assert not {"torch", "zmq", "huggingface_hub", "rich"} & {line.split()[-1] for line in done.stderr.splitlines()}
    assert subprocess.check_output([TAILRACE, "--version"], text=True).startswith("tailrace 0.")


@pytest.mark.parametrize("variable", ["TAILRACE_API_KEY", "VLLM_API_KEY", "OPTION_API_KEY", "TAILRACE_ALLOWED_HOSTS"])
@pytest.mark.parametrize("text", ["", " \n"])
def test_an_empty_guard_in_a_variable_is_refused_unless_a_flag_fills_it(monkeypatch, variable, text):
    monkeypatch.setenv(variable, text)
    with pytest.raises(ValueError, match="is empty"):
        check(settings("m"))
    check(settings("m --api-key k --allowed-hosts localhost"))


@pytest.mark.parametrize("value", ['""', "", "null", "[]", "[null]", '[a, ""]', "a,"])
def test_an_empty_key_in_a_file_is_refused(tmp_path, value):
    (tmp_path / "c.yaml").write_text(f"api-key: {value}")
    with pytest.raises(ValueError, match="--api-key is empty"):
        check(settings(f"m --config {tmp_path / 'c.yaml'}"))


def test_vllms_variable_is_one_key_and_yields_to_ours(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "a,b")
    assert (settings("m").api_key, settings("m --api-key c").api_key) == (["a,b"], ["c"])
