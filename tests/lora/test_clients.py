"""Adapters in a real server on two ranks, and in an `LLM`."""

import json
import os
import shutil
import signal

import pytest
import torch

import tailrace
from tests.lora.rig import save_adapter, speaking_llama
from tests.servers import serve

PROMPT = list(range(300, 340))
KEY = {"Authorization": "Bearer secret"}


def expected_logprob(model):
    with torch.inference_mode():
        return pytest.approx(model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0).max().item(), abs=0.05)


def test_a_server_loads_lists_and_unloads_adapters_which_outlive_their_folders_and_the_ranks():
    folder, base = speaking_llama()
    (fern, with_fern), (moss, with_moss) = (save_adapter(base, seed, lora_alpha=16) for seed in (1, 2))
    flags = ("-tp", 2, "--enable-lora", "--lora-modules", f"fern={fern}", "--api-key", "secret")
    with serve(*flags, model=folder, env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}) as server:

        def call(path, body=None):
            status, data = server.ask(path, body, KEY)
            assert status == 200, data
            return json.loads(data) if data.startswith(b"{") else data

        def logprob(name):
            answer = call(
                "/v1/completions", {"model": name, "prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 0}
            )
            assert answer["model"] == name
            return answer["choices"][0]["logprobs"]["token_logprobs"][0]

        load = {"lora_name": "moss", "lora_path": str(moss)}
        assert server.ask("/v1/load_lora_adapter", load)[0] == 401
        status, data = server.ask("/v1/load_lora_adapter", load | {"lora_path": str(folder)}, KEY)
        assert status == 400 and b"has no adapter_config.json" in data
        assert b"Success" in call("/v1/load_lora_adapter", load)
        assert server.ask("/v1/load_lora_adapter", load, KEY)[0] == 400
        assert [card["id"] for card in call("/v1/models")["data"]] == [str(folder), "fern", "moss"]
        before = logprob("fern"), logprob("moss")
        assert before == (expected_logprob(with_fern), expected_logprob(with_moss))

        call("/models/any/adapters", {"name": "ivy", "src": str(fern)})
        assert logprob("ivy") == before[0]
        call("/models/any/adapters/ivy/update", {"src": str(moss)})
        assert logprob("ivy") == before[1] and call("/adapters/ivy") == {"name": "ivy", "src": str(moss)}

        for each in (fern, moss):
            shutil.rmtree(each)
        for process in call("/status")["processes"]:
            if process["role"] == "worker" or (process["role"], process["index"]) == ("rank", 0):
                os.kill(process["pid"], signal.SIGKILL)
        assert (logprob("fern"), logprob("moss")) == before
        call("/v1/unload_lora_adapter", {"lora_name": "moss"})
        assert [each["name"] for each in call("/adapters")["adapters"]] == ["fern", "ivy"]
        assert server.ask("/v1/completions", {"model": "moss", "prompt": "a"}, KEY)[0] == 404


def test_the_routes_that_read_files_are_shut_unless_the_operator_opens_them():
    with serve("--enable-lora", trace=[[]]) as server:
        status, data = server.ask("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "b"})
        assert status == 403 and b"--allow-runtime-lora-updating" in data
        assert server.call("/adapters") == {"adapters": []}
        assert server.ask("/invocations?adapter=fern", {"inputs": "Hi"})[0] == 404


def test_an_llm_reads_a_folder_once_for_each_id():
    folder, base = speaking_llama()
    (path, first), (other, second) = (save_adapter(base, seed, lora_alpha=16) for seed in (1, 2))
    old, new = (tailrace.LoRARequest("policy", number, path) for number in (1, 2))
    params = tailrace.SamplingParams(max_tokens=1, temperature=0, logprobs=0)
    with tailrace.LLM(folder, enable_lora=True) as llm:

        def logprobs(*requests):
            results = llm.generate([PROMPT] * len(requests), params, lora_request=requests)
            return [result.outputs[0].cumulative_logprob for result in results]

        assert logprobs(old, None) == [expected_logprob(first), expected_logprob(base)]
        shutil.copytree(other, path, dirs_exist_ok=True)
        assert logprobs(old, new) == [expected_logprob(first), expected_logprob(second)]
        llm.unload_lora(old)
        assert logprobs(old) == [expected_logprob(second)]
        assert llm.chat([{"role": "user", "content": "Hi"}], params, lora_request=new).finished
        with pytest.raises(tailrace.BadRequestError, match="'ivy' does not exist"):
            logprobs(tailrace.LoRARequest("ivy"))
        with pytest.raises(ValueError, match="cannot find the LoRA adapter"):
            logprobs(tailrace.LoRARequest("ivy", 3, path / "nowhere"))
        with tailrace.Client(llm.endpoint) as client, pytest.raises(ValueError, match="cannot make an engine read"):
            client.generate(PROMPT, lora_request=new)
