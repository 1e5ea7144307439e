"""The tensors that a checkpoint may have and a model need not read. Any other that is left unread is refused."""

import re
from collections.abc import Iterable
from typing import Any

from tailrace.ipc.checkpoint import text_config

SKIPPED = (
    r"(^|\.)mtp\.",  # the layers that predict further tokens, which only a drafter would use
    r"\.rotary_emb\.",  # frequencies that older checkpoints store, and that follow from config.json
    r"\.(attn|attention)\.(bias|masked_bias|causal_mask)$",  # and likewise, causal masks
)
# What a wrapper has beside its decoder. Text does not pass through them.
AUDIO_TOWERS = ("audio_tower", "embed_audio")
TOWERS = (
    *("visual", "vision_tower", "vision_model", "vision_embedder", "embed_vision"),
    *("multi_modal_projector", "mm_projector", "connector", *AUDIO_TOWERS),
)


def refuse_unread(names: Iterable[str], config: dict[str, Any], towers: Iterable[str] = ()) -> None:
    """Also skips the `towers`, and the predicting layers that some families number on from the decoder's last."""
    text = text_config(config)
    patterns = [*SKIPPED, *(rf"^(model\.)?{tower}\." for tower in towers)]
    first, count = text.get("num_hidden_layers"), text.get("num_nextn_predict_layers", text.get("num_mtp_layers"))
    if isinstance(first, int) and isinstance(count, int):
        patterns += [rf"\.layers\.{index}\." for index in range(first, first + count)]
    skipped = re.compile("|".join(patterns))
    if unused := [name for name in names if not skipped.search(name)]:
        raise ValueError(f"the checkpoint has a tensor that this architecture does not use: {min(unused)}")
