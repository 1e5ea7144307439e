"""The decoder of Qwen2.5-VL: Qwen2. Its RoPE has three axes, but a token of text has the same position on all."""

from tailrace.engine.models import qwen2
from tailrace.engine.models.config import Positive

load = qwen2.load


class Config(qwen2.Config, frozen=True, kw_only=True):
    vocab_size: Positive = 152064
    hidden_size: Positive = 8192
    intermediate_size: Positive = 29568
    num_hidden_layers: Positive = 80
    num_attention_heads: Positive = 64
    num_key_value_heads: Positive | None = 8
    rms_norm_eps: float = 1e-5
    rope_theta: float = 1e6
    max_window_layers: int = 80
