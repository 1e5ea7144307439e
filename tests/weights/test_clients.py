"""New weights in a real server on two ranks, and in an `LLM` from a trainer's memory."""

import copy
import json
import os
import runpy
import signal
import sys
from pathlib import Path

import pytest
import torch

import tailrace
from tests.lora.rig import speaking_llama
from tests.lora.test_clients import KEY, PROMPT, expected_logprob
from tests.servers import serve


def trained():
    model = copy.deepcopy(speaking_llama()[1])
    model.model.norm.weight.data *= 2
    return model


def test_the_routes_of_a_server(tmp_path):
    folder, base = speaking_llama()
    (model := trained()).save_pretrained(tmp_path / "new", max_shard_size="5MB")
    with serve("-tp", 2, "--api-key", "secret", model=folder, env={"VLLM_SERVER_DEV_MODE": "1"}) as server:

        def ask(path, body=None):
            status, data = server.ask(path, body, KEY)
            return json.loads(data) if status == 200 else status

        def written():
            answer = ask("/v1/completions", {"prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 0})
            return answer["choices"][0]["logprobs"]["token_logprobs"][0], answer["weight_versions"]

        def reload(path, **more):
            return ask("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(path), **more}})

        assert server.ask("/pause", {})[0] == server.ask("/server_info")[0] == 401
        info = ask("/server_info?config_format=json")
        assert info["vllm_config"]["model_config"]["dtype"] == "torch.bfloat16" and "secret" not in str(info)
        assert ask("/get_world_size") == {"world_size": 2} and ask("/reset_prefix_cache", {}) == {"success": True}
        assert written() == (expected_logprob(base), ["0"])

        ask("/pause?mode=keep&clear_cache=false", {})
        assert ask("/is_paused") == {"is_paused": True}
        assert reload(tmp_path) == reload(folder, other=1) == ask("/pause?mode=later", {}) == 400
        assert ask("/collective_rpc", {"method": "execute"}) == 400 and ask("/update_weights", {}) == 501
        assert reload(tmp_path / "new")["weight_version"] == "1"
        ask("/resume", {})
        assert (new := written()) == (expected_logprob(model), ["1"])

        assert ask("/sleep?level=2", {}) == {"is_sleeping": True} and ask("/v1/completions", {"prompt": "a"}) == 503
        assert ask("/wake_up?tags=weights&tags=kv_cache", {}) == ask("/is_sleeping") == {"is_sleeping": False}
        (tmp_path / "new").rename(tmp_path / "moved")
        os.kill(next(each["pid"] for each in ask("/status")["processes"] if each["role"] == "rank"), signal.SIGKILL)
        assert written() == new

        assert ask("/update_weights_from_disk", {"model_path": str(folder), "weight_version": "first"})["success"]
        assert written() == (expected_logprob(base), ["first"]) and ask("/weight_info") == {"weight_version": "first"}


def test_the_routes_are_shut_by_default():
    with serve(trace=[[]]) as server:
        status, data = server.ask("/pause", {})
        assert status == 403 and b"--server-dev-mode" in data


def test_an_llm_takes_tensors():
    (folder, base), model = speaking_llama(), trained()
    with tailrace.LLM(folder, enable_sleep_mode=True, max_num_seqs=2, max_queued_requests=2) as llm:

        def written():
            result = llm.generate(PROMPT, tailrace.SamplingParams(max_tokens=1, temperature=0, logprobs=0))
            return result.outputs[0].cumulative_logprob, result.weight_versions

        assert llm.reload_weights(model.state_dict()) == "1" and written() == (expected_logprob(model), ("1",))
        with pytest.raises(ValueError, match="has no tensor"):
            llm.reload_weights({"model.norm.weight": torch.ones(96)})
        with pytest.raises(ValueError, match="later"):
            llm.pause_generation(mode="later")
        results = [llm.generate_async(PROMPT, tailrace.SamplingParams(max_tokens=2)) for _ in range(20)]
        llm.sleep(2, mode="wait")  # most of them are still on this side
        assert all(result.result().finished for result in results)
        llm.reload_weights(base.named_parameters(), version="base")
        assert llm.is_sleeping() and llm.is_paused() and llm.server_info()["weight_version"] == "base"
        llm.wake_up()
        assert llm.reset_prefix_cache() and written() == (expected_logprob(base), ("base",))
    with pytest.raises(tailrace.EngineError):
        llm.resume_generation()


def test_the_example_of_an_rl_loop(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["rl_loop.py", "--steps", "2", "--samples", "3"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "rl_loop.py"), run_name="__main__")
    steps = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("weights")]
    assert [words[1] for words in steps] == ["0:", "1:"]
    assert all(float(words[-1]) < 0.05 for words in steps), "the engine and the trainer disagree"
