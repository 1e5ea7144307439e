"""Launch lines, files and variables that were written for vLLM or LMI."""

import json

import pytest

from tailrace.cli.flags import read_settings
from tailrace.cli.main import parse
from tailrace.compat import vllm
from tailrace.ipc.about import flag_of
from tailrace.ipc.settings import Settings
from tailrace.ipc.settings_check import check
from tests.tailrace.cli.test_settings import settings

PLAIN = Settings(model="m")
YARN = {"text_config": {"rope_scaling": {"factor": 4.0, "sections": [1, 2]}}, "use_cache": False}


def test_tuning_flags_in_every_spelling_draw_one_notice_that_names_them(caplog, tmp_path):
    (tmp_path / "c.yaml").write_text("kernel-config:\n  a: 1\nmax-cudagraph-capture-size: 64")
    line = f"""--disable-cascade-attn m --config {tmp_path}/c.yaml -O3 -cc.pass_config.fuse=True --block_size=128
        --compilation-config '{{"mode": 3}}' --attention_config.backend FLASH --mm-encoder-tp-mode data -dcp 2
        --no-enable-chunked-prefill --cudagraph-capture-sizes 1 2 4 --load-format fastsafetensors
        --config-format mistral --media-io-kwargs '{{"video": {{"fps": 1}}}}'
        --structured-outputs-config.backend xgrammar --no-enable-prompt-embeds -pp 1 --disable-log-requests"""
    assert settings(line) == PLAIN
    (notice,) = caplog.messages
    assert set(notice.rpartition(": ")[2].split(", ")) == {
        *("kernel-config", "max-cudagraph-capture-size", "--disable-cascade-attn", "--optimization-level"),
        *("--compilation-config", "--block-size", "--attention-config", "--mm-encoder-tp-mode", "--load-format"),
        *("--decode-context-parallel-size", "--enable-chunked-prefill", "--cudagraph-capture-sizes", "--config-format"),
        *("--media-io-kwargs", "--structured-outputs-config.backend"),
    }


@pytest.mark.parametrize(
    "line",
    [
        f"--hf-overrides '{json.dumps(YARN)}'",
        """--hf_overrides.text_config.rope_scaling.factor=4.0 --hf-overrides.use-cache False
            --hf-overrides '{"text_config": {"rope_scaling": {"factor": 1, "sections": [1]}}}'
            --hf-overrides.text_config.rope_scaling.sections [2]""",
        "--config c.yaml",
        "--config c.properties",
    ],
)
def test_an_object_is_the_same_in_every_spelling(tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    nested = "hf-overrides:\n  use_cache: false\n  text_config:\n    rope_scaling: {factor: 4.0, sections: [1, 2]}"
    (tmp_path / "c.yaml").write_text(nested)
    dotted = "option.hf_overrides.text_config.rope_scaling"
    (tmp_path / "c.properties").write_text(
        f"{dotted}.factor=4.0\n{dotted}.sections=[1,2]\nhf_overrides=use_cache=false"
    )
    assert settings(f"m {line}").hf_overrides == YARN


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        (
            "--limit-mm-per-prompt.image 4 --limit_mm_per_prompt.video=0",
            {"limit_mm_per_prompt": {"image": 4, "video": 0}},
        ),
        ("--hf-overrides.architectures+ A,B", {"hf_overrides": {"architectures": ["A", "B"]}}),
        ("--default-chat-template-kwargs.myVar a.b", {"default_chat_template_kwargs": {"myVar": "a.b"}}),
        (
            """--rope-scaling '{"factor": 2}' --rope-theta 1e6""",
            {"hf_overrides": {"rope_scaling": {"factor": 2}, "rope_theta": 1e6}},
        ),
        ("--structured-outputs-config.reasoning_parser think", {"reasoning_parser": "think"}),
        ("--compilation-config 3 --seed None --speculative-config None --max-logprobs -1 --model m", {}),
        (
            "--shutdown-timeout 0 -asc 2 -n 2 -r 1",
            {"drain_timeout": 0, "api_server_count": 2, "nnodes": 2, "node_rank": 1},
        ),
        ("--override-pooler-config.pooling_type CLS", {"pooler_config": {"pooling_type": "CLS"}}),
        ("--plugin a.py --tool-parser-plugin b.py", {"plugin": ["a.py", "b.py"]}),
        ("""--served-model-name '["a", "b"]'""", {"served_model_name": ["a", "b"]}),
        (
            "--tensor-parallel 2 --nnodes 2 --node-rank 1 --headless",
            {"tensor_parallel_size": 2, "nnodes": 2, "node_rank": 1, "headless": True},
        ),
    ],
)
def test_what_is_honoured(line, wanted):
    assert settings(f"m {line}") == Settings(model="m", **wanted)


@pytest.mark.parametrize(
    ("line", "drafter", "falls_back"),
    [
        ("--speculative-config.method mtp --speculative-config.num_speculative_tokens 1", "ngram", True),
        ("""-sc '{"method": "eagle3", "model": "org/small", "attention_backend": "X"}'""", "ngram", True),
        ("--spec-model org/big-speculator.eagle3", "ngram", True),
        ("--speculative-config.model /eagle/small --spec-tokens 3", "/eagle/small", False),
        ("--speculative-model [ngram]", "ngram", False),
    ],
)
def test_a_way_of_drafting_that_is_missing_falls_back_with_a_notice(caplog, line, drafter, falls_back):
    assert settings(f"m {line}").speculative == drafter
    assert ("ngram takes its place" in caplog.text) == falls_back


