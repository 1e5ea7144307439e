"""The decoder of a model that `ipc/wrappers.py` lists, and its vision tower."""

import importlib
from dataclasses import replace
from itertools import product
from typing import Any

from tailrace.engine.layers import Loader
from tailrace.engine.models.model import Model
from tailrace.engine.models.registry import FAMILIES, architecture
from tailrace.engine.models.vision import TOWERS
from tailrace.ipc.wrappers import WRAPPERS, unwrap

# Releases, and the versions of transformers that save them again, differ in where they put the decoder and its head.
DECODERS = ("model.language_model", "language_model.model", "language_model", "model.text_model", "model")
STACKS = ("layers", "blocks")  # transformers saves Kimi-K2.5's layers under the name that its tower has for them
HEADS = ("lm_head", "language_model.lm_head")


def wraps_a_family(raw: dict[str, Any]) -> bool:
    """A wrapper with another head, such as a classifier's, does not count."""
    generates = architecture(raw, "ForCausalLM").endswith(("ForConditionalGeneration", "ForCausalLM"))
    return str(raw.get("model_type")) in WRAPPERS and generates and str(unwrap(raw)["model_type"]) in FAMILIES


def load_decoder(raw: dict[str, Any], loader: Loader) -> Model:
    """`raw` is the wrapper's config.json."""
    text = unwrap(raw)
    if (family := FAMILIES.get(text["model_type"])) is None:
        raise ValueError(f"a {raw['model_type']} model with a {text['model_type']} decoder is not supported")
    return family.load(text, find_decoder(loader))


def has_tower(raw: dict[str, Any]) -> bool:
    """One that we can run. Any other wrapper takes text alone."""
    return raw["model_type"] in TOWERS and bool(raw.get("vision_config"))


def load_with_tower(raw: dict[str, Any], loader: Loader, max_step_tokens: int) -> Model:
    """The decoder's rotary table gets a spare row for each token of a step, which `Mrope` needs."""
    model = load_decoder(raw, replace(loader, max_model_len=loader.max_model_len + max_step_tokens))
    code = importlib.import_module(f"{__package__}.vision.{TOWERS[raw['model_type']]}")
    try:
        model.tower = code.load(raw, loader, model)
    except ValueError as error:
        raise ValueError(f"{error}; --language-model-only would leave the vision tower out") from None
    return model


def find_decoder(loader: Loader) -> Loader:
    stacks = (pair for pair in product(DECODERS, STACKS) if loader.at_root(".".join(pair)).is_stored())
    module, stack = next(stacks, (DECODERS[0], STACKS[0]))
    head = next((name for name in HEADS if loader.at_root(name).is_stored()), HEADS[0])
    return replace(loader.at_root(module), head=head).renamed(layers=stack)
