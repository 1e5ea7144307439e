"""A real server with the OpenAI SDK and `tailrace batch`, and the Python API with an engine of its own."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

import tailrace
from tests.pooling.rig import EMBEDDER, RERANKER, hub_folder
from tests.servers import TAILRACE, serve, wait_for

TEXTS = ["Owls hunt at dusk.", "At nightfall an owl looks for prey.", "Tax is due in April."]


@pytest.fixture(scope="module")
def server():
    with serve(model=hub_folder(EMBEDDER)) as server:
        yield server


def embed(server, given, **options):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        return [
            row.embedding for row in client.embeddings.create(model=hub_folder(EMBEDDER), input=given, **options).data
        ]


def test_the_openai_sdk(server):
    first, *others = vectors = embed(server, TEXTS)
    alike, unlike = (sum(a * b for a, b in zip(first, other, strict=True)) for other in others)
    assert alike > 0.5 > 0.2 > unlike
    assert embed(server, TEXTS, encoding_format="float") == vectors
    assert len(embed(server, TEXTS[0], dimensions=32)[0]) == 32
    with pytest.raises(openai.BadRequestError, match="truncate_prompt_tokens"):
        embed(server, "word " * 300)
    with tailrace.Client(server.status()["endpoint"]) as client:
        assert [each.outputs.embedding for each in client.embed(TEXTS)] == vectors
        assert client.embed([101, 1037, 102]) == client.embed("a")
        assert len(client.embed("a", dimensions=np.int64(8))[0].outputs.embedding) == 8


def test_batch_embeds_requests_and_lines_of_text(server, tmp_path):
    requests = [{"custom_id": "a", "url": "/v1/embeddings", "body": {"input": TEXTS[0]}}, {"body": {"input": TEXTS[1]}}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, requests)))
    (tmp_path / "in.txt").write_text("\n".join(TEXTS[:2]))
    for name in ("in.jsonl", "in.txt"):
        lines = subprocess.check_output([TAILRACE, "batch", server.status()["endpoint"], tmp_path / name]).splitlines()
        assert [json.loads(line)["response"]["body"]["data"][0]["embedding"] for line in lines] == embed(
            server, TEXTS[:2]
        )


def test_a_request_outlives_its_worker_and_its_rank(server):
    texts = [f"{number}: {' '.join(TEXTS)}" for number in range(200)]
    expected, victims = embed(server, texts), [*server.pids("worker"), *server.pids("rank")]
    with ThreadPoolExecutor(1) as pool:
        os.kill(victims[-1], signal.SIGSTOP)  # so that the request is surely open when they die
        answer = pool.submit(embed, server, texts)
        wait_for(lambda: server.status()["requests"]["running"])
        for pid in victims:
            os.kill(pid, signal.SIGKILL)
        assert answer.result() == expected
    wait_for(server.is_idle)


def test_an_llm_scores_on_two_ranks():
    with tailrace.LLM(hub_folder(RERANKER), tensor_parallel_size=2) as llm:
        best, good, bad = (each.outputs.score for each in llm.score("When do owls hunt?", TEXTS))
        assert best > good > bad
        [one] = llm.score(["When do owls hunt?"], TEXTS[0], use_activation=True)
        assert 0.9 < one.outputs.score < 1 and one.num_prompt_tokens == 13
        with pytest.raises(tailrace.BadRequestError, match="truncate_prompt_tokens") as caught:
            llm.score("a", ["b", "word " * 600])
        assert caught.value.__notes__ == ["in the input at index 1"]
        for call in (llm.embed, llm.generate):
            with pytest.raises(tailrace.BadRequestError, match="is a reranker"):
                call("a")
