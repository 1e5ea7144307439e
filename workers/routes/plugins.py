"""No route: at start-up, plugins build whatever needs the model, so that one which cannot fails the launch."""

from tailrace.workers.job import Context


def check(context: Context) -> None:
    for prepare in context.plugins.preparations:
        prepare(context)
