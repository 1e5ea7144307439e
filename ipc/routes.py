"""The table of routes. The HTTP gateway serves the paths in it, and the workers call their handlers."""

from dataclasses import dataclass
from typing import Literal

from tailrace.ipc import priority
from tailrace.ipc.api_errors import ANTHROPIC_ERRORS, OPENAI_ERRORS, RESPONSES_ERRORS, ErrorShape

_ADAPTER_HEADERS = ("x-amzn-sagemaker-adapter-identifier", "x-amzn-sagemaker-custom-attributes")


@dataclass(frozen=True)
class Route:
    method: Literal["GET", "POST"] | None  # None: it is not served over HTTP
    handler: str  # "module:function" under workers/protocols/. A worker imports it when it is first asked for.
    errors: ErrorShape = OPENAI_ERRORS
    # The HTTP headers that reach the handler:
    headers: tuple[str, ...] = ("content-type", "x-request-id", *priority.HEADERS, *_ADAPTER_HEADERS)
    task: Literal["generate", "embed", "score"] | None = "generate"  # what the model must be for; None: anything


ROUTES = {
    "/v1/chat/completions": Route("POST", "openai.chat:chat"),
    "/v1/completions": Route("POST", "openai.completions:completions"),
    "/v1/responses": Route("POST", "openai.responses.request:responses", RESPONSES_ERRORS),
    "/v1/responses/input_tokens": Route("POST", "openai.responses.request:input_tokens", RESPONSES_ERRORS),
    "/v1/messages": Route("POST", "anthropic.messages:messages", ANTHROPIC_ERRORS),
    "/v1/messages/count_tokens": Route("POST", "anthropic.messages:count_tokens", ANTHROPIC_ERRORS),
    "/v1/embeddings": Route("POST", "pooling.embeddings:embeddings", task="embed"),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), Route("POST", "pooling.scores:rerank", task="score")),
    **dict.fromkeys(("/score", "/v1/score"), Route("POST", "pooling.scores:score", task="score")),
    "/v1/models": Route("GET", "openai.models:models", task=None),
    "/tokenize": Route("POST", "openai.tokenize:tokenize", task=None),
    "/detokenize": Route("POST", "openai.tokenize:detokenize", task=None),
    "/tokenizer_info": Route("GET", "openai.tokenize:tokenizer_info", task=None),
    "/version": Route("GET", "native.version:version", task=None),
    "/invocations": Route("POST", "lmi.invocations:invocations"),
    "/": Route("POST", "lmi.invocations:text_generation"),
    "/generate": Route("POST", "lmi.invocations:text_generation"),
    "/generate_stream": Route("POST", "lmi.invocations:text_generation"),
    "generate": Route(None, "native.generate:generate"),
    "_grpc/Generate": Route(None, "grpc.request:read_request"),
    "_grpc/GetModelInfo": Route(None, "grpc.model_info:describe_model", task=None),
}
