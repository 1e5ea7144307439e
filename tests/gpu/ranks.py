"""What a rank must do on a GPU, real or pretended."""

from contextlib import contextmanager

import msgspec
import pytest
import torch
import transformers
from tokenizers import Tokenizer

from bench import gpu_models
from tailrace.engine.executor.kv_transfer import KvTransferWorker
from tailrace.ipc import kv_transfer
from tailrace.ipc.generation import Array, Grammar, Image, Prompt
from tailrace.ipc.token_ids import pack
from tests.engine.executor.rig import REQUESTS, Engine, tiny_model
from tests.engine.models.rig import TINY
from tests.gpu.families import every_family, family, logprobs, requests, use_lively_weights

# The bias decides every token by far more than rounding could, and the penalty makes it depend on those before.
BIAS = {token: 200.0 - 5 * token for token in range(3, 30)}
COUNT = {"temperature": 0, "logit_bias": BIAS, "presence_penalty": 500.0, "logprobs": 1, "prompt_logprobs": 1}
COUNTING = [(list(range(3, 30)) * copies, COUNT) for copies in (1, 2, 3)]
SMALL = {"kv_cache_tokens": 1024, "max_num_seqs": 8, "max_num_batched_tokens": 64}
PLAIN = {"backend": "plain", "async_scheduling": False}


def on_gpu(model=None, **settings):
    return Engine(model, **{"device": "cuda", "backend": "cuda", "dtype": "float32", **SMALL, **settings})


def assert_agree(found, expected, tolerance=1e-4):
    for [ours], [theirs] in zip(found, expected, strict=True):
        assert ours.token_ids == theirs.token_ids == list(range(3, 27))
        ours, theirs = ([each.logprob for each in one.prompt_logprobs + one.logprobs] for one in (ours, theirs))
        assert ours == pytest.approx(theirs, abs=tolerance)


@contextmanager
def no_host_waits():
    """Waiting for an event is allowed: that is how a step is collected."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class RankOnAGpu:
    def test_the_defaults_are_our_kernels_graphs_overlap_and_a_share_of_the_memory(self, monkeypatch):
        replays, replay = [], torch.cuda.CUDAGraph.replay
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
        engine = Engine(device="auto", gpu_memory_utilization=0.25, max_num_seqs=8, max_num_batched_tokens=64)
        runner, capacity = engine.rank.runner, engine.rank.capacity
        assert (capacity.description, runner.backend.dtype) == ("cuda, cuda kernels", torch.bfloat16)
        share = capacity.num_blocks * 16 * runner.model.cache_bytes_per_token / torch.cuda.mem_get_info()[1]
        assert 0.1 < share < 0.25
        assert_agree(engine.together(COUNTING), on_gpu(**PLAIN).together(COUNTING), tolerance=0.02)
        assert replays and engine.num_overlaps

    @pytest.mark.parametrize(
        "settings",
        [{}, {"enforce_eager": True}, {"kv_cache_tokens": 128}, {"speculative": "ngram"}, {"speculative": "model"}],
        ids=str,
    )
    def test_it_agrees_with_plain_torch_a_step_at_a_time(self, settings):
        if settings.get("speculative") == "model":
            settings = {"speculative": tiny_model(64, layers=1)}
        assert_agree(on_gpu(**settings).together(COUNTING), on_gpu(**PLAIN).together(COUNTING))

    @pytest.mark.parametrize("logprobs_mode", ["raw_logprobs", "processed_logprobs"])
    def test_no_sampling_setting_makes_the_host_wait(self, logprobs_mode):
        engine = on_gpu(logprobs_mode=logprobs_mode)
        with no_host_waits():
            outputs = engine.together([(prompt, sampling | {"max_tokens": 20}) for prompt, sampling in REQUESTS])
        assert all(output.token_ids and not output.error for samples in outputs for output in samples)

    def test_a_grammar_holds_while_steps_overlap(self, tmp_path):
        gpu_models.TINY.write(tmp_path)
        engine = on_gpu(str(tmp_path))
        with no_host_waits():
            *token_ids, _ = engine.generate([300], grammar=Grammar("regex", "(yes|no){3}")).token_ids
        assert Tokenizer.from_file(str(tmp_path / "tokenizer.json")).decode(token_ids).replace("yes", "no") == "nonono"
        assert engine.num_overlaps

    def test_prompts_drafts_and_decoding_all_replay_graphs(self, monkeypatch):
        engine = on_gpu(speculative="ngram", max_num_batched_tokens=200)
        monkeypatch.setattr(engine.rank.runner, "eager_inputs", lambda *_: pytest.fail("a step ran eagerly"))
        assert_agree(engine.together(COUNTING), on_gpu(**PLAIN).together(COUNTING))
        assert engine.generate([5] * 20, temperature=0, logit_bias={5: 100.0}).token_ids == [5] * 24

    @every_family
    def test_a_native_family_in_graphs(self, monkeypatch, case):
        """With chunks, a window that slides, padding beside recurrent states, and the check at start-up."""
        use_lively_weights(monkeypatch)
        small, work = {"max_num_batched_tokens": 16, "max_num_seqs": 3}, requests(21, 5, 1, max_tokens=4)
        engine = on_gpu(family(case), **small)
        with no_host_waits():
            found = logprobs(engine.together(work))
        expected = logprobs(on_gpu(family(case), **small, **PLAIN).together(work))
        torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)

    def test_a_family_that_is_not_native(self, tmp_path):
        transformers.AutoConfig.for_model("gpt2", **TINY).save_pretrained(tmp_path)
        outputs = []
        for settings in ({}, PLAIN):
            torch.manual_seed(0)  # for the weights that transformers makes
            outputs.append(on_gpu(str(tmp_path), **settings).together(COUNTING[:1] * 2))
        assert_agree(*outputs)

    def test_an_image_changes_the_answer(self, tmp_path):
        vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
        vision |= {"image_size": 32, "patch_size": 8}
        transformers.Idefics3Config(text_config=TINY | {"model_type": "llama"}, vision_config=vision).save_pretrained(
            tmp_path
        )
        engines = on_gpu(str(tmp_path)), on_gpu(str(tmp_path), **PLAIN)

        def answers(shade):
            image = Image(shade, [1, 2, 3, 4], {"pixel_values": Array("uint8", [1, 3, 32, 32], shade * 3072)})
            return [engine.together([(Prompt(pack([3] * 6), [image]), COUNT)]) for engine in engines]

        assert_agree(*(dark := answers(b"\0")))
        assert dark[0] != answers(b"\xff")[0]

    @torch.inference_mode()
    def test_blocks_move_between_engines(self):
        producer, consumer, sent = on_gpu(), on_gpu(), []
        producer.generate(list(range(3, 43)), max_tokens=1)
        KvTransferWorker(producer.rank.runner, 0, sent.append).accept(kv_transfer.ReadBlocks(0, [[0, 1]]))
        writer = KvTransferWorker(consumer.rank.runner, 0, sent.append)
        for each in sent[:-1]:
            piece = msgspec.msgpack.decode(msgspec.msgpack.encode(each.message), type=kv_transfer.Piece)
            writer.accept(kv_transfer.WritePiece(0, [[5, 4]], piece))
        writer.accept(kv_transfer.EndWrite(0))
        assert sent[-1].message.has_all
        for ours, theirs in zip(consumer.rank.runner.caches, producer.rank.runner.caches, strict=True):
            assert theirs.keys[:2].any() and torch.equal(ours.keys[[5, 4]], theirs.keys[:2])
            assert torch.equal(ours.values[[5, 4]], theirs.values[:2])
