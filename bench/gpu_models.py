"""Folders for models in real shapes, to be served with random weights. Nothing is downloaded."""

import json
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from bench.families import Config, cost, decoder, full_every


@dataclass(frozen=True)
class Shape:
    name: str
    architecture: str
    config: Config

    @property
    def vocabulary(self) -> int:
        return int(self.config["vocab_size"])

    @property
    def bytes_per_token(self) -> int:
        """The bfloat16 matrices that one token is multiplied by; of the embeddings it reads only a row."""
        weights = cost(self.config)
        return 2 * (weights.body_weights + weights.head_weights)

    def write(self, folder: Path) -> None:
        defaults = {"dtype": "bfloat16", "max_position_embeddings": 32768, "bos_token_id": 1, "eos_token_id": 2}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(defaults | {"architectures": [self.architecture]} | self.config))
        (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
        _tokenizer(self.vocabulary).save(str(folder / "tokenizer.json"))


# fmt: off
SHAPES = {
    "1B": Shape("Llama-3.2-1B", "LlamaForCausalLM", decoder("llama", 16, 2048, 8192, 128256, 32, 8, 64)),
    "8B": Shape("Llama-3.1-8B", "LlamaForCausalLM", decoder(
        "llama", 32, 4096, 14336, 128256, 32, 8, 128, tie_word_embeddings=False,
    )),
    "30B-A3B": Shape("Qwen3-30B-A3B", "Qwen3MoeForCausalLM", decoder(
        "qwen3_moe", 48, 2048, 6144, 151936, 32, 4, 128, tie_word_embeddings=False,
        num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True,
    )),
    "9B": Shape("Qwen3.5-9B", "Qwen3_5ForCausalLM", decoder(
        "qwen3_5_text", 32, 4096, 12288, 248320, 16, 4, 256, tie_word_embeddings=False,
        layer_types=full_every(4, "linear_attention", 32),
        linear_num_key_heads=16, linear_num_value_heads=32, linear_key_head_dim=128, linear_value_head_dim=128,
    )),
}
TINY = Shape("tiny", "LlamaForCausalLM", decoder("llama", 2, 64, 128, 512, 4, 4, 16, max_position_embeddings=2048))
# fmt: on


def _tokenizer(size: int) -> Tokenizer:
    """Every token has text, so a stream costs the workers what a real one does."""
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"Ġx{number:x}" for number in range(size - len(tokens))]
    tokenizer = Tokenizer(models.BPE({token: token_id for token_id, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return tokenizer
