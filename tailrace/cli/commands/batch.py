"""Run a file of requests: OpenAI Batch JSONL, or one prompt a line. Running it again resumes it."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING

from tailrace.cli import client_options
from tailrace.cli.client_options import Json
from tailrace.cli.flags import read_settings
from tailrace.cli.words import add_word
from tailrace.errors import BadRequestError
from tailrace.ipc.settings import Settings

if TYPE_CHECKING:
    from tailrace.api.http_server import HttpServer
    from tailrace.api.session import Session
    from tailrace.batch.items import Item
    from tailrace.batch.results import Results

ALIASES = ("run-batch",)  # vLLM's name
_EMBEDDINGS = "/v1/embeddings"
_MAX_OPEN = 2048  # several times what a replica runs at once, so that it never waits for the next request
_MAX_OPEN_OVER_HTTP = 256  # each has a thread and a connection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    client_options.add_arguments(parser)
    add_word(parser, "input", "IN", "the requests; - is standard input", "-i", "--input-file")
    add = parser.add_argument
    add("-o", "--output", "--output-file", metavar="OUT", default="-", help="the results (default: standard output)")
    add("--overwrite", action="store_true", help="start afresh, whatever OUT holds")
    add("--retry-errors", action="store_true", help="run the requests again whose rows in OUT are errors")
    add("--max-concurrency", type=int, metavar="N", help="requests open at once, to leave room on a live server")
    add("--no-yield", dest="yields", action="store_false", help="do not let a server's other requests go first")
    add("--input-format", choices=("jsonl", "text"), help="default: by its name and its first line")
    add("--raw", action="store_true", help="continue each text line without the chat template")
    client_options.add_api_key(parser)


def run(arguments: argparse.Namespace) -> None:
    from tailrace.batch.items import count_items
    from tailrace.batch.results import open_results

    settings = read_settings(arguments)
    has_other_tasks = client_options.join_job(settings)
    source = "/dev/stdin" if arguments.input == "-" else arguments.input
    if urls := [path for path in (source, arguments.output) if client_options.is_http(path)]:
        raise ValueError(f"{urls[0]} is a URL, and a batch reads and writes only files")
    if arguments.max_concurrency is not None and arguments.max_concurrency < 1:
        raise ValueError("--max-concurrency must be at least 1")
    total = count_items(source)
    if arguments.retry_errors and (total is None or arguments.output == "-"):
        raise ValueError("--retry-errors reads IN and OUT again, so both must be files")
    items = _read_items(arguments, settings, source)
    with (
        client_options.quiet_if_reader_leaves(),
        open_results(arguments.output, source, arguments.overwrite) as results,
    ):
        results.read_finished(items, arguments.retry_errors)
        if arguments.retry_errors:
            items = islice(_read_items(arguments, settings, source), results.num_rows, None)
        try:
            if first := next(items, None):
                _run(arguments, settings, first.is_text, chain([first], items), results, total)
            elif has_other_tasks:  # they exit when an engine stops, and would fail the job if none ever came
                with client_options.open_session(arguments, settings):
                    pass
        finally:
            if results.has_rows:
                print(results.summary(total), file=sys.stderr)


def _read_items(arguments: argparse.Namespace, settings: Settings, source: str) -> Iterator["Item"]:
    """A file that cannot be a batch is refused here, before OUT is made."""
    from tailrace.batch.items import read_items

    model = None if client_options.is_address(settings.model) else settings.model.rstrip("/")
    flags = [model, client_options.given_sampling(arguments, settings), arguments.system, arguments.raw]
    first = next(items := read_items(source, arguments.input_format, flags))
    if not first.is_text and (arguments.raw or arguments.system is not None):
        raise ValueError("--raw and --system are for text files; a JSONL line brings its own prompt or messages")
    return chain([first], items)


def _run(
    arguments: argparse.Namespace,
    settings: Settings,
    is_text: bool,
    items: Iterator["Item"],
    results: "Results",
    total: int | None,
) -> None:
    from tailrace.batch.provenance import Served
    from tailrace.batch.runner import run_items
    from tailrace.batch.senders import send

    opening: AbstractContextManager[Session | HttpServer]
    if is_http := client_options.is_http(settings.model):
        opening = client_options.open_http(arguments, settings.model, None)  # a whole answer may take any time
    else:
        opening = client_options.open_session(arguments, settings)
    with opening as server:
        cards = client_options.model_cards(server)
        by_name = {card["id"]: card.get("fingerprint") for card in cards}
        served = Served(list(by_name), cards[0].get("fingerprint"), by_name)
        named = {"model": served.names[0]} if is_http else {}
        request = _requests(arguments, settings, is_text, server, named, cards[0])
        results.begin(served)
        max_open = arguments.max_concurrency or (
            _MAX_OPEN_OVER_HTTP if is_http else _MAX_OPEN * settings.data_parallel_size
        )
        yields = arguments.yields and client_options.is_address(settings.model)
        run_items(items, lambda item, done: send(server, yields, *request(item), done), results, max_open, total)


def _requests(
    arguments: argparse.Namespace,
    settings: Settings,
    is_text: bool,
    server: "Session | HttpServer",
    named: Json,
    card: Json,
) -> Callable[["Item"], tuple[str, bytes]]:
    given = client_options.given_sampling(arguments, settings)
    if is_text and _embeds(server, card):
        if given or arguments.system is not None:
            raise ValueError("the model embeds, so --system and the flags for sampling do not apply")
        return lambda item: (_EMBEDDINGS, client_options.as_json(named | {"input": item.prompt}))
    is_templated = is_text and client_options.uses_template(server, arguments)
    defaults = client_options.sampling(arguments, settings) if is_text else given
    return partial(_request, arguments, named | defaults, is_templated)


def _embeds(server: "Session | HttpServer", card: Json) -> bool:
    """Another server may not name its model's task. It is then tried, which leaves a refusal in its log."""
    if card.get("owned_by") == "tailrace" and "task" in card:
        return bool(card["task"] == "embed")
    try:
        server.ask(_EMBEDDINGS, {"input": "Hello"})
    except BadRequestError:
        return False
    return True


def _request(arguments: argparse.Namespace, defaults: Json, is_templated: bool, item: "Item") -> tuple[str, bytes]:
    route, body = (
        (item.url, item.body)
        if item.prompt is None
        else client_options.as_request(item.prompt, is_templated, arguments)
    )
    if "seed" in defaults:  # one for each line, so that a resumed run draws what an unbroken one would
        defaults = defaults | {"seed": defaults["seed"] + item.number - 1}
    return route, client_options.as_json(defaults | body)
