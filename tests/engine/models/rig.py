"""Tiny random checkpoints, ranks on threads, and a paged batch driven by hand."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers.initialization import no_init_weights

from tailrace.engine.kernels.backend import TOKENS_PER_BLOCK
from tailrace.engine.kernels.batches import paged_batch, states_in_place
from tailrace.engine.kernels.plain import PlainBackend
from tailrace.engine.models import SingleRank, load_model

PLAIN = PlainBackend(torch.device("cpu"), torch.float32)
VOCABULARY = 211
CONTEXT = 64
TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": CONTEXT,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SEQUENCES = [torch.randint(VOCABULARY, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in (37, 5, 18)]


def randomize(model):
    """transformers starts biases at 0 and norms at 1, which would hide a loader that skipped them."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator) * 0.1
        parameter.data = (noise + (parameter.ndim == 1 and "bias" not in name)).bfloat16().float()
    stored = model.state_dict()
    for name, buffer in model.named_buffers():
        if name in stored and buffer.is_floating_point():
            buffer.copy_((buffer + torch.randn(buffer.shape, generator=generator) * 0.1).bfloat16())
    return model.eval()


def save_tiny(folder, model_type, max_shard_size="1GB", **options):
    """Returns the float32 reference."""
    config = transformers.AutoConfig.for_model(model_type, **TINY | options)
    model = randomize(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return model


@torch.inference_mode()
def reference_logits(model, sequences=SEQUENCES):
    return torch.cat([model(torch.tensor([ids]), use_cache=False).logits[0] for ids in sequences])


class ThreadGroup:
    def __init__(self, rank, barrier, shares):
        self.rank, self.size, self._barrier, self._shares = rank, len(shares), barrier, shares

    def all_reduce(self, x):
        self._shares[self.rank] = x
        self._barrier.wait()
        total = sum(self._shares[1:], self._shares[0])
        self._barrier.wait()
        return total


def on_ranks(size, work):
    """`work(group)` of every rank."""
    if size == 1:
        return [work(SingleRank())]
    barrier, shares = threading.Barrier(size, timeout=60), [None] * size
    # A tower is built with torch's initializers swapped out, and two threads may each put back the other's stand-ins.
    # Around them all, this puts back the real ones, without which later tests would get weights of stale memory.
    with no_init_weights(), ThreadPoolExecutor(size) as pool:
        return list(pool.map(work, [ThreadGroup(rank, barrier, shares) for rank in range(size)]))


def load(folder, backend=PLAIN, group=None, **options):
    return load_model(folder, backend, group or SingleRank(), **{"max_model_len": CONTEXT} | options)


@torch.inference_mode()
def paged_logits(model, sequences=SEQUENCES, chunk=11, embeddings=None):
    """Every token's logits, with the sequences side by side in interleaved blocks, `chunk` tokens of each a step."""
    longest, count = max(map(len, sequences)), len(sequences)
    width = -(-longest // TOKENS_PER_BLOCK)
    caches = model.new_caches(count * width, 1 + count)
    embeddings = embeddings or [model.embed(torch.tensor(ids, dtype=torch.int32)) for ids in sequences]
    logits = [[] for _ in sequences]
    for start in range(0, longest, chunk):
        spans = {s: range(start, min(start + chunk, len(ids))) for s, ids in enumerate(sequences) if start < len(ids)}
        tables = [[s + count * b for b in reversed(range(width))] for s in spans]
        sources, targets = states_in_place(list(spans.values()), [1 + s for s in spans])
        batch = paged_batch(list(spans.values()), tables, state_sources=sources, state_targets=targets)
        hidden = model.forward(torch.cat([embeddings[s][start : start + chunk] for s in spans]), batch, caches)
        for s, rows in zip(spans, model.logits(hidden).split([len(span) for span in spans.values()]), strict=True):
            logits[s].append(rows)
    return torch.cat([rows for own in logits for rows in own])


def sharded_logits(folder, size, backend=PLAIN, **options):
    return torch.cat(on_ranks(size, lambda group: paged_logits(load(folder, backend, group, **options))), dim=1)


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=2e-4)


def hub_folder(name):
    return snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="onnx/*")


def edit_config(folder, without=(), **changes):
    path = folder / "config.json"
    config = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(config | changes))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)
