"""Run a file of requests: OpenAI Batch JSONL, or one prompt a line. Running it again resumes it."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from tailrace.cli import client_options
from tailrace.cli.client_options import Json
from tailrace.errors import BadRequestError

if TYPE_CHECKING:
    from tailrace.api.session import Session
    from tailrace.batch.items import Item

_EMBEDDINGS = "/v1/embeddings"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    client_options.add_arguments(parser)
    parser.add_argument("input", metavar="IN", help="the requests; - is standard input")
    parser.add_argument("-o", "--output", metavar="OUT", default="-", help="the results (default: standard output)")
    parser.add_argument("--overwrite", action="store_true", help="start afresh, whatever OUT holds")
    parser.add_argument("--input-format", choices=("jsonl", "text"), help="default: by its name and its first line")
    parser.add_argument("--raw", action="store_true", help="continue each text line without the chat template")


def run(arguments: argparse.Namespace) -> None:
    from itertools import chain

    from tailrace.batch.items import count_items, read_items
    from tailrace.batch.results import open_results
    from tailrace.batch.runner import run_items

    source = "/dev/stdin" if arguments.input == "-" else arguments.input
    given, for_text = client_options.given_sampling(arguments), client_options.sampling(arguments)
    model = None if client_options.is_address(arguments.model) else arguments.model.rstrip("/")
    total = count_items(source)
    items = read_items(source, arguments.input_format, [model, given, arguments.system, arguments.raw])
    first = next(items)
    if not first.is_text and (arguments.raw or arguments.system is not None):
        raise ValueError("--raw and --system are for text files; a JSONL line brings its own prompt or messages")
    items = chain([first], items)
    with (
        client_options.quiet_if_reader_leaves(),
        open_results(arguments.output, source, arguments.overwrite) as results,
    ):
        results.skip_finished(items)
        try:
            if unfinished := next(items, None):
                with client_options.open_session(arguments) as session:
                    request: Callable[[Item], tuple[str, bytes]]
                    if first.is_text and _embeds(session):
                        if given or arguments.system is not None:
                            raise ValueError("the model embeds, so --system and the flags for sampling do not apply")
                        request = _embedding_request
                    else:
                        is_templated = first.is_text and client_options.uses_template(session, arguments)
                        request = partial(_request, arguments, for_text if first.is_text else given, is_templated)
                    run_items(chain([unfinished], items), request, session, results, total)
        finally:
            if results.num_rows:
                print(results.summary(total), file=sys.stderr)


def _embeds(session: "Session") -> bool:
    try:
        session.ask(_EMBEDDINGS, {"input": "Hello"})
    except BadRequestError:
        return False
    return True


def _embedding_request(item: "Item") -> tuple[str, bytes]:
    return _EMBEDDINGS, client_options.as_json({"input": item.prompt})


def _request(arguments: argparse.Namespace, defaults: Json, is_templated: bool, item: "Item") -> tuple[str, bytes]:
    route, body = (
        (item.url, item.body)
        if item.prompt is None
        else client_options.as_request(item.prompt, is_templated, arguments)
    )
    if "seed" in defaults:  # one for each line, so that a resumed run draws what an unbroken one would
        defaults = defaults | {"seed": defaults["seed"] + item.number - 1}
    return route, client_options.as_json(defaults | body)
