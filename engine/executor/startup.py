"""From a `Start` to a rank that is ready for plans. Every rank takes the same steps, since some are collective."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tailrace.engine.distributed.group import RankGroup, SingleRank
from tailrace.engine.distributed.process_groups import Rendezvous
from tailrace.engine.executor import capacity as sizes
from tailrace.engine.executor.cache_sizing import agree_on_groups, size_cache
from tailrace.engine.executor.cuda_graphs import MAX_GRAPH_TOKENS, GraphRecorder
from tailrace.engine.executor.executor import Executor
from tailrace.engine.executor.input_batch import InputBatch
from tailrace.engine.executor.kernel_check import check_kernels
from tailrace.engine.executor.lora.store import AdapterStore
from tailrace.engine.executor.model_runner import ModelRunner
from tailrace.engine.executor.sampling.sampler import Sampler
from tailrace.engine.executor.spec_decode.draft_model import ModelDrafter, RecurrentDrafter
from tailrace.engine.executor.spec_decode.drafter import Drafter
from tailrace.engine.executor.spec_decode.ngram import NgramDrafter
from tailrace.engine.executor.spec_decode.vocabulary import check_same_vocabulary
from tailrace.engine.executor.structured_output.constraints import Constraints
from tailrace.engine.executor.warmup import measure_step_cost, warm_up
from tailrace.engine.kernels import Backend, select_backend, usable_cores
from tailrace.engine.layers.lora import LoraSlots
from tailrace.engine.models import Model, load_model
from tailrace.engine.quantization import quantization_at_load
from tailrace.ipc.cache_spec import State
from tailrace.ipc.checkpoint import quantization_config
from tailrace.ipc.control import Start
from tailrace.ipc.plans import Capacity


@dataclass(frozen=True)
class Rank:
    """The parts of a loaded rank."""

    runner: ModelRunner
    executor: Executor
    constraints: Constraints
    capacity: Capacity
    adapters: AdapterStore | None = None  # on rank 0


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
    invariant = bool(settings.batch_invariant)
    quantization = quantization_at_load(settings.quantization, quantization_config(start.model.folder))
    backend = select_backend(
        settings.backend, device, settings.dtype, quantization, num_threads, invariant, settings.kv_cache_dtype
    )
    rendezvous = Rendezvous(start)
    group = rendezvous.form_group(device)
    draft = _load_draft(start, backend) if group.rank == 0 else None
    model = _load(start, start.model.folder, backend, group, on_progress)
    if invariant and not model.is_batch_invariant:
        raise ValueError("--batch-invariant needs a native family: transformers' own layers round by the batch")
    rendezvous.wait_for_all("loaded")

    _check_kv_transfer(start, model, draft)
    threads = f", {num_threads} thread{'s' * (num_threads > 1)} a rank" if device.type == "cpu" else ""
    capacity = Capacity(
        num_blocks=0,
        windows=agree_on_groups(start, rendezvous, model, draft),
        max_num_batched_tokens=sizes.tokens_per_step(settings, device.type),
        max_stretch=_max_stretch(start, model),
        steps_in_flight=steps_in_flight,
        max_drafts=sizes.MAX_DRAFTS if steps_in_flight == 1 and not start.model.pooling else 0,
        drafts_need_grammar=settings.speculative is None,
        short_context=model.short_context,
        description=rendezvous.gather("description", f"{device.type}, {backend.name} kernels{threads}")[0],
    )
    if device.type == "cuda":
        _warm_up(start, model, draft, capacity)
    capacity = size_cache(start, rendezvous, capacity, [model, draft] if draft else [model], taken_before)

    # A running sequence has at least one block to itself in every group.
    longest = min(start.model.max_model_len, capacity.max_sequence_tokens())
    batch = InputBatch(min(settings.max_num_seqs, capacity.num_blocks), longest, len(capacity.windows))
    runner = ModelRunner(model, batch, capacity)
    draft_runner = ModelRunner(draft, batch, capacity) if draft else None
    # A rank that fell back to plain torch pads no batch, so its collectives would not match those of a graph.
    if rendezvous.least("graphs", int(backend.is_capturable and not settings.enforce_eager)):
        _capture_graphs(start, runner, draft_runner)
    rendezvous.wait_for_all("cached")
    drafters = _speculative_drafters(start, runner, draft_runner)
    constraints = Constraints(start.model, settings.trust_remote_code)
    if group.rank or start.model.pooling:
        return Rank(runner, Executor(runner), constraints, capacity)
    eos, processed = start.model.eos_token_ids, _reports_processed(start)
    sampler = Sampler(backend, batch.num_slots, model.vocab_size, eos, constraints, reports_processed=processed)
    adapters = AdapterStore(model, start.folder)
    return Rank(runner, Executor(runner, sampler, [constraints, *drafters], adapters), constraints, capacity, adapters)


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


def _max_stretch(start: Start, model: Model) -> int:
    if start.model.pooling and start.model.pooling.needs_whole_prompts:
        return start.model.max_model_len
    return model.tower.max_stretch if model.tower else 0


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
        lora=_lora_slots(start, backend) if folder == start.model.folder and on_progress else None,
        pooling=start.model.pooling,
        on_progress=on_progress,
    )


def _lora_slots(start: Start, backend: Backend) -> LoraSlots | None:
    settings = start.settings
    # An image may stretch a step by as much as the context, and a graph pads one.
    max_tokens = sizes.tokens_per_step(settings, backend.device.type) + start.model.max_model_len + MAX_GRAPH_TOKENS
    return LoraSlots(backend, settings.max_loras, settings.max_lora_rank, max_tokens) if settings.enable_lora else None


def _load_draft(start: Start, backend: Backend) -> Model | None:
    if start.model.draft_folder is None:
        return None
    check_same_vocabulary(start.model, start.model.draft_folder)
    return _load(start, start.model.draft_folder, backend, SingleRank())


def _check_kv_transfer(start: Start, *models: Model | None) -> None:
    if start.settings.kv_transfer_port is None and not start.settings.kv_transfer_peer:
        return
    if any(isinstance(spec, State) for model in models if model for spec in model.cache_specs):
        raise ValueError(
            "KV transfer does not move recurrent state yet, so a model with linear attention, Mamba or convolution "
            "layers excludes --kv-transfer-port and --kv-transfer-peer"
        )


def _warm_up(start: Start, model: Model, draft: Model | None, no_cache: Capacity) -> None:
    for each in filter(None, (model, draft)):
        check_kernels(each, no_cache.max_num_batched_tokens, start.settings.max_num_seqs, start.model.max_model_len)
    torch.cuda.empty_cache()  # of what loading and the check left behind
    whole = no_cache.max_stretch if start.model.pooling else 0
    largest = no_cache.max_num_batched_tokens + whole, sizes.max_draws(start.settings)
    batch = InputBatch(start.settings.max_num_seqs, start.model.max_model_len, len(no_cache.windows))
    warm_up(ModelRunner(model, batch, no_cache), *largest, _reports_processed(start))
    if draft:
        warm_up(ModelRunner(draft, batch, no_cache), *largest)


def _capture_graphs(start: Start, *runners: ModelRunner | None) -> None:
    for runner in runners:
        if runner and runner.model.is_capturable:
            runner.capture_graphs(GraphRecorder(), sizes.tokens_per_step(start.settings, "cuda"))


def _speculative_drafters(start: Start, runner: ModelRunner, draft_runner: ModelRunner | None) -> list[Drafter]:
    if start.settings.speculative is None:
        return []
    cost = measure_step_cost(runner, start.model.max_model_len)
    if draft_runner is None:
        return [NgramDrafter(cost)]
    draft_cost = measure_step_cost(draft_runner, start.model.max_model_len)
    drafter = RecurrentDrafter if draft_runner.layout.bytes_per_state else ModelDrafter
    return [drafter(draft_runner, draft_cost, cost, runner.model.vocab_size)]
