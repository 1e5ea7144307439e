"""The ranks settle on one set of groups and one size of cache, and their replacements keep that size."""

import json
from pathlib import Path

import torch
from msgspec.structs import replace

from tailrace.engine.distributed.process_groups import Rendezvous
from tailrace.engine.executor import sizes
from tailrace.engine.executor.cache_layout import CacheLayout, Windows, plan_groups, widen, widest_window
from tailrace.engine.kernels import TOKENS_PER_BLOCK
from tailrace.engine.models import Model
from tailrace.ipc.control import Start
from tailrace.ipc.plans import Capacity, blocks_for


def agree_on_groups(start: Start, rendezvous: Rendezvous, model: Model, draft: Model | None) -> Windows:
    """Rank 0 decides, since it alone has the draft model."""
    windows = plan_groups(model, start.model.max_model_len)
    if draft:
        windows = widen(windows, widest_window(draft))
    return tuple(json.loads(rendezvous.gather("windows", json.dumps(windows))[0]))


def size_cache(
    start: Start, rendezvous: Rendezvous, capacity: Capacity, models: list[Model], taken_before: int
) -> Capacity:
    """`capacity`, with as many blocks and states as the rank with the least room can hold."""
    layouts, is_cpu = [CacheLayout(model, capacity.windows) for model in models], models[0].backend.device.type == "cpu"
    bytes_per_token = max(1, sum(layout.bytes_per_token for layout in layouts))
    bytes_per_state = sum(layout.bytes_per_state for layout in layouts)
    num_blocks, num_states = _keep_first(start, _count(start, is_cpu, bytes_per_token, bytes_per_state, taken_before))
    # Only rank 0 would know that a draft model has states.
    counts = [int(count) for count in rendezvous.gather("states", str(num_states))]
    capacity = replace(
        capacity, num_blocks=rendezvous.least("blocks", num_blocks), num_states=min(filter(None, counts), default=0)
    )
    if not is_cpu:
        return capacity
    idle_blocks = capacity.num_blocks if start.settings.kv_cache_tokens else sizes.idle_cpu_blocks(bytes_per_token)
    idle_states = sizes.idle_cpu_states(bytes_per_state, idle_blocks * TOKENS_PER_BLOCK * bytes_per_token)
    return replace(
        capacity,
        max_idle_blocks=rendezvous.least("idle blocks", idle_blocks),
        max_idle_states=rendezvous.least("idle states", idle_states),
    )


def _count(start: Start, is_cpu: bool, bytes_per_token: int, bytes_per_state: int, taken_before: int) -> list[int]:
    """This rank's blocks and states. Unless the blocks' size is given, the states get at most half of the memory."""
    settings = start.settings
    if is_cpu:
        memory = sizes.usable_memory() // start.num_local_ranks
        spare = memory // 4
    else:
        spare = sizes.spare_gpu_memory(*torch.cuda.mem_get_info(), settings.gpu_memory_utilization, taken_before)
    if settings.kv_cache_tokens:
        num_blocks = blocks_for(settings.kv_cache_tokens)
        left = spare // 2 if is_cpu else spare - num_blocks * TOKENS_PER_BLOCK * bytes_per_token
        return [num_blocks, sizes.num_states(bytes_per_state, settings.max_num_seqs, left)]
    num_states = sizes.num_states(bytes_per_state, settings.max_num_seqs, spare // 2)
    taken = (1 + num_states) * bytes_per_state
    if is_cpu:
        context, max_num_seqs = start.model.max_model_len, settings.max_num_seqs
        return [sizes.default_cpu_blocks(bytes_per_token, context, max_num_seqs, memory, taken), num_states]
    return [sizes.gpu_blocks(bytes_per_token, spare - taken), num_states]


def _keep_first(start: Start, counts: list[int]) -> list[int]:
    """The scheduler's pools outlive the ranks, so later ones take the first one's sizes, whatever memory is free."""
    note = Path(start.folder, f"cache-size-{start.index}")
    if not note.exists():
        unfinished = note.with_suffix(".new")
        unfinished.write_text(json.dumps(counts))
        unfinished.rename(note)
    return list(json.loads(note.read_text()))
