"""What `generate`, `chat` and `batch` share: sampling flags, and a MODEL that may be a running server's address."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from tailrace.cli.flags import add_settings, from_flags
from tailrace.cli.variables import client_key
from tailrace.errors import BadRequestError, RequestError
from tailrace.ipc.about import Scope, flag_of
from tailrace.ipc.settings import ABOUT, Settings
from tailrace.ipc.textfile import read_text

if TYPE_CHECKING:
    from tailrace.api.http_server import HttpServer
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
        group.add_argument(flag_of(name), type=kind, metavar="N", help=text)
    group.add_argument("--stop", action="append", metavar="TEXT", help="end the answer before this text; repeatable")
    group.add_argument("--ignore-eos", action="store_true", default=None, help="go on until --max-tokens")
    group.add_argument("--json-schema", metavar="JSON", help="the answer follows this schema, or the one in this file")
    group.add_argument("--system", metavar="TEXT", help="the system message")
    add_settings(parser, Scope.OFFLINE)


def add_api_key(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--api-key", dest="token", metavar="KEY", help="for HTTP (default: TAILRACE_API_KEY)")


def given_sampling(arguments: argparse.Namespace, settings: Settings) -> Json:
    """As OpenAI's request fields."""
    fields = {name: value for name in _FIELDS if (value := getattr(arguments, name, None)) is not None}
    if "seed" in fields:
        fields["seed"] = settings.seed
    if arguments.json_schema is not None:
        schema = {"name": "answer", "schema": _read_schema(arguments.json_schema)}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    return fields


def _read_schema(given: str) -> Json:
    try:
        return msgspec.json.decode(given if given.lstrip().startswith("{") else read_text(given), type=Json)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"--json-schema takes a JSON object, or a file that holds one: {error}") from None


def sampling(arguments: argparse.Namespace, settings: Settings) -> Json:
    """With the commands' own defaults."""
    fields = given_sampling(arguments, settings)
    is_greedy = not {*fields, *settings.override_generation_config} & {"temperature", "top_k", "top_p", "min_p"}
    max_tokens = max(_DEFAULT_MAX_TOKENS, fields.get("min_tokens", 0))
    return {"max_tokens": max_tokens} | ({"temperature": 0.0} if is_greedy else {}) | fields


def opening_messages(arguments: argparse.Namespace) -> list[Json]:
    return [] if arguments.system is None else [{"role": "system", "content": arguments.system}]


def is_address(model: str) -> bool:
    return "://" in model


def is_http(model: str) -> bool:
    return model.startswith(("http://", "https://"))


def join_job(settings: Settings) -> bool:
    """Whether other tasks wait for this command's engine. On those it never returns, so call it before touching the
    input or the output: they are the first task's alone.
    """
    if is_address(settings.model):
        return False
    from tailrace.launcher.multinode.topology import find_task, serve_if_not_first

    serve_if_not_first(settings)
    return find_task(settings) is not None


def refuse_engine_flags(arguments: argparse.Namespace) -> None:
    for entry in from_flags(arguments):
        if entry.name not in ABOUT or Scope.CLIENT not in ABOUT[entry.name].scope:
            raise ValueError(f"{entry.written} is set where the server starts, not by its clients")


@contextmanager
def open_http(arguments: argparse.Namespace, url: str, silence_seconds: float | None) -> Iterator["HttpServer"]:
    from tailrace.api.http_server import HttpServer

    refuse_engine_flags(arguments)
    try:
        yield HttpServer(url, arguments.token or client_key(os.environ), silence_seconds)
    except RequestError as error:
        raise ValueError(str(error)) from None


def model_cards(server: "Session | HttpServer") -> list[Json]:
    """The base model's is the first."""
    try:
        cards: list[Json] = msgspec.json.decode(server.ask("/v1/models", None))["data"]
        return [card | {"id": str(card["id"])} for card in cards or [{}]]
    except (msgspec.DecodeError, LookupError, TypeError):
        raise ValueError("the server does not list its models as an OpenAI server would") from None


@contextmanager
def open_session(arguments: argparse.Namespace, settings: Settings) -> Iterator["Session"]:
    """With the engine at that address, or with one that lives as long as the block."""
    if getattr(arguments, "token", None) is not None:
        raise ValueError("--api-key is for a server's http:// address")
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


def uses_template(session: "Session | HttpServer", arguments: argparse.Namespace) -> bool:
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
