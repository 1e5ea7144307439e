"""Embeddings and scores from Python, with vLLM's shapes of results. Each input is one request on the public routes."""

import base64
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from tailrace.api.llm_arguments import plain
from tailrace.api.session import Session, Ticket
from tailrace.errors import RequestError

Json = dict[str, Any]


@dataclass(kw_only=True)
class PoolingParams:
    """The options of `embed` and `score`. Each has the meaning of the HTTP field of its name."""

    dimensions: int | None = None
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    prompt_name: str | None = None
    instruction: str | None = None
    cache_salt: str | None = None


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True)
class EmbeddingRequestOutput:
    outputs: EmbeddingOutput
    num_prompt_tokens: int


@dataclass(frozen=True)
class ScoringRequestOutput:
    outputs: ScoringOutput
    num_prompt_tokens: int


def embed(
    session: Session, prompts: Iterable[str | list[int]], params: PoolingParams, use_tqdm: bool
) -> list[EmbeddingRequestOutput]:
    fields = _fields(params, "instruction", "embed") | {"encoding_format": "base64"}
    answers = _ask_all(session, "/v1/embeddings", [fields | {"input": [prompt]} for prompt in prompts], use_tqdm)
    return [
        EmbeddingRequestOutput(EmbeddingOutput(array("f", base64.b64decode(row["embedding"])).tolist()), num_tokens)
        for row, num_tokens in answers
    ]


def score(
    session: Session,
    queries: str | Iterable[str],
    documents: str | Iterable[str],
    params: PoolingParams,
    use_tqdm: bool,
) -> list[ScoringRequestOutput]:
    queries, documents = _texts(queries), _texts(documents)
    if len(queries) not in (1, len(documents)):
        raise ValueError(f"there are {len(queries)} queries for {len(documents)} documents: give one, or one for each")
    fields = _fields(params, "dimensions", "score")
    bodies = [fields | {"queries": queries[at % len(queries)], "documents": each} for at, each in enumerate(documents)]
    answers = _ask_all(session, "/v1/score", bodies, use_tqdm)
    return [ScoringRequestOutput(ScoringOutput(row["score"]), num_tokens) for row, num_tokens in answers]


def _texts(given: str | Iterable[str]) -> list[str]:
    texts = [given] if isinstance(given, str) else list(given)
    if not all(isinstance(text, str) for text in texts):
        raise TypeError("queries and documents are each a str or a list of them")
    return list(map(str, texts))  # numpy's subclass does not encode


def _fields(params: PoolingParams, meaningless: str, call: str) -> Json:
    if getattr(params, meaningless) is not None:
        raise ValueError(f"{call} takes no {meaningless}")
    return {name: plain(value) for name, value in vars(params).items() if value is not None}


def _ask_all(session: Session, route: str, bodies: list[Json], use_tqdm: bool) -> list[tuple[Json, int]]:
    """Each answer's one row, and its number of tokens. After an error or Ctrl-C, no request is left running."""
    from tqdm import tqdm

    tickets: list[Ticket] = []
    answers: list[tuple[Json, int]] = []
    try:
        for body in bodies:
            tickets.append(session.prepare(route, body))
            session.send(tickets[-1])
        for ticket in tqdm(tickets, unit="input", delay=0.5, disable=None if use_tqdm else True):
            answer = msgspec.json.decode(b"".join(ticket))
            answers.append((answer["data"][0], answer["usage"]["prompt_tokens"]))
    except BaseException as error:
        session.abort(tickets)
        if isinstance(error, RequestError) and len(bodies) > 1:
            error.add_note(f"in the input at index {len(answers)}")
        raise
    return answers