@pytest.mark.parametrize(
    "line",
    [
        "--logits-processors a:B",
        "--mm-processor-kwargs.max_pixels 9",
        "--media-io-kwargs.image.mode RGBA",
        "--structured-outputs-config.disable_any_whitespace true",
        "--disable-sliding-window",
        "--tokenizer-mode deepseek_v32",
        "--middleware auth.check",
        "--uds /run/a.sock",
        "--allowed-local-media-path /data",
        "--load-format gguf",
        "--speculative-config {}x",
        "--hf-overrides [1]",
        "--hf-overrides.a --port 1",
    ],
)
def test_what_would_change_an_answer_or_who_gets_one_is_refused_by_name(line):
    with pytest.raises(ValueError, match=f"^{line.split()[0].partition('.')[0]}"):
        settings(f"m {line}")


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("no-enable-prefix-caching: true\nno-trust-remote-code: false", {"enable_prefix_caching": False}),
        ("Default-Chat-Template-Kwargs.myVar: 3", {"default_chat_template_kwargs": {"myVar": 3}}),
        (
            "revision: 1e6\nhf-overrides: {a: 1e6, b: '1e6'}",
            {"revision": "1e6", "hf_overrides": {"a": 1e6, "b": "1e6"}},
        ),
        ("lora-modules:\n  - {name: a, path: b}", {"lora_modules": ['{"name":"a","path":"b"}']}),
    ],
)
def test_vllms_files(tmp_path, text, wanted):
    (tmp_path / "c.yaml").write_text(text)
    assert settings(f"m --config {tmp_path}/c.yaml") == Settings(model="m", **wanted)


@pytest.mark.parametrize("line", ["--allowed-methods []", "--allowed-headers a,b", "--allowed-hosts '[ ]'"])
def test_a_list_that_would_not_grant_what_it_says_is_refused(line):
    with pytest.raises(ValueError, match=f"^{line.split()[0]}"):
        check(settings(f"m --allowed-origins * {line}"))


def test_a_model_is_neither_dropped_nor_swallowed_in_silence(capsys):
    with pytest.raises(SystemExit):
        settings("m --model other")
    assert "a flag gives MODEL already" in capsys.readouterr().err
    with pytest.raises(ValueError, match="put it before --served-model-name"):
        settings("--served-model-name a m")


def test_run_batch_takes_the_flags_of_the_log():
    line = "run-batch -i in -o out --model m --enable-log-requests --output-tmp-dir t"
    assert read_settings(parse(line.split())) == Settings(model="m", enable_log_requests=True)


def test_a_token_is_refused_without_being_shown():
    with pytest.raises(ValueError, match=r"^--hf-token: .*HF_TOKEN") as caught:
        settings("m --hf-token hunter")
    assert "hunter" not in str(caught.value)


def test_only_an_object_has_keys(capsys):
    with pytest.raises(SystemExit):
        settings("m --tokenizer.mode slow")
    assert "no flag --tokenizer.mode" in capsys.readouterr().err


def test_each_short_flag_and_key_belongs_to_a_row():
    assert vllm.SHORT_FLAGS.keys() <= vllm.RULES.keys()
    assert all(
        settings(f"m {flag_of(name)} 1 --spec-method ngram") != PLAIN for name in vllm.KEYS.keys() - {"spec_method"}
    )


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("option.mpi_mode=true\noption.enable_streaming=huggingface\ngpu.minWorkers=1\nload_on_devices=gpu0;gpu1", {}),
        ("load_on_devices=-1", {"device": "cpu"}),
        ("option.entryPoint=djl_python.huggingface", {}),
        ("option.entryPoint=djl_python.lmi_trtllm.trtllm_async_service", {"lmi_dialect": "async"}),
        ("option.async_mode=false\noption.entryPoint=djl_python.lmi_vllm.vllm_async_service", {}),
    ],
)
def test_lmis_properties(tmp_path, text, wanted):
    (tmp_path / "serving.properties").write_text(text)
    assert settings(f"m --config {tmp_path}/serving.properties") == Settings(model="m", **wanted)


def test_lmis_variables(monkeypatch):
    given = {"HF_REVISION": "abc", "HF_MODEL_TRUST_REMOTE_CODE": "True", "SAGEMAKER_BIND_TO_PORT": "81"}
    for name, text in (given | {"MAX_BATCH_SIZE": "3", "OPTION_ENABLE_STREAMING": "true"}).items():
        monkeypatch.setenv(name, text)
    assert settings("m") == Settings(model="m", revision="abc", trust_remote_code=True, port=81)
    monkeypatch.setenv("HF_MODEL_ID", "m")
    assert (settings("").max_num_seqs, settings("--port 5").port) == (3, 5)
    monkeypatch.setenv("SERVING_LOAD_ON_DEVICES", "4;5")
    with pytest.raises(ValueError, match=r"SERVING_LOAD_ON_DEVICES.*CUDA_VISIBLE_DEVICES"):
        settings("")


def test_overlapping_steps_yield_to_speculation_with_a_notice(caplog):
    assert settings("m --async-scheduling --spec-method mtp").async_scheduling is False
    assert len(caplog.messages) == 1 and "--async-scheduling" in caplog.text
