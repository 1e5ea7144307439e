"""From a `Start` to a rank that is ready for plans. Every rank takes the same steps, since some are collective."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from tailrace.engine.distributed import nccl_errors
from tailrace.engine.distributed.group import SingleRank
from tailrace.engine.distributed.process_groups import Rendezvous
from tailrace.engine.executor import sizes
from tailrace.engine.executor.cache_sizing import agree_on_groups, size_cache
from tailrace.engine.executor.cuda_graphs import MAX_GRAPH_TOKENS, GraphRecorder
from tailrace.engine.executor.executor import Executor
from tailrace.engine.executor.input_batch import InputBatch
from tailrace.engine.executor.kernel_check import check_kernels
from tailrace.engine.executor.lora.store import AdapterStore
from tailrace.engine.executor.model_runner import ModelRunner
from tailrace.engine.executor.packed_weights import PackedWeights, RankFiles
from tailrace.engine.executor.placement import compare_seats, find_device, share_of_cores
from tailrace.engine.executor.sampling.sampler import Sampler
from tailrace.engine.executor.spec_decode.draft_model import ModelDrafter, RecurrentDrafter
from tailrace.engine.executor.spec_decode.drafter import Drafter
from tailrace.engine.executor.spec_decode.ngram import NgramDrafter
from tailrace.engine.executor.spec_decode.vocabulary import check_same_vocabulary
from tailrace.engine.executor.structured_output.constraints import Constraints
from tailrace.engine.executor.warmup import measure_step_cost, warm_up
from tailrace.engine.executor.weight_store import WeightStore
from tailrace.engine.kernels import Backend, select_backend
from tailrace.engine.layers.lora import LoraSlots
from tailrace.engine.models import Model, load_model
from tailrace.engine.quantization import quantization_at_load
from tailrace.ipc.cache_spec import State
from tailrace.ipc.checkpoint import quantization_config
from tailrace.ipc.control import Start
from tailrace.ipc.plans import Capacity

OnProgress = Callable[[int, int], None]
Runners = tuple[ModelRunner, ModelRunner | None]  # the model's, and the draft model's


@dataclass(frozen=True)
class Rank:
    """The parts of a loaded rank."""

    runner: ModelRunner
    executor: Executor
    constraints: Constraints
    capacity: Capacity
    adapters: AdapterStore | None  # on rank 0
    builder: "RankBuilder"


def load_rank(
    start: Start, on_progress: OnProgress, on_read: Callable[[], object] = lambda: None, files: RankFiles | None = None
) -> Rank:
    """`on_read` is called as weights come in from the disk, however slowly: it is the rank's sign of life."""
    try:
        return RankBuilder(start, on_read, files or RankFiles()).first_rank(on_progress)
    except torch.distributed.DistBackendError as error:
        if "NCCL" not in str(error):
            raise
        raise ValueError(nccl_errors.explain(str(error))) from error
    except torch.OutOfMemoryError as error:
        raise ValueError(
            "the GPU ran out of memory at start-up; raise --tensor-parallel-size, or lower --kv-cache-tokens, "
            f"--max-num-batched-tokens or --gpu-memory-utilization ({error})"
        ) from error


