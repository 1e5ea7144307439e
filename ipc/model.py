"""What the launcher finds out about a model, once, for every process."""

from msgspec import Struct

from tailrace.ipc.pooling import Pooling


class ModelInfo(Struct, frozen=True, kw_only=True):
    folder: str
    tokenizer_folder: str
    draft_folder: str | None = None  # the model that --speculative names
    adapters: dict[str, str] = {}  # the folders of the LoRA adapters to load at launch, by name
    adapter_digests: dict[str, str] = {}  # as `digest`, by those folders
    chat_template: str | None = None  # the text of --chat-template
    vocab_size: int
    max_model_len: int  # prompt and output together; the ranks lower it when their cache is smaller
    eos_token_ids: list[int]
    pooling: Pooling | None = None  # None: the model generates
    sampling_defaults: dict[str, float | int] = {}  # from generation_config.json, under the names of `Sampling`
    max_new_tokens: int | None = None  # the operator's limit on every choice
    digest: str = ""  # of config.json and of the weights, if they are read
    exact_digest: str = ""  # of every byte of them, and only for an engine that exchanges KV blocks

    @property
    def task(self) -> str:
        return self.pooling.task if self.pooling else "generate"
