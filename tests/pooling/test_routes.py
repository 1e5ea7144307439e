"""The routes, and the engine's promises, on the real all-MiniLM-L6-v2 and ms-marco-MiniLM-L6-v2 in memory."""

import base64
import random

import pytest
import torch
import transformers
from torch.nn.functional import normalize

from tailrace.ipc.commands import ReloadWeights
from tailrace.ipc.routes import ROUTES
from tailrace.workers.text.tokenizer import Tokenizer
from tests.pooling.rig import EMBEDDER, RERANKER, hub_folder, pooling_rig, scores, tokenizer_of, vectors
from tests.rig import Rig

TEXTS = ["Owls hunt at dusk.", "a", "", "Ünïcode, 北京, [SEP] and 🦉", "Beans climb. " * 45 + "Snails eat them."]
LONG = "Rain falls. " * 100
QUERY, DOCUMENTS = "When do owls hunt?", ["Beans need water.", "Owls hunt at dusk and by night.", "Owls are birds."]


@pytest.fixture(scope="module")
def embedder():
    return pooling_rig(hub_folder(EMBEDDER), dtype="auto", max_num_batched_tokens=64)


@pytest.fixture(scope="module")
def reranker():
    return pooling_rig(hub_folder(RERANKER), dtype="auto")


def test_embeddings_are_those_of_transformers(embedder):
    model = transformers.AutoModel.from_pretrained(hub_folder(EMBEDDER)).requires_grad_(False)
    ids = tokenizer_of(hub_folder(EMBEDDER))([*TEXTS, LONG], truncation=True, max_length=256).input_ids
    expected = normalize(torch.stack([model(torch.tensor([row])).last_hidden_state[0].mean(0) for row in ids]))
    found = vectors(embedder, [*TEXTS, LONG], truncate_prompt_tokens=-1)
    assert (found - expected).norm(dim=1).max() < 0.02
    assert torch.equal(vectors(embedder, ids), found)
    usage = embedder.ask("/v1/embeddings", {"input": ids}).json()["usage"]
    assert usage["prompt_tokens"] == usage["total_tokens"] == sum(map(len, ids))


def test_the_tokenizer_is_that_of_transformers_without_importing_it():
    ours, theirs = Tokenizer(hub_folder(RERANKER)), tokenizer_of(hub_folder(RERANKER))
    assert [ours.encode(text) for text in TEXTS] == theirs(TEXTS).input_ids
    assert "huggingface" not in vars(ours)


def test_the_options_of_an_embedding(embedder):
    [whole], [raw] = vectors(embedder, TEXTS[0]), vectors(embedder, TEXTS[0], use_activation=False)
    assert raw.norm() > 2 and torch.allclose(normalize(raw, dim=0), whole)
    assert torch.allclose(vectors(embedder, TEXTS[0], dimensions=64)[0], normalize(whole[:64], dim=0))
    [row] = embedder.ask("/v1/embeddings", {"input": TEXTS[0], "encoding_format": "base64"}).json()["data"]
    assert base64.b64decode(row["embedding"]) == whole.numpy().tobytes()
    for side, kept in (("right", "one two"), ("left", "two three")):
        cut = vectors(embedder, "one two three", truncate_prompt_tokens=4, truncation_side=side)
        assert torch.equal(cut, vectors(embedder, kept))
    assert torch.equal(vectors(embedder, "[CLS] a [SEP]", add_special_tokens=False), vectors(embedder, "a"))


def test_scores_are_those_of_transformers_and_rerank_sorts_them(reranker):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(hub_folder(RERANKER)).requires_grad_(False)
    pairs = tokenizer_of(hub_folder(RERANKER))([QUERY] * 3, DOCUMENTS, padding=True, return_tensors="pt")
    found = scores(reranker, QUERY, DOCUMENTS)
    torch.testing.assert_close(found, model(**pairs).logits[:, 0], atol=0.1, rtol=0)  # its config asks for no sigmoid
    assert torch.allclose(scores(reranker, [QUERY] * 3, DOCUMENTS, use_activation=True), found.sigmoid())
    assert torch.equal(
        scores(reranker, QUERY, DOCUMENTS[1], max_tokens_per_doc=2), scores(reranker, QUERY, "Owls hunt")
    )

    body = {"query": QUERY, "documents": [{"text": DOCUMENTS[0]}, *DOCUMENTS[1:]]}
    answer = reranker.ask("/v1/rerank", body | {"top_n": 2}).json()
    best = [{"index": at, "relevance_score": found[at].item(), "document": {"text": DOCUMENTS[at]}} for at in (1, 2)]
    assert (answer["results"], answer["usage"]["total_tokens"]) == (best, pairs.attention_mask.sum())
    results = reranker.ask("/v2/rerank", body | {"return_documents": False, "top_n": 0}).json()["results"]
    assert [sorted(result) for result in results] == [["index", "relevance_score"]] * 3


def test_the_same_bits_in_any_batch(embedder, reranker):
    chance = random.Random(0)
    texts = [" ".join(chance.choices(" ".join(TEXTS).split(), k=count)) for count in (1, 3, 14, 15, 16, 31, 70)]
    for ask in (lambda given: vectors(embedder, given), lambda given: scores(reranker, QUERY, given)):
        alone = torch.cat([ask([text]) for text in texts])
        for _ in range(3):
            order = chance.choices(range(len(texts)), k=9)
            assert torch.equal(ask([texts[at] for at in order]), alone[order])
    assert not embedder.scheduler.totals.cached_tokens


