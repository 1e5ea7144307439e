"""How `--max-request-memory` is shared out. Routers, workers and gateways all count by these rules."""

# What any request may hold without being counted. The number of requests is limited, so this is bounded too, and
# an ordinary request is served however much the large ones hold.
ALLOWANCE_BYTES = 2**16


def admission_limit(budget: int) -> int:
    """Requests are let in up to here. The rest is kept for the output of those that run."""
    return budget * 3 // 4


def output_limit(budget: int) -> int:
    """For one request. Its whole response is copied several times on its way to the client."""
    return budget // 4


def transit_limit(budget: int) -> int:
    """Beside the budget, for bytes still arriving or still unread: this much in the gateways, and in the router."""
    return budget // 4


def counted(num_bytes: int) -> int:
    return max(0, num_bytes - ALLOWANCE_BYTES)


def in_mib(num_bytes: int) -> str:
    return f"{num_bytes / 2**20:,.1f} MiB"
