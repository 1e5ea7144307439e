"""Real models with windows, latents and states: their memory, and the same bits however they are scheduled."""

from functools import cache
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import pytest
import torch
import transformers

from tailrace.engine.executor import sizes, startup
from tailrace.engine.executor.cache_layout import CacheLayout, plan_groups, widen
from tailrace.engine.executor.kv_transfer import KvTransferWorker
from tailrace.engine.executor.spec_decode import draft_model
from tailrace.engine.executor.spec_decode.drafter import StepCost
from tailrace.engine.executor.warmup import warm_up
from tailrace.engine.kernels import select_backend
from tailrace.engine.kernels.caches import BlockCache
from tailrace.engine.models import Model
from tailrace.engine.models.transformers_backend.model import TransformersModel
from tailrace.engine.scheduler.kv_cache.hashes import BlockHashes, PromptHashes
from tailrace.engine.scheduler.kv_cache.manager import KvCacheManager
from tailrace.ipc import kv_transfer
from tailrace.ipc.cache_spec import Full, Latent, Window
from tailrace.ipc.codec import Decoder, encode
from tailrace.ipc.event_log import Submit
from tailrace.ipc.generation import Prompt, Sampling
from tailrace.ipc.plans import Capacity
from tailrace.ipc.token_ids import pack
from tests.engine.executor.rig import REQUESTS, Engine, new_folder
from tests.engine.executor.test_executor import pad
from tests.engine.models.rig import TINY, randomize
from tests.engine.models.test_recurrent import DELTA

