"""Tokenizers of every kind: real ones from the hub, and small ones trained here."""

import json
from functools import cache
from pathlib import Path

import tokenizers
from huggingface_hub import snapshot_download
from tokenizers import decoders, models, pre_tokenizers, trainers

from tailrace.workers.text.tokenizer import Tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
T5 = "google-t5/t5-small"
SPECIALS = ["<unk>", "<s>", "</s>", "[TOOL_CALLS]"]
CORPUS = ["Water the seedlings, then weed the beds. It isn't late; is it? Roses, rosemary and café au lait."] * 3


@cache
def folder_of(model):
    return snapshot_download(model, allow_patterns=["config.json", "tokenizer*.json", "special*.json", "*.jinja"])


@cache
def real(model):
    return Tokenizer(folder_of(model))


def save(backend, folder, **config):
    Path(folder).mkdir(exist_ok=True)
    backend.save(str(Path(folder, "tokenizer.json")))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", **config}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


def byte_fallback():
    """Llama 2's and Mistral's kind."""
    backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=90, special_tokens=SPECIALS))
    described = json.loads(backend.to_str())
    vocabulary = described["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    described["model"]["byte_fallback"] = True
    backend = tokenizers.Tokenizer.from_str(json.dumps(described))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return backend


def unusual_byte_fallback():
    """The same text as `byte_fallback`, through a decoder that has no table path."""
    backend = byte_fallback()
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), decoders.Replace("▁", " ")])
    return backend


def word_piece():
    backend = tokenizers.Tokenizer(models.WordPiece(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.train_from_iterator(CORPUS, trainers.WordPieceTrainer(vocab_size=90, special_tokens=SPECIALS))
    backend.decoder = decoders.WordPiece()
    return backend


def word_suffix():
    backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", end_of_word_suffix="</w>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    trainer = trainers.BpeTrainer(vocab_size=90, special_tokens=SPECIALS, end_of_word_suffix="</w>")
    backend.train_from_iterator(CORPUS, trainer)
    backend.decoder = decoders.BPEDecoder()
    return backend
