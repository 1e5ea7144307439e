"""What is asked of the model and what comes back, in token ids. Only workers validate these: the engine trusts them."""

from enum import IntEnum
from typing import Literal

from msgspec import Struct

from tailrace.ipc.pooling import Segments
from tailrace.ipc.token_ids import TokenIds

LAUNCH_VERSION = "0"  # of the weights that an engine starts with


class Grammar(Struct, frozen=True, omit_defaults=True):
    """`json_schema` and `choice` hold JSON text; `grammar` is Lark or GBNF."""

    kind: Literal["json_schema", "regex", "choice", "grammar", "structural_tag"]
    text: str
    strict_schemas: tuple[str, ...] = ()  # JSON schemas within it that must be enforced in full, or else refused


class Thinking(Struct, frozen=True):
    """Output between the two tags is free of the grammar, and is closed by force after `max_tokens`."""

    opening: str
    closing: str
    is_open: bool  # the prompt has opened it
    max_tokens: int | None = None


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A request's sampling parameters."""

    max_tokens: int | None = None  # None: the rest of the context
    min_tokens: int = 0  # EOS and stop ids are not drawn, and end nothing, among this many first tokens
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # over prompt and output
    presence_penalty: float = 0.0  # over the output
    frequency_penalty: float = 0.0  # over the output
    logit_bias: dict[int, float] = {}
    banned: list[list[int]] = []  # the last id of each is never drawn right after the others
    seed: int | None = None
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    logprobs: int | None = None  # how many of the likeliest tokens to report; 0 is the chosen one alone
    prompt_logprobs: int | None = None
    grammar: Grammar | None = None
    thinking: Thinking | None = None


class Array(Struct, frozen=True):
    """A tensor as row-major, little-endian bytes."""

    dtype: str
    shape: list[int]
    data: bytes


class Image(Struct, frozen=True):
    """One preprocessed image, whose embeddings replace the prompt's tokens at `positions`."""

    digest: bytes  # of the arrays: the prefix cache tells images apart by it
    positions: list[int]
    arrays: dict[str, Array]  # none, on its way to a rank that has it in its cache
    # Its tokens stand in a grid of (rows, columns) for a RoPE with several axes, and the text after it goes on from
    # the longer side.
    grid: tuple[int, int] | None = None
    attends_both_ways: bool = False  # each of its tokens sees the later ones too, so no step may end among them


class Prompt(Struct, frozen=True, omit_defaults=True):
    token_ids: TokenIds
    images: list[Image] = []
    # Only for a model that pools. A whole prompt is computed in one step, and has nothing to do with the prefix cache.
    is_whole: bool = False
    segments: Segments | None = None


class Logprob(Struct, frozen=True, array_like=True, gc=False):
    """One position's logprobs, all finite. The top tokens come likeliest first."""

    logprob: float
    rank: int  # 1 is the likeliest
    top_ids: list[int] = []
    top_logprobs: list[float] = []


class Finish(IntEnum):
    """Why the scheduler ended a choice. Stop strings are the worker's business."""

    EOS = 1
    STOP_ID = 2
    LENGTH = 3


class Failure(Struct, frozen=True, omit_defaults=True):
    """Why a request ended without its result."""

    status: int  # as in HTTP
    message: str
