"""What an engine makes of a prompt when its model does not generate: one vector, or one score.

A rank pools the final hidden states of a prompt's tokens, and passes that through the model's dense layers. The worker
finishes the result as each request asks: it cuts and normalizes a vector, or takes a score's sigmoid.
"""

from typing import Literal

from msgspec import Struct

# In the order in which sentence-transformers joins them, where a model asks for several.
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
ENCODERS = ("bert", "roberta", "xlm-roberta")  # by `model_type`


class DenseStage(Struct, frozen=True):
    """A linear layer of sentence-transformers', with its weights in a folder of its own inside the model's."""

    path: str
    inputs: int
    outputs: int
    has_bias: bool
    has_tanh: bool


class Pooling(Struct, frozen=True, kw_only=True):
    """What the launcher has read of such a model's files and the operator's settings."""

    task: Literal["embed", "score"]
    is_encoder: bool  # every token attends to the whole prompt
    modes: tuple[PoolingMode, ...]
    size: int  # of a result, in float32 values
    dense_stages: tuple[DenseStage, ...] = ()
    answer_tokens: tuple[int, int] | None = None  # "no" and "yes": a score is the second's logit less the first's
    has_activation: bool = True  # vectors are normalized, or scores go through a sigmoid, unless a request says not
    dimensions: int | None = None  # to keep of a vector, unless a request says otherwise
    prompts: dict[str, str] = {}  # by name, what the model was trained to find ahead of a text
    default_prompt: str = ""
    pools_prompt: bool = True  # the tokens of that prompt count in the result
    is_lower_case: bool = False  # texts are put in lower case before the tokenizer sees them

    @property
    def needs_whole_prompts(self) -> bool:
        """Then a prompt is computed in one step, and the prefix cache is of no use to it."""
        return self.is_encoder or self.modes != ("lasttoken",)


class Segments(Struct, frozen=True, array_like=True):
    """Where the parts of a pooled prompt begin."""

    second_text: int | None = None  # of a pair: the tokens from here on have token type 1
    first_pooled: int = 0
