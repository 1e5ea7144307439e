"""Stream one answer to standard output."""

import argparse
import json
import sys

from tailrace.cli import client_options
from tailrace.cli.answer import Answer
from tailrace.cli.flags import read_settings
from tailrace.cli.words import add_word


def add_arguments(parser: argparse.ArgumentParser) -> None:
    client_options.add_arguments(parser)
    add_word(parser, "prompt", "PROMPT", "the question, or the text to continue; - is standard input")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, without the chat template")


def run(arguments: argparse.Namespace) -> None:
    client_options.join_job(settings := read_settings(arguments))
    prompt = _read_standard_input() if arguments.prompt == "-" else arguments.prompt
    if not prompt:
        raise ValueError("the prompt is empty")
    fields = client_options.sampling(arguments, settings) | {"stream": True}
    client_options.as_json(fields | {"prompt": prompt})  # text that cannot be sent is refused before a model is loaded
    with client_options.quiet_if_reader_leaves(), client_options.open_session(arguments, settings) as session:
        route, body = client_options.as_request(prompt, client_options.uses_template(session, arguments), arguments)
        Answer().show(session.submit(route, client_options.as_json(fields | body)))


def _read_standard_input() -> str:
    data = sys.stdin.buffer.read()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise ValueError("standard input is not UTF-8 or UTF-16 text") from None