SLIDING, FULL = "sliding_attention", "full_attention"
FAMILIES = {
    "windows": ("gemma4_text", {"sliding_window": 18, "layer_types": [SLIDING] * 3 + [FULL], "global_head_dim": 64,
        "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 64}),
    "only a window": ("mistral", {"sliding_window": 18}),
    "states": ("qwen3_5_text", DELTA),
    "latents": ("deepseek_v3", {"first_k_dense_replace": 2, "q_lora_rank": 24, "kv_lora_rank": 32, "head_dim": 8,
        "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16, "num_key_value_heads": 6}),
    "transformers": ("gemma2", {"sliding_window": 18, "layer_types": [SLIDING, FULL]}),
}  # fmt: skip
SQUEEZED = {"kv_cache_tokens": 144, "max_num_batched_tokens": 11}
SUBMIT = Submit(0, 0, [Prompt(pack([0]))], 1, Sampling())


@cache
def model(kind):
    model_type, options = FAMILIES[kind]
    options = TINY | options | {"vocab_size": 64, "max_position_embeddings": 256}
    options["num_hidden_layers"] = len(options.get("layer_types", "ab"))
    config = transformers.AutoConfig.for_model(model_type, **options)
    randomize(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder := new_folder())
    return folder


def engine(kind, **settings):
    return Engine(model(kind), load_format="auto", **settings)


@cache
def expected(kind):
    """With every block kept, and each prompt in one chunk."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tailrace.engine.executor.cache_sizing.plan_groups", lambda model, length: (None,))
        return engine(kind, enable_prefix_caching=False).alone(REQUESTS)


@pytest.fixture(autouse=True)
def three_drafts_a_step(monkeypatch):
    """In place of the clock."""
    monkeypatch.setattr(startup, "measure_step_cost", lambda runner, length: StepCost(1, 0.005))
    monkeypatch.setattr(draft_model, "best_length", lambda chances, *seconds: min(3, len([*chances])))


@pytest.mark.parametrize("kind", ["windows", "only a window", "states", "latents"])
@pytest.mark.parametrize("mode", [{"async_scheduling": True}, {"speculative": "ngram"}], ids=str)
def test_chunks_preemption_padding_hits_and_a_crash_change_no_bit(kind, mode):
    ours = engine(kind, prepare=pad, **SQUEEZED, **mode)
    outputs = [ours.submit(prompt, **sampling) for prompt, sampling in REQUESTS]
    ours.run(30)
    ours.replace_rank()
    ours.run()
    assert outputs == expected(kind)
    assert ours.totals.preemptions and ours.totals.cached_tokens and (ours.num_overlaps or ours.totals.accepted_drafts)


@pytest.mark.parametrize("kind", ["windows", "states"])
def test_the_next_turn_goes_on_from_the_cache_even_after_a_warm_up(kind):
    ours, request = engine(kind), {"ignore_eos": True, "max_tokens": 40, "logprobs": 1}
    chat = list(range(3, 60))
    chat += [*ours.generate(chat, **request).token_ids, 5, 6, 7]
    with torch.inference_mode():
        warm_up(ours.rank.runner, num_tokens=100, num_draws=8)
    assert ours.generate(chat, **request) == engine(kind).generate(chat, **request)
    assert ours.totals.cached_tokens == 96


@pytest.mark.parametrize("kind", ["windows", "states"])
def test_a_model_that_drafts_for_itself_is_always_right(kind):
    """So the draft model's blocks and states are right too, after rejections, hits and chunks."""
    ours, (prompt, sampling) = engine(kind, speculative=model(kind), max_num_batched_tokens=11), REQUESTS[0]
    assert ours.alone(REQUESTS[1:2]) == expected(kind)[1:2]
    drafts, accepted = ours.totals.drafts, ours.totals.accepted_drafts
    assert ours.alone([(prompt, sampling)]) == expected(kind)[:1]
    assert ours.totals.drafts - drafts == ours.totals.accepted_drafts - accepted > 30


@pytest.mark.parametrize(
    ("kind", "draft"), [("only a window", "states"), ("states", "windows"), ("windows", "latents")]
)
def test_a_draft_model_may_cache_otherwise_than_its_target(kind, draft):
    ours = engine(kind, speculative=model(draft), **SQUEEZED)
    assert ours.together(REQUESTS) == expected(kind)
    assert ours.totals.drafts


def test_the_transformers_back_end_frees_behind_its_windows():
    ours = engine("transformers", **SQUEEZED)
    assert ours.rank.capacity.windows == (None, 18)
    assert isinstance(ours.rank.runner.model, TransformersModel)
    [[found]], [wanted] = ours.together(REQUESTS[:1]), expected("transformers")[0]
    assert found.token_ids == wanted.token_ids


@pytest.mark.parametrize("kind", ["windows", "only a window", "latents"])
@pytest.mark.parametrize("keeps_all", [False, True], ids=["", "from a release that keeps every block"])
@torch.inference_mode()
def test_a_prompt_moves_between_engines_without_the_blocks_behind_its_windows(monkeypatch, kind, keeps_all):
    prompt, request, sent = list(range(3, 60)) * 2, {"ignore_eos": True, "logprobs": 1}, []
    consumer = engine(kind)
    if keeps_all:
        monkeypatch.setattr("tailrace.engine.executor.cache_sizing.plan_groups", lambda model, length: (None,))
    producer = engine(kind)
    wanted = producer.generate(prompt, **request)
    source, target = producer.scheduler._kv_cache, consumer.scheduler._kv_cache
    salt = consumer.scheduler._intake.new_request(SUBMIT, [], 0).sequences[0].hashes.prompt.salt
    hashes = BlockHashes(PromptHashes(Prompt(pack(prompt)), salt), [])
    held = source.hold_for_export(source.allocate(hashes, len(prompt)), len(prompt))
    room = target.allocate_for_import(hashes, len(prompt))
    KvTransferWorker(producer.rank.runner, 0, sent.append).accept(kv_transfer.ReadBlocks(0, source.block_ids(held)))
    writer = KvTransferWorker(consumer.rank.runner, 0, sent.append)
    pieces = [Decoder(kv_transfer.Piece).decode(encode(each.message)) for each in sent[:-1]]
    for piece in pieces:
        writer.accept(kv_transfer.WritePiece(0, target.block_ids(room), piece))
    writer.accept(kv_transfer.EndWrite(0))
    assert sent[-1].message.has_all
    assert min(piece.shape[0] for piece in pieces) == (7 if keeps_all or kind == "latents" else 2)
    target.commit(room, room.room), target.free(room)
    assert (consumer.generate(prompt, **request), consumer.totals.cached_tokens) == (wanted, 112)


@pytest.mark.parametrize(
    ("spec", "sent"), [(Full(((0, 2), (1, 2), (1, 3)), 16), [[0, 1], [], [2]]), (Latent(32), [[0], [], []])]
)
@torch.inference_mode()
def test_a_head_that_several_ranks_hold_is_sent_by_one(spec, sent):
    for rank, heads in enumerate(sent):
        cache, messages = Mock(BlockCache, group=0, read_blocks=lambda *_: torch.zeros(1)), []
        runner = MagicMock(model=Declared([spec], rank=rank), caches=[cache], device="cpu")
        runner.layout.views = [SimpleNamespace(group=0, stride=1)]
        KvTransferWorker(runner, 0, messages.append).accept(kv_transfer.ReadBlocks(0, [[0]]))
        assert [each.message.kv_head for each in messages[:-1]] == heads


@pytest.mark.parametrize("flag", [{"kv_transfer_port": 5600}, {"kv_transfer_peer": ["127.0.0.1:5600"]}], ids=str)
def test_kv_transfer_of_states_is_refused_by_name(flag):
    with pytest.raises(ValueError, match=r"recurrent state.*--kv-transfer-port and --kv-transfer-peer"):
        engine("states", grpc_port=50051, **flag)


class Declared(Model):
    """Only what a model declares of its caches."""

    embed = forward = logits = None

    def __init__(self, specs, kernels="cpu", rank=0):
        self.cache_specs, self.backend = specs, select_backend(kernels, num_threads=1)
        sizes = [len(spec.kv_heads) for spec in specs if not isinstance(spec, Latent)]
        self.group = SimpleNamespace(rank=rank, size=max(sizes, default=1))


def gemma(layers, window, sliding, full=None):
    """Five sliding layers in six. Each kind has a number of KV heads, and their size."""
    (heads, size), (full_heads, full_size) = sliding, full or sliding
    kinds = Window(((0, heads),), size, window), Full(((0, full_heads),), full_size)
    return [kinds[layer % 6 == 5] for layer in range(layers)]


GEMMAS = {
    "gemma 3 1B": gemma(26, 512, (1, 256)),
    "gemma 3 4B": gemma(34, 1024, (4, 256)),
    "gemma 3 27B": gemma(62, 1024, (16, 128)),
    "gemma 4 26B": gemma(30, 1024, (8, 256), (2, 512)),
    "gemma 4 31B": gemma(60, 1024, (16, 256), (4, 512)),
}


@pytest.mark.parametrize("specs", GEMMAS.values(), ids=GEMMAS)
def test_a_gemma_holds_four_times_as_many_contexts_of_32_000_tokens(specs):
    declared = Declared(specs)
    memory = 3 * 32_000 * declared.cache_bytes_per_token  # three contexts, with every block kept
    windows = plan_groups(declared, 131_072)
    num_blocks = memory // (16 * CacheLayout(declared, windows).bytes_per_token)
    kv_cache = KvCacheManager(records_events=False)
    kv_cache.reset(Capacity(num_blocks=num_blocks, windows=windows, max_num_batched_tokens=512))
    for token in range(4 * 3):
        hashes = BlockHashes(PromptHashes(Prompt(pack([token] * 32_000)), b""), [])
        held = kv_cache.allocate(hashes, 32_000)
        for end in range(500, 32_001, 500):
            assert kv_cache.grow(held, end)
            kv_cache.commit(held, end)
    assert 16 * num_blocks > 0.9 * 3 * 32_000  # and short contexts, which fill every group, lose little to padding


@pytest.mark.parametrize("kernels", ["plain", "cpu"])
@pytest.mark.parametrize("rank", [0, 1])
def test_layers_of_different_shapes_share_memory_and_never_meet(kernels, rank):
    sliding, full = Window(((0, 3), (3, 4)), 32, 20), Full(((0, 1), (0, 1)), 64)
    declared = Declared([sliding, full, sliding, sliding, Latent(32), full, sliding, full, sliding], kernels, rank)
    windows = plan_groups(declared, 100)
    layout = CacheLayout(declared, windows)
    caches = layout.new_caches(2 * len(windows), 1)

    def places():
        for layer, (spec, each) in enumerate(zip(declared.cache_specs, caches, strict=True)):
            group, stride = layout.views[each.group]
            assert windows[group] == getattr(spec, "window", None)
            for head in range(len(declared.kv_heads(spec))):
                yield each, torch.tensor([group, group + len(windows)]) * stride, head, 4.0 * layer + head

    for each, blocks, head, mark in places():
        each.write_blocks(blocks, head, torch.full_like(each.read_blocks(blocks, head), mark))
    assert all((each.read_blocks(blocks, head) == mark).all() for each, blocks, head, mark in places())


def test_a_window_that_the_context_never_fills_needs_no_group_and_a_draft_model_may_widen_one():
    declared = Declared(gemma(12, 1024, (1, 64)))
    assert (plan_groups(declared, 1024), plan_groups(declared, 1025)) == ((None,), (None, *[1024] * 5))
    assert [widen((64, 64, 8), needed) for needed in (16, 100, None)] == [(64, 64, 8), (100, 100, 8), (None, None, 8)]


def test_states_get_as_many_slots_as_are_of_use_or_fit():
    assert [sizes.num_states(1000, 10, memory) for memory in (10**9, 50_000, 0)] == [100, 50, 4]
    assert sizes.num_states(0, 10, 10**9) == 0
