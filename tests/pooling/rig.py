"""Models that pool: real and tiny ones, their references in transformers, and a whole engine around them in memory."""

import json
import shutil
from functools import cache
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

from tailrace.engine.executor.startup import load_rank
from tests.engine.executor.rig import new_folder, start_for
from tests.engine.models.rig import randomize
from tests.rig import Rig

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TINY = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 3}
TINY |= {"max_position_embeddings": 160}


@cache
def hub_folder(name):
    return snapshot_download(name, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])


def write_json(folder, name, value):
    Path(folder, name).parent.mkdir(exist_ok=True)
    Path(folder, name).write_text(json.dumps(value))


def write_stages(folder, *kinds, **pooling):
    """As sentence-transformers saves them."""
    stages = [
        {"path": f"{at}_{kind}", "type": f"sentence_transformers.models.{kind}"} for at, kind in enumerate(kinds, 1)
    ]
    write_json(folder, "modules.json", [{"path": "", "type": "sentence_transformers.models.Transformer"}, *stages])
    write_json(folder, "1_Pooling/config.json", pooling)


def save_tiny(auto_class, model_type, tokenizer_folder, **options):
    """Returns the folder, and the float32 reference."""
    folder = new_folder()
    for path in Path(tokenizer_folder).glob("tokenizer*.json"):
        shutil.copy(path, folder)
    vocab_size = len(tokenizer_of(tokenizer_folder))
    config = transformers.AutoConfig.for_model(model_type, **TINY | {"vocab_size": vocab_size} | options)
    model = randomize(getattr(transformers, auto_class).from_config(config)).requires_grad_(False)
    model.save_pretrained(folder)
    return folder, model


@cache
def tokenizer_of(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


class _Runner:
    def __init__(self, start):
        with torch.inference_mode():
            self.rank, self.plans = load_rank(start, lambda done, total: None), []

    @torch.inference_mode()
    def run(self, plan):
        self.plans.append(plan)
        return self.rank.executor.run(plan)


def pooling_rig(folder, workers=1, race=0, **settings):
    """Every core of the engine, with a real rank. On plain torch in float32, unless `dtype` says otherwise."""
    settings = {"device": "cpu", "num_threads": 1, "dtype": "float32", "load_format": "auto"} | settings
    start = start_for(str(folder), **settings)
    runners = [_Runner(start)]
    return Rig(
        model=str(folder), workers=workers, race=race, capacity=runners[0].rank.capacity,
        rank=lambda: runners.pop() if runners else _Runner(start), replay=None, **settings,
    )  # fmt: skip


def vectors(rig, given, **fields):
    return torch.tensor(
        [row["embedding"] for row in rig.ask("/v1/embeddings", {"input": given, **fields}).json()["data"]]
    )


def scores(rig, query, documents, **fields):
    answer = rig.ask("/score", {"queries": query, "documents": documents, **fields}).json()
    return torch.tensor([row["score"] for row in answer["data"]])