@pytest.mark.parametrize("victim", ["worker", "rank"])
def test_an_answer_outlives_a_process(embedder, victim):
    body = {"input": [f"number {number}" for number in range(150)]}  # large enough to be written off the loop
    expected = embedder.ask("/v1/embeddings", body).json()["data"]
    totals = embedder.scheduler.totals
    answer, before = embedder.submit("/v1/embeddings", body), totals.prompt_tokens
    for num_tokens in (100, 250, 400):
        embedder.run_until(lambda num_tokens=num_tokens: totals.prompt_tokens > before + num_tokens)
        if victim == "rank":
            embedder.replace_ranks(has_crashed=True)
        else:
            embedder.kill_worker(*embedder.workers)
            embedder.add_worker()
    embedder.settle()
    assert answer.json()["data"] == expected and len(answer.ends) == 1
    status = embedder.status()
    assert status.kv_blocks.free == status.kv_blocks.total and not len(embedder.scheduler._event_logs)


def test_a_query_does_not_wait_for_a_large_request_and_an_abort_frees_all(embedder):
    large, request_id = embedder.submit("/v1/embeddings", {"input": ["a"] * 4096}), len(embedder.answers) - 1
    before = embedder.scheduler.totals.prompt_tokens
    embedder.run_until(lambda: embedder.scheduler.totals.prompt_tokens > before)
    vectors(embedder, QUERY)
    assert not large.ends
    embedder.abort(request_id)
    embedder.run_until(lambda: not len(embedder.scheduler._event_logs))
    assert not embedder.status().requests.waiting


def test_a_request_is_counted_before_it_is_spent():
    rig = pooling_rig(hub_folder(EMBEDDER), load_format="dummy", max_request_memory=2**25)
    answer = rig.ask("/v1/embeddings", {"input": ["a"] * 4096})
    assert answer.status == 400 and "--max-request-memory" in answer.error.message and not rig.rank.plans


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "input"),
        ({"input": None}, "input must be"),
        ({"input": []}, "from 1 to 4096 inputs"),
        ({"input": ["a"] * 4097}, "from 1 to 4096 inputs"),
        ({"input": [[]]}, "is empty"),
        ({"input": [30522]}, "token id 30522"),
        ({"input": [-1]}, "token id -1"),
        ({"input": [1, "a"]}, "must hold token ids"),
        ({"input": ["a", LONG]}, "input at index 1: the input has 302 tokens"),
        ({"input": "a", "truncate_prompt_tokens": 257}, "from 1 to 256"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "cannot be cut to 2 tokens"),
        ({"input": "a", "dimensions": 385}, "from 1 to 384"),
        ({"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        ({"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        ({"input": "a", "normalized": False}, "normalized"),
        ({"input": "a", "instruction": "b"}, "instruction"),
        ({"input": "a", "prompt_name": "query"}, "no prompt named 'query'"),
        ({"messages": [{"role": "user", "content": "a"}]}, "messages is not supported"),
    ],
)
def test_a_bad_embedding_request_is_told_why(embedder, body, message):
    answer = embedder.ask("/v1/embeddings", body)
    assert answer.status == 400 and message in answer.error.message


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("/rerank", {"documents": ["a"]}, "query"),
        ("/rerank", {"query": "a", "documents": ["a"], "top_k": 1}, "top_k"),
        ("/rerank", {"query": "a", "documents": []}, "from 1 to 4096 documents"),
        ("/rerank", {"query": "a", "documents": [{"image": "a"}]}, "image"),
        ("/rerank", {"query": "a", "documents": ["a"], "top_n": -1}, "top_n"),
        ("/rerank", {"query": LONG, "documents": ["a", LONG]}, "document at index 1: the input has 603 tokens"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["a"] * 3}, "2 queries for 3 documents"),
        ("/score", {"text_1": "a", "queries": "a", "documents": "a"}, "exactly one of queries"),
        ("/score", {"queries": "a", "documents": [1]}, "a text or a list of texts"),
    ],
)
def test_a_bad_scoring_request_is_told_why(reranker, route, body, message):
    answer = reranker.ask(route, body)
    assert answer.status == 400 and message in answer.error.message


def test_a_route_that_the_model_cannot_serve_says_what_it_is_for(embedder, reranker):
    rigs = {"generate": (Rig(), "/v1/chat/completions"), "embed": (embedder, "/v1/embeddings")}
    rigs["score"] = reranker, "/v1/rerank"
    for task, (rig, its_route) in rigs.items():
        for path in (path for path, route in ROUTES.items() if route.task not in (task, None)):
            error = rig.ask(path, {}).error
            assert error.status == 400 and its_route in error.message, (task, path)
    assert embedder.ask("/tokenize", {"prompt": "a"}).json()["tokens"] == [101, 1037, 102]


def test_an_answer_never_mixes_two_versions_of_the_weights():
    rig = pooling_rig(hub_folder(EMBEDDER), load_format="dummy", max_num_batched_tokens=8, server_dev_mode=True)
    answer = rig.submit("/v1/embeddings", {"input": ["a"] * 200})
    rig.run_until(lambda: rig.scheduler.totals.prompt_tokens)
    rig.operate(ReloadWeights("/new", "stamp"))
    rig.settle()
    assert answer.status == 503 and "send it again" in answer.error.message
    assert rig.ask("/v1/embeddings", {"input": ["a"] * 20}).json()["weight_versions"] == ["1"]
