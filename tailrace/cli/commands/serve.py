"""Serve a model over HTTP and ZeroMQ, until stopped."""

import argparse

from tailrace.cli.flags import add_settings, read_settings
from tailrace.ipc.about import Scope
from tailrace.ipc.settings import Settings
from tailrace.ipc.settings_check import check


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, Scope.SERVE)


def run(arguments: argparse.Namespace) -> None:
    import asyncio

    from tailrace.ipc.logs import lines_held, start_logging
    from tailrace.launcher.multinode.topology import serve_if_not_first

    with lines_held():
        settings = read_settings(arguments)
        start_logging("launcher", settings.log_level, settings.log_format)
    serve_if_not_first(settings)
    asyncio.run(_serve(settings))


async def _serve(settings: Settings) -> None:
    import logging
    from contextlib import ExitStack, closing

    from msgspec.structs import replace
    from setproctitle import setproctitle

    from tailrace.connection import Connection
    from tailrace.gateways.certificates import server_context
    from tailrace.launcher.addresses import bind, listen, open_port
    from tailrace.launcher.defaults import with_defaults
    from tailrace.launcher.health_port import engine_health, health_port
    from tailrace.launcher.launch import launch, until_started
    from tailrace.launcher.port_closer import PortCloser

    setproctitle(f"tailrace serve {settings.model}")  # this also hides --api-key from `ps`
    check(settings)
    secure = "s" if server_context(settings) else ""
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    with ExitStack() as held:
        health = held.enter_context(health_port(settings.host, settings.health_port))
        take_port = listen if settings.health_port is None else bind
        listener = None if settings.headless else held.enter_context(take_port(settings.host, settings.port))
        gateways, urls = [], []
        if listener is not None:
            gateways += ["tailrace.gateways.http"] * (with_defaults(settings).api_server_count or 1)
            urls.append(f"http{secure}://{host}:{listener.getsockname()[1]}")
        if settings.grpc_port is not None:
            with listen(settings.host, settings.grpc_port) as probe:  # refused now, not after the model has loaded
                settings = replace(settings, grpc_port=probe.getsockname()[1])
            gateways.append("tailrace.gateways.grpc")
            urls.append(f"grpc{secure}://{host}:{settings.grpc_port}")
        async with launch(settings, gateways, listener.fileno() if listener else None) as (supervisor, start):
            if await until_started(supervisor):
                if settings.health_port is not None:
                    if listener:
                        open_port(listener)
                    supervisor.before_drain = PortCloser(supervisor, listener).close
                    router = held.enter_context(closing(Connection(start.addresses.clients[0])))
                    health.read = engine_health(supervisor, router.health)
                places = " and ".join(filter(None, (", ".join(urls), start.addresses.clients[-1].url)))
                logging.getLogger(__name__).info("serving %s at %s (%s)", settings.model, places, supervisor.notice)
                await supervisor.ended
