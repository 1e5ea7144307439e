"""From a `Start` to a rank that is ready for plans. Every rank takes the same steps, since some are collective."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from tailrace.engine.distributed.group import RankGroup, SingleRank
from tailrace.engine.distributed.process_groups import Rendezvous
from tailrace.engine.executor import capacity as sizes
from tailrace.engine.executor.cuda_graphs import GraphRecorder
from tailrace.engine.executor.executor import Executor
from tailrace.engine.executor.input_batch import InputBatch
from tailrace.engine.executor.model_runner import ModelRunner
from tailrace.engine.executor.sampling.sampler import Sampler
from tailrace.engine.executor.spec_decode.draft_model import ModelDrafter
from tailrace.engine.executor.spec_decode.drafter import Drafter
from tailrace.engine.executor.spec_decode.ngram import NgramDrafter
from tailrace.engine.executor.spec_decode.vocabulary import check_same_vocabulary
from tailrace.engine.executor.structured_output.constraints import Constraints
from tailrace.engine.executor.warmup import measure_step_cost, warm_up
from tailrace.engine.kernels import TOKENS_PER_BLOCK, Backend, select_backend, usable_cores
from tailrace.engine.models import Model, load_model
from tailrace.ipc.control import Start
from tailrace.ipc.plans import Capacity, blocks_for


@dataclass(frozen=True)
class Rank:
    """The parts of a loaded rank."""

    runner: ModelRunner
    executor: Executor
    constraints: Constraints
    capacity: Capacity


def load_rank(start: Start, on_progress: Callable[[int, int], None]) -> Rank:
    try:
        return _load_rank(start, on_progress)
    except torch.OutOfMemoryError as error:
        raise ValueError(
            "the GPU ran out of memory at start-up; raise --tensor-parallel-size, or lower --kv-cache-tokens, "
            f"--max-num-batched-tokens or --gpu-memory-utilization ({error})"
        ) from error


def _load_rank(start: Start, on_progress: Callable[[int, int], None]) -> Rank:
    settings = start.settings
    device = _find_device(start)
    taken_before = _taken_memory(device)
    steps_in_flight = sizes.steps_in_flight(settings, device.type)
    num_threads = settings.num_threads or max(1, usable_cores() // start.num_local_ranks)
    backend = select_backend(settings.backend, device, settings.dtype, settings.quantization, num_threads)
    rendezvous = Rendezvous(start)
    group = rendezvous.form_group(device)
    draft = _load_draft(start, backend) if group.rank == 0 else None
    model = _load(start, start.model.folder, backend, group, on_progress)
    rendezvous.wait_for_all("loaded")

    bytes_per_token = model.cache_bytes_per_token + (draft.cache_bytes_per_token if draft else 0)
    if device.type == "cuda":
        _warm_up(start, model, draft, backend, group)
    num_blocks = _keep_first_size(start, _count_blocks(start, device, bytes_per_token, taken_before))
    limits_idle = device.type == "cpu" and not settings.kv_cache_tokens
    threads = f", {num_threads} thread{'s' * (num_threads > 1)} a rank" if device.type == "cpu" else ""
    capacity = Capacity(
        num_blocks=rendezvous.least("blocks", num_blocks),
        max_num_batched_tokens=sizes.tokens_per_step(settings, device.type),
        steps_in_flight=steps_in_flight,
        max_drafts=sizes.MAX_DRAFTS if steps_in_flight == 1 else 0,
        drafts_need_grammar=settings.speculative is None,
        max_idle_blocks=rendezvous.least("idle", sizes.idle_cpu_blocks(bytes_per_token)) if limits_idle else None,
        description=rendezvous.gather("description", f"{device.type}, {backend.name} kernels{threads}")[0],
    )

    # A running sequence has all of its tokens in the cache, and at least one block to itself.
    longest = min(start.model.max_model_len, capacity.num_blocks * TOKENS_PER_BLOCK)
    batch = InputBatch(min(settings.max_num_seqs, capacity.num_blocks), longest)
    runner = ModelRunner(model, backend, group, capacity.num_blocks, batch)
    draft_runner = ModelRunner(draft, backend, SingleRank(), capacity.num_blocks, batch) if draft else None
    # A rank that fell back to plain torch pads no batch, so its collectives would not match those of a graph.
    if rendezvous.least("graphs", int(backend.name == "cuda" and not settings.enforce_eager)):
        _capture_graphs(start, runner, draft_runner)
    rendezvous.wait_for_all("cached")
    drafters = _speculative_drafters(start, runner, draft_runner)
    constraints = Constraints(start.model, settings.trust_remote_code)
    if group.rank:
        return Rank(runner, Executor(runner), constraints, capacity)
    eos, processed = start.model.eos_token_ids, _reports_processed(start)
    sampler = Sampler(backend, batch.num_slots, model.vocab_size, eos, constraints, reports_processed=processed)
    return Rank(runner, Executor(runner, sampler, [constraints, *drafters]), constraints, capacity)


def _find_device(start: Start) -> torch.device:
    settings = start.settings
    wants_cpu = settings.device == "cpu" or (settings.device == "auto" and settings.backend == "cpu")
    if wants_cpu or (settings.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if (count := torch.cuda.device_count()) < start.num_local_ranks:
        raise ValueError(f"each rank needs a GPU of its own, but torch sees {count} for {start.num_local_ranks}")
    torch.cuda.set_device(start.local_rank)
    return torch.device("cuda", start.local_rank)


def _taken_memory(device: torch.device) -> int:
    free, total = torch.cuda.mem_get_info() if device.type == "cuda" else (0, 0)
    return total - free


def _reports_processed(start: Start) -> bool:
    return start.settings.logprobs_mode == "processed_logprobs"


def _load(
    start: Start, folder: str, backend: Backend, group: RankGroup, on_progress: Callable[[int, int], None] | None = None
) -> Model:
    return load_model(
        folder,
        backend,
        group,
        max_model_len=start.model.max_model_len,
        dummy=start.settings.load_format == "dummy",
        trust_remote_code=start.settings.trust_remote_code,
        expert_parallel=start.settings.enable_expert_parallel,
        with_tower=folder == start.model.folder and start.settings.max_images != 0,
        max_step_tokens=sizes.tokens_per_step(start.settings, backend.device.type),
        on_progress=on_progress,
    )


def _load_draft(start: Start, backend: Backend) -> Model | None:
    if start.model.draft_folder is None:
        return None
    check_same_vocabulary(start.model, start.model.draft_folder)
    return _load(start, start.model.draft_folder, backend, SingleRank())


def _warm_up(start: Start, model: Model, draft: Model | None, backend: Backend, group: RankGroup) -> None:
    torch.cuda.empty_cache()  # of what loading left behind
    largest = sizes.tokens_per_step(start.settings, "cuda"), sizes.max_draws(start.settings)
    batch = InputBatch(start.settings.max_num_seqs, start.model.max_model_len)
    warm_up(ModelRunner(model, backend, group, 0, batch), *largest, _reports_processed(start))
    if draft:
        warm_up(ModelRunner(draft, backend, SingleRank(), 0, batch), *largest)


def _count_blocks(start: Start, device: torch.device, bytes_per_token: int, taken_before: int) -> int:
    settings = start.settings
    if settings.kv_cache_tokens:
        return blocks_for(settings.kv_cache_tokens)
    if device.type == "cpu":
        memory = sizes.usable_memory() // start.num_local_ranks
        return sizes.default_cpu_blocks(bytes_per_token, start.model.max_model_len, settings.max_num_seqs, memory)
    free, total = torch.cuda.mem_get_info()
    return sizes.gpu_blocks(bytes_per_token, free, total, settings.gpu_memory_utilization, taken_before)


def _keep_first_size(start: Start, num_blocks: int) -> int:
    """The scheduler's pool outlives the ranks, so later ones take the first one's size, whatever memory is free."""
    note = Path(start.folder, f"cache-blocks-{start.index}")
    if not note.exists():
        unfinished = note.with_suffix(".new")
        unfinished.write_text(str(num_blocks))
        unfinished.rename(note)
    return int(note.read_text())


def _capture_graphs(start: Start, *runners: ModelRunner | None) -> None:
    for runner in runners:
        if runner and runner.model.is_capturable:
            runner.capture_graphs(GraphRecorder(), sizes.max_draws(start.settings))


def _speculative_drafters(start: Start, runner: ModelRunner, draft_runner: ModelRunner | None) -> list[Drafter]:
    if start.settings.speculative is None:
        return []
    cost = measure_step_cost(runner, start.model.max_model_len)
    if draft_runner is None:
        return [NgramDrafter(cost)]
    draft_cost = measure_step_cost(draft_runner, start.model.max_model_len)
    return [ModelDrafter(draft_runner, draft_cost, cost, runner.model.vocab_size)]
