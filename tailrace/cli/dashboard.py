"""The view of `tailrace top`: the difference between two of a server's status reports."""

import time
import urllib.request
from collections.abc import Callable

import msgspec
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tailrace.errors import EngineError
from tailrace.ipc.status import Status

_BUSY_SHARE = 0.8


def watch(url: str, fetch: Callable[[], Status], interval: float, once: bool) -> None:
    console = Console()
    before, then = fetch(), time.monotonic()
    if once or not console.is_terminal:
        time.sleep(interval)
        console.print(view(url, before, fetch(), time.monotonic() - then))
        return
    with Live(view(url, before, before, interval), console=console, auto_refresh=False, screen=True) as live:
        while True:
            live.refresh()
            time.sleep(interval)
            try:
                status, now = fetch(), time.monotonic()
            except (ValueError, EngineError) as error:
                live.update(Text(f"{error}; trying again", "red"))
            else:
                live.update(view(url, before, status, now - then))
                before, then = status, now


def view(url: str, before: Status, status: Status, seconds: float) -> RenderableType:
    totals, blocks = status.totals, status.kv_blocks
    prompt_rate = max(0, totals.prompt_tokens - before.totals.prompt_tokens) / seconds
    output_rate = max(0, totals.generated_tokens - before.totals.generated_tokens) / seconds
    summary = Table.grid(padding=(0, 2))
    summary.add_row("requests", f"{status.requests.running} running, {status.requests.waiting} waiting")
    summary.add_row("tokens/s", f"{output_rate:,.0f} generated, {prompt_rate:,.0f} of prompts")
    summary.add_row(
        "KV cache",
        f"{blocks.usage:.0%} held, "
        f"{totals.cached_tokens / max(1, totals.prompt_tokens):.0%} of prompt tokens found, "
        f"{totals.preemptions} preemptions",
    )
    if status.acceptance_rate is not None:
        summary.add_row("drafts", f"{status.acceptance_rate:.0%} accepted")
    summary.add_row("restarts", ", ".join(f"{role} {count}" for role, count in status.restarts.items()) or "none")
    heading = Text.assemble((f"{url}  ", "bold"), _health(status.health))
    replicas: list[RenderableType] = [_replicas(before, status, seconds), ""] if len(status.replicas) > 1 else []
    return Group(heading, "", summary, "", *replicas, *_workers(before, status, seconds))


def _health(health: str) -> Text:
    return Text(health, {"ready": "green", "failed": "red"}.get(health, "yellow"))


def _replicas(before: Status, status: Status, seconds: float) -> RenderableType:
    earlier = {replica.index: replica.totals for replica in before.replicas}
    table = Table("replica", "", "running", "waiting", "tokens/s", "KV held", "found", box=None, pad_edge=False)
    for replica in status.replicas:
        totals, requests = replica.totals, replica.requests
        rate = max(0, totals.generated_tokens - earlier.get(replica.index, totals).generated_tokens) / seconds
        shares = f"{replica.kv_blocks.usage:.0%}", f"{totals.cached_tokens / max(1, totals.prompt_tokens):.0%}"
        counts = str(requests.running), str(requests.waiting)
        table.add_row(str(replica.index), _health(replica.health), *counts, f"{rate:,.0f}", *shares)
    return table


def _workers(before: Status, status: Status, seconds: float) -> list[RenderableType]:
    earlier = {worker.index: worker.cpu_seconds for worker in before.workers}
    table = Table("worker", "requests", "lag", "CPU", "", box=None, pad_edge=False)
    shares = []
    for worker in status.workers:
        share = max(0, worker.cpu_seconds - earlier.get(worker.index, worker.cpu_seconds)) / seconds
        bar = ProgressBar(1, share, width=24, complete_style="red" if share > _BUSY_SHARE else "green")
        table.add_row(
            str(worker.index), str(worker.requests), f"{worker.lag_seconds * 1000:.0f} ms", f"{share:.0%}", bar
        )
        shares.append(share)
    if shares and min(shares) > _BUSY_SHARE:
        return [table, Text("Every worker is busy: raise --num-postprocess-workers, or join one more.", "yellow")]
    return [table]


def fetch_over_http(url: str, api_key: str | None) -> Status:
    try:
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        with urllib.request.urlopen(urllib.request.Request(f"{url}/status", headers=headers), timeout=5) as response:
            return msgspec.json.decode(response.read(), type=Status)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise ValueError(f"no status from {url}: {getattr(error, 'reason', error)}") from None
