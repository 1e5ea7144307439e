"""What `generate`, `chat` and `batch` share: sampling flags, and a MODEL that may be a running server's address."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from tailrace.cli import compat_flags
from tailrace.cli.flags import add_settings, read_settings
from tailrace.errors import BadRequestError, RequestError
from tailrace.ipc.about import Scope
from tailrace.ipc.settings import ABOUT

if TYPE_CHECKING:
    from tailrace.api.session import Session

Json = dict[str, Any]

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_DEFAULT_MAX_TOKENS = 1024
_NUMBERS: dict[str, tuple[type, str]] = {
    "max_tokens": (int, f"the longest answer (default: {_DEFAULT_MAX_TOKENS})"),
    "min_tokens": (int, "the shortest answer"),
    "temperature": (float, "0 is greedy, the default unless --top-k, --top-p or --min-p is given"),
    "top_k": (int, "draw from this many of the likeliest tokens"),
    "top_p": (float, "draw from the likeliest tokens that hold this much probability"),
    "min_p": (float, "draw no token less likely than this share of the likeliest"),
    "repetition_penalty": (float, "above 1, tokens of the prompt and the answer are less likely to come again"),
    "presence_penalty": (float, "taken from the logit of each token that the answer has"),
    "frequency_penalty": (float, "the same, for each time that it has it"),
}
_FIELDS = (*_NUMBERS, "stop", "ignore_eos", "seed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    for name, (kind, text) in _NUMBERS.items():
        group.add_argument("--" + name.replace("_", "-"), type=kind, metavar="N", help=text)
    group.add_argument("--stop", action="append", metavar="TEXT", help="end the answer before this text; repeatable")
    group.add_argument("--ignore-eos", action="store_true", default=None, help="go on until --max-tokens")
    group.add_argument("--system", metavar="TEXT", help="the system message")
    add_settings(parser, Scope.OFFLINE)


def given_sampling(arguments: argparse.Namespace) -> Json:
    """As OpenAI's request fields."""
    fields = {name: value for name in _FIELDS if (value := getattr(arguments, name, None)) is not None}
    if "seed" in fields:
        fields["seed"] = read_settings(arguments).seed
    return fields


def sampling(arguments: argparse.Namespace) -> Json:
    """With the commands' own defaults."""
    fields = given_sampling(arguments)
    is_greedy = not fields.keys() & {"top_k", "top_p", "min_p"}
    max_tokens = max(_DEFAULT_MAX_TOKENS, fields.get("min_tokens", 0))
    return {"max_tokens": max_tokens} | ({"temperature": 0.0} if is_greedy else {}) | fields


def opening_messages(arguments: argparse.Namespace) -> list[Json]:
    return [] if arguments.system is None else [{"role": "system", "content": arguments.system}]


def is_address(model: str) -> bool:
    return "://" in model


def refuse_engine_flags(arguments: argparse.Namespace) -> None:
    of_the_engine = [name for name, about in ABOUT.items() if Scope.CLIENT not in about.scope]
    if names := vars(arguments).keys() & {*of_the_engine, *compat_flags.NAMES}:
        raise ValueError(f"--{min(names).replace('_', '-')} is set where the server starts, not by its clients")


@contextmanager
def open_session(arguments: argparse.Namespace) -> Iterator["Session"]:
    """With the engine at that address, or with one that lives as long as the block."""
    settings = read_settings(arguments)
    close: Callable[[], None]
    if is_address(settings.model):
        from tailrace.api.client import connect

        refuse_engine_flags(arguments)
        session = connect(settings.model, key_file=settings.key_file)
        close = partial(session.close, "the command has ended")
    else:
        from tailrace.api.engine_process import EngineProcess

        # Lines of statistics would appear in the middle of the answer.
        engine = EngineProcess(msgspec.structs.replace(settings, log_stats=False))
        session, close = engine.session, engine.close
    try:
        yield session
    except RequestError as error:
        raise ValueError(str(error)) from None
    finally:
        close()


def uses_template(session: "Session", arguments: argparse.Namespace) -> bool:
    """Whether a prompt goes in as a user's message: it does if the model has a chat template, and --raw is off."""
    is_templated = not arguments.raw
    try:
        if is_templated:
            session.ask("/tokenize", {"messages": [{"role": "user", "content": "Hello"}]})
    except BadRequestError as error:
        is_templated = "no chat template" not in str(error)
    if not is_templated and arguments.system is not None:
        raise ValueError("--system needs a chat template, and the prompt is sent without one")
    return is_templated


def as_request(prompt: str, is_templated: bool, arguments: argparse.Namespace) -> tuple[str, Json]:
    if is_templated:
        return CHAT, {"messages": [*opening_messages(arguments), {"role": "user", "content": prompt}]}
    return COMPLETIONS, {"prompt": prompt}


def as_json(body: Json) -> bytes:
    try:
        return msgspec.json.encode(body)
    except UnicodeEncodeError:
        raise BadRequestError("the text is not valid UTF-8", 400) from None


@contextmanager
def quiet_if_reader_leaves() -> Iterator[None]:
    """As under `| head`: exit the way that SIGPIPE would have."""
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would complain
        sys.exit(141)