class RankBuilder:
    """What lasts as long as a rank's process, and the steps by which weights and a cache are put on that."""

    def __init__(self, start: Start, on_read: Callable[[], object], files: RankFiles) -> None:
        settings, device = start.settings, find_device(start)
        self.start, self.store, self._on_read = start, WeightStore(start), on_read
        self._packed = files.model
        self._taken_before = _taken_memory(device)
        self._steps_in_flight = sizes.steps_in_flight(settings, device.type)
        self.rendezvous = Rendezvous(start)
        seats = compare_seats(start, self.rendezvous, device)
        self._num_threads = threads = settings.num_threads or share_of_cores(start, seats)
        invariant = bool(settings.batch_invariant)
        stored = quantization_config(self.store.folder, settings.hf_overrides)
        quantization = quantization_at_load(settings.quantization, stored)
        self._backend = select_backend(
            settings.backend, device, settings.dtype, quantization, threads, invariant, settings.kv_cache_dtype
        )
        self._group = self.rendezvous.form_group(device)
        self._draft = _load_draft(start, self._backend, on_read, files.draft) if self._group.rank == 0 else None
        self._constraints = Constraints(start.model, settings.trust_remote_code)

    def first_rank(self, on_progress: OnProgress) -> Rank:
        model = self.load_current(on_progress)
        self.rendezvous.wait_for_all("loaded")
        capacity = self._size(model)
        return self.finish(self.allocate(model, capacity), capacity)

    def load_current(self, on_progress: OnProgress | None = None) -> Model:
        self.store.check_unchanged()
        model = self.load(self.store.folder, self.store.is_dummy, on_progress)
        self.store.check_unchanged()  # or it may hold some tensors of each
        return model

    def load(self, folder: str, dummy: bool = False, on_progress: OnProgress | None = None) -> Model:
        """It has no collective, so it may fail on one rank alone."""
        start, settings = self.start, self.start.settings
        with self._packed.loading(self._backend, folder, dummy):
            model = _loader(start, self._backend, self._on_read)(
                folder,
                group=self._group,
                dummy=dummy,
                overrides=settings.hf_overrides,
                with_tower=settings.max_images != 0,
                lora=_lora_slots(start, self._backend),
                pooling=start.model.pooling,
                on_progress=on_progress,
            )
        if settings.batch_invariant and not model.is_batch_invariant:
            raise ValueError("--batch-invariant needs a native family: transformers' own layers round by the batch")
        return model

    def allocate(self, model: Model, capacity: Capacity) -> Runners:
        """The caches. This has no collective either."""
        start = self.start
        # A running sequence has at least one block to itself in every group.
        longest = min(start.model.max_model_len, capacity.max_sequence_tokens())
        batch = InputBatch(min(start.settings.max_num_seqs, capacity.num_blocks), longest, len(capacity.windows))
        return ModelRunner(model, batch, capacity), ModelRunner(self._draft, batch, capacity) if self._draft else None

    def finish(self, runners: Runners, capacity: Capacity) -> Rank:
        start, backend, constraints, runner = self.start, self._backend, self._constraints, runners[0]
        # A rank that fell back to plain torch pads no batch, so its collectives would not match those of a graph.
        if self.rendezvous.least("graphs", int(backend.is_capturable and not start.settings.enforce_eager)):
            _capture_graphs(start, *runners)
        self.rendezvous.wait_for_all("cached")
        drafters = _speculative_drafters(start, *runners)
        adapters = None if self._group.rank else AdapterStore(runner.model, start)
        if self._group.rank or start.model.pooling:
            return Rank(runner, Executor(runner), constraints, capacity, adapters, self)
        sampler = Sampler(
            backend,
            runner.batch.num_slots,
            runner.model.vocab_size,
            start.model.eos_token_ids,
            constraints,
            reports_processed=_reports_processed(start),
        )
        executor = Executor(runner, sampler, [constraints, *drafters], adapters)
        return Rank(runner, executor, constraints, capacity, adapters, self)

    def _size(self, model: Model) -> Capacity:
        start, settings, rendezvous, draft = self.start, self.start.settings, self.rendezvous, self._draft
        device_type, count = self._backend.device.type, self._num_threads
        _check_kv_transfer(start, model, draft)
        threads = f", {count} thread{'s' * (count > 1)} a rank" if device_type == "cpu" else ""
        capacity = Capacity(
            num_blocks=0,
            windows=agree_on_groups(start, rendezvous, model, draft),
            max_num_batched_tokens=sizes.tokens_per_step(settings, device_type),
            max_stretch=_max_stretch(start, model),
            steps_in_flight=self._steps_in_flight,
            max_drafts=sizes.MAX_DRAFTS if self._steps_in_flight == 1 and not start.model.pooling else 0,
            drafts_need_grammar=settings.speculative is None,
            short_context=model.short_context,
            description=rendezvous.gather("description", f"{device_type}, {self._backend.name} kernels{threads}")[0],
        )
        if device_type == "cuda":
            _warm_up(start, model, draft, capacity)
        return size_cache(start, rendezvous, capacity, [model, draft] if draft else [model], self._taken_before)


def _taken_memory(device: torch.device) -> int:
    free, total = torch.cuda.mem_get_info() if device.type == "cuda" else (0, 0)
    return total - free


def _max_stretch(start: Start, model: Model) -> int:
    if start.model.pooling and start.model.pooling.needs_whole_prompts:
        return start.model.max_model_len
    return model.tower.max_stretch if model.tower else 0


def _reports_processed(start: Start) -> bool:
    return start.settings.logprobs_mode == "processed_logprobs"


def _loader(start: Start, backend: Backend, on_read: Callable[[], object]) -> Callable[..., Model]:
    """With what the model and its draft model have in common."""
    return partial(
        load_model,
        backend=backend,
        max_model_len=start.model.max_model_len,
        trust_remote_code=start.settings.trust_remote_code,
        expert_parallel=start.settings.enable_expert_parallel,
        max_step_tokens=sizes.tokens_per_step(start.settings, backend.device.type),
        on_read=on_read,
    )


def _lora_slots(start: Start, backend: Backend) -> LoraSlots | None:
    settings = start.settings
    # An image may stretch a step by as much as the context, and a graph pads one.
    max_tokens = sizes.tokens_per_step(settings, backend.device.type) + start.model.max_model_len + MAX_GRAPH_TOKENS
    return LoraSlots(backend, settings.max_loras, settings.max_lora_rank, max_tokens) if settings.enable_lora else None


def _load_draft(start: Start, backend: Backend, on_read: Callable[[], object], packed: PackedWeights) -> Model | None:
    if start.model.draft_folder is None:
        return None
    check_same_vocabulary(start.model, start.model.draft_folder)
    dummy = start.settings.load_format == "dummy"
    with packed.loading(backend, folder := start.model.draft_folder, dummy):
        return _loader(start, backend, on_read)(folder, group=SingleRank(), dummy=dummy, with_tower=False)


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
