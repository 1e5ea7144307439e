"""A real server whose ranks each pose as a host, so that they can share one GPU, through the death of a rank."""

import os
import signal

from bench.gpu_models import TINY
from tests.gpu.collectives import as_a_host_of_its_own
from tests.hosts.network import two_hosts
from tests.servers import TAILRACE, wait_for

BODY = {"prompt": list(range(300, 340)), "max_tokens": 150, "seed": 1, "top_p": 0.9, "ignore_eos": True, "logprobs": 0}


def stream(server, after_the_first=lambda: None):
    """The text, and each token's logprob."""
    text, logprobs = "", []
    for event in server.events("/v1/completions", BODY):
        if event != "[DONE]":
            if not logprobs:
                after_the_first()
            [choice] = event["choices"]
            text += choice["text"]
            logprobs += (choice["logprobs"] or {}).get("token_logprobs", [])
    assert len(logprobs) == BODY["max_tokens"]
    return text, logprobs


def assert_a_stream_is_the_same_through_a_kill(device, size, folder, monkeypatch):
    monkeypatch.setenv("TEST_HOSTS", "loopback")
    TINY.write(model := folder / "model")
    with two_hosts(folder) as network:
        flags = [model, "--load-format", "dummy", "--device", device, "--port", 0, "--kv-cache-tokens", 1024]
        flags += ["--max-num-seqs", 4, "--max-num-batched-tokens", 32, "--num-threads", 1]
        flags += ["--num-postprocess-workers", 1, "--api-server-count", 1, "-tp", size, "--nnodes", size]
        flags += ["--master-addr", network.first.address, "--master-port", network.free_ports(1)]
        server, *_ = (
            network.first.run(
                *(TAILRACE, "serve", *flags, "--key-file", network.key, "--node-rank", rank),
                env=as_a_host_of_its_own(rank) | {"VLLM_BATCH_INVARIANT": "1"},
            )
            for rank in range(size)
        )
        expected, ranks = stream(server.wait_until_serving()), server.pids("rank")
        assert f"{device}, {device} kernels" in server.log and len(ranks) == size

        assert stream(server, lambda: os.kill(ranks[-1], signal.SIGKILL)) == expected
        wait_for(lambda: len(set(server.pids("rank")) - set(ranks)) == size, 200)
        assert stream(server) == expected
