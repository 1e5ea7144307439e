"""Talk with a model in the terminal. MODEL may also be the HTTP or ZeroMQ address of a running server."""

import argparse
import os
from functools import partial

from tailrace.cli import client_options
from tailrace.cli.variables import client_key
from tailrace.errors import RequestError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    client_options.add_arguments(parser)
    parser.add_argument("--api-key", dest="token", metavar="KEY", help="for HTTP (default: TAILRACE_API_KEY)")
    parser.set_defaults(raw=False)


def run(arguments: argparse.Namespace) -> None:
    with client_options.quiet_if_reader_leaves():
        if arguments.model.startswith(("http://", "https://")):
            _chat_over_http(arguments)
        else:
            _chat_over_zeromq(arguments)


def _chat_over_http(arguments: argparse.Namespace) -> None:
    from tailrace.cli.conversation import Conversation, HttpServer

    client_options.refuse_engine_flags(arguments)
    server = HttpServer(arguments.model, arguments.token or client_key(os.environ))
    try:
        fields = client_options.sampling(arguments) | {"model": server.model_name()}
        Conversation(server.ask, client_options.opening_messages(arguments), fields).run()
    except RequestError as error:
        raise ValueError(str(error)) from None


def _chat_over_zeromq(arguments: argparse.Namespace) -> None:
    from tailrace.cli.conversation import Conversation, over_zeromq

    if arguments.token is not None:
        raise ValueError("--api-key is for a server's http:// address")
    with client_options.open_session(arguments) as session:
        if not client_options.uses_template(session, arguments):
            raise ValueError(
                "the model has no chat template: give one with --chat-template, or use `tailrace generate`"
            )
        Conversation(
            partial(over_zeromq, session),
            client_options.opening_messages(arguments),
            client_options.sampling(arguments),
        ).run()
