"""Models that embed or score: an encoder, or a native decoder with a pooling head in place of its logits."""

from dataclasses import replace
from typing import Any

from tailrace.engine.layers import Loader
from tailrace.engine.layers.pooling import Classifier, Dense, PoolingHead
from tailrace.engine.models import bert
from tailrace.engine.models.config import parse_config
from tailrace.engine.models.model import Model
from tailrace.engine.models.registry import FAMILIES
from tailrace.engine.models.skipped import refuse_unread
from tailrace.engine.weights import Checkpoint, RandomWeights
from tailrace.ipc.pooling import ENCODERS, DenseStage, Pooling


def load_pooled(raw: dict[str, Any], loader: Loader, pooling: Pooling) -> Model:
    model: Model
    if pooling.is_encoder:
        model, head = bert.load(parse_config(raw, bert.Config), loader, pooling)
    else:
        model, head = _load_decoder(raw, loader, pooling)
    refuse_unread(loader.weights.unread, raw)
    head.dense.extend(_load_stage(stage, loader) for stage in pooling.dense_stages)
    model.pooling_head = head
    return model


def _load_decoder(raw: dict[str, Any], loader: Loader, pooling: Pooling) -> tuple[Model, PoolingHead]:
    if (family := FAMILIES.get(model_type := str(raw.get("model_type")))) is None:
        raise ValueError(
            f"a model of type {model_type} cannot {pooling.task} here; these can: {', '.join((*ENCODERS, *FAMILIES))}"
        )
    if pooling.answer_tokens:
        return family.load(raw, loader), PoolingHead(pooling)
    # It needs no logits, and its checkpoint may have no matrix for them. Tied, they cost no memory.
    loader.at_root(loader.head).skip()
    is_bare = loader.at_root("embed_tokens").is_stored()
    model = family.load(
        raw | {"tie_word_embeddings": True}, replace(loader, head="", module="" if is_bare else "model")
    )
    if pooling.task == "embed":
        return model, PoolingHead(pooling)
    return model, PoolingHead(pooling, classifier=Classifier(loader.at_root("score"), model.hidden_size, bias=False))


def _load_stage(stage: DenseStage, loader: Loader) -> Dense:
    if not isinstance(loader.weights, RandomWeights):
        loader = replace(loader, weights=Checkpoint(loader.folder / stage.path))
    dense = Dense(loader.at_root("linear"), stage.inputs, stage.outputs, bias=stage.has_bias, tanh=stage.has_tanh)
    refuse_unread(loader.weights.unread, {})
    return dense
