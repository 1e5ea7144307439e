"""Random adapters, as PEFT itself writes them."""

import copy
from functools import cache
from pathlib import Path

import peft
import torch
import transformers

from tests.engine.executor.rig import new_folder
from tests.engine.models.rig import save_tiny
from tests.servers import model_folder


def save_adapter(base, seed=0, **options):
    """Returns its folder, and a copy of `base` with the adapter on it."""
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options
    model, folder = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**options)).eval(), Path(new_folder())
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = (torch.randn(parameter.shape, generator=generator) * 0.1).bfloat16().float()
    model.save_pretrained(folder, save_embedding_layers=True if "lm_head" in options["target_modules"] else "auto")
    return folder, model


@cache
def tiny_llama(**options):
    """Its folder, and the model."""
    return (folder := Path(new_folder())), save_tiny(folder, "llama", max_position_embeddings=256, **options)


@cache
def speaking_llama():
    """The same, with SmolLM2's tokenizer."""
    folder, model = tiny_llama(vocab_size=49152, tie_word_embeddings=True)
    transformers.AutoTokenizer.from_pretrained(model_folder()).save_pretrained(folder)
    return folder, model
