"""The native response format: a chunk's data is one or more of these msgpack maps, end to end."""

from typing import Any

from msgspec import Struct

from tailrace.ipc.generation import Logprob

WITHHELD_ID = -1  # stands for every token under an output filter


class Begun(Struct, tag="start"):
    id: str
    seed: int
    prompt_token_ids: list[int]
    created: int = 0


class CallPiece(Struct, omit_defaults=True):
    """Only the first piece of a tool call has its id and name."""

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None


class Added(Struct, tag="delta", omit_defaults=True, gc=False):
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob] | None = None  # from the prompt's second token on
    reasoning: str = ""
    tool_calls: list[CallPiece] | None = None
    token_bytes: list[tuple[int, bytes]] | None = None  # of each id in `logprobs`


class Counted(Struct, tag="usage", omit_defaults=True):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    weight_versions: tuple[str, ...] | None = None  # left out for the weights of the launch alone


class Postprocessed(Struct, tag="postprocessed", omit_defaults=True):
    """What one call of a post-processor returned."""

    result: Any
    is_object: bool = False  # its fields were attributes, not keys


Record = Begun | Added | Counted | Postprocessed


class PostProcessor(Struct, kw_only=True, forbid_unknown_fields=True):
    """A request's `post_processor` field. Both names must be ones that the operator registered."""

    name: str | None = None  # None: the client runs it, and needs only deltas parsed as `args` say
    args_class: str = "PostprocArgs"
    args: dict[str, Any] = {}
    request_id: int = 0
    sampling_params: dict[str, Any] = {}
