"""How large the KV cache is, and how many tokens make a step."""

from pathlib import Path

import psutil

from tailrace.engine.kernels import TOKENS_PER_BLOCK
from tailrace.ipc import cgroups
from tailrace.ipc.plans import blocks_for
from tailrace.ipc.settings import Settings

_IDLE_CACHE_BYTES = 96 * 2**20
_MIN_IDLE_TOKENS, _MIN_IDLE_STATES = 4096, 16
_GRAPH_BYTES = 512 * 2**20  # set aside for CUDA graphs, which are captured once the cache exists
_MIN_STATES = 4
MAX_DRAFTS = 15


def tokens_per_step(settings: Settings, device_type: str) -> int:
    """A CPU is at full speed with a few hundred tokens, and a longer chunk would only stall running streams."""
    return settings.max_num_batched_tokens or (8192 if device_type == "cuda" else 512)


def steps_in_flight(settings: Settings, device_type: str) -> int:
    """On a CPU only short decoding steps gain from overlap, and `choose_pacing` provides for those."""
    if settings.speculative and settings.async_scheduling:
        raise ValueError("--speculative and --async-scheduling exclude each other: a draft needs the last step's token")
    by_default = device_type == "cuda" and not settings.speculative
    return 2 if (by_default if settings.async_scheduling is None else settings.async_scheduling) else 1


def max_draws(settings: Settings) -> int:
    """Rows of logits in a busy step. Drafts thin out as the load grows."""
    return settings.max_num_seqs * (2 if settings.speculative else 1) + MAX_DRAFTS


def num_states(bytes_per_state: int, max_num_seqs: int, memory: int) -> int:
    """As many as fit in `memory` and are of use. A sequence has one to work in, and leaves about three checkpoints.

    Drafts get a quarter of the slots, so there are enough for one sequence's longest draft.
    """
    if not bytes_per_state:
        return 0
    return max(_MIN_STATES, min(4 * (max_num_seqs + MAX_DRAFTS), memory // bytes_per_state))


def default_cpu_blocks(bytes_per_token: int, max_model_len: int, max_num_seqs: int, memory: int, taken: int = 0) -> int:
    """A quarter of the memory, or up to half if one context needs it, less what is `taken` by states.

    A block takes none until it is written.
    """
    context = blocks_for(max_model_len)
    half, quarter = ((memory // share - taken) // (bytes_per_token * TOKENS_PER_BLOCK) for share in (2, 4))
    return max(1, min(context, half), min(context * max(max_num_seqs, 2), quarter))


def spare_gpu_memory(free: int, total: int, utilization: float, taken_before: int = 0) -> int:
    """For the cache. `free` is what is left with the weights loaded and the largest step's memory held.

    What was `taken_before` this rank started is not part of its share, so two engines can each have half a GPU.
    """
    ours = total - free - taken_before
    return int(min(total * utilization - ours, free) - _GRAPH_BYTES)


def gpu_blocks(bytes_per_token: int, spare: int) -> int:
    if (num_blocks := spare // (bytes_per_token * TOKENS_PER_BLOCK)) < 1:
        raise ValueError(
            f"no GPU memory is left for the KV cache with the model loaded, short by {abs(spare) / 2**30:.1f} GiB; "
            "raise --gpu-memory-utilization or --tensor-parallel-size, or lower --max-num-batched-tokens"
        )
    return num_blocks


def idle_cpu_blocks(bytes_per_token: int) -> int:
    """How much of a default cache holds prefixes that nobody is using. Without a limit they would fill it all."""
    return blocks_for(max(_MIN_IDLE_TOKENS, _IDLE_CACHE_BYTES // bytes_per_token))


def idle_cpu_states(bytes_per_state: int, idle_block_bytes: int) -> int:
    """Checkpoints get as much memory as idle blocks do, and at least enough for four conversations."""
    return max(_MIN_IDLE_STATES, idle_block_bytes // max(bytes_per_state, 1))


def usable_memory(cgroup_root: Path = cgroups.ROOT, membership: Path = cgroups.MEMBERSHIP) -> int:
    """The lesser of the machine's memory and every limit above us."""
    folders = cgroups.folders("memory", cgroup_root, membership)
    limits = (cgroups.read(folder / name) for folder in folders for name in ("memory.max", "memory.limit_in_bytes"))
    return min([int(psutil.virtual_memory().total), *(int(limit) for limit in limits if limit.strip().isdigit())])
