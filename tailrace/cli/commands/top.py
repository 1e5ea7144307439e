"""Show a running server live: requests, tokens a second, the cache and each worker's load."""

import argparse
import os
from functools import partial

from tailrace.cli.client_options import is_http
from tailrace.cli.variables import client_key


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "url",
        metavar="URL",
        nargs="?",
        default="http://127.0.0.1:8000",
        help="or a ZeroMQ endpoint (default: %(default)s)",
    )
    parser.add_argument("--api-key", default=client_key(os.environ), help="if the server wants one")
    parser.add_argument("--key-file", metavar="FILE", help="the key of a tcp:// endpoint")
    parser.add_argument("--interval", metavar="SECONDS", type=float, default=1.0, help="between looks (default: 1)")
    parser.add_argument("--once", action="store_true", help="print one view and exit, as when the output is a pipe")


def run(arguments: argparse.Namespace) -> None:
    from tailrace.api.client import connect
    from tailrace.cli.dashboard import fetch_over_http, watch

    if not 0 < arguments.interval <= 3600:
        raise ValueError("--interval must be above 0 and at most 3600 seconds")
    url = arguments.url if "://" in arguments.url else f"http://{arguments.url}"
    if is_http(url):
        url = url.rstrip("/").removesuffix("/v1")
        watch(url, partial(fetch_over_http, url, arguments.api_key), arguments.interval, arguments.once)
        return
    session = connect(url, key_file=arguments.key_file)
    try:
        watch(url, session.status, arguments.interval, arguments.once)
    finally:
        session.close("the command has ended")
