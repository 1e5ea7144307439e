"""A draft model must mean by each token id what the target means."""

from tailrace.ipc.checkpoint import read_config, read_json, text_config
from tailrace.ipc.model import ModelInfo


def check_same_vocabulary(target: ModelInfo, draft_folder: str) -> None:
    ours, theirs = _pieces(target.tokenizer_folder), _pieces(draft_folder)
    if ours is None or theirs is None:
        if (size := text_config(read_config(draft_folder)).get("vocab_size")) != target.vocab_size:
            raise ValueError(f"the draft model has another vocabulary: {size} tokens, not {target.vocab_size}")
    elif ours != theirs:
        token = min(token for token in ours.keys() | theirs.keys() if ours.get(token) != theirs.get(token))
        raise ValueError(
            f"the draft model has another vocabulary: its token {token} is {theirs.get(token)!r}, "
            f"and the model's is {ours.get(token)!r}"
        )


def _pieces(folder: str) -> dict[int, str] | None:
    if not (tokenizer := read_json(folder, "tokenizer.json")):
        return None
    listed = tokenizer["model"]["vocab"]
    if isinstance(listed, dict):
        pieces = {token: piece for piece, token in listed.items()}
    else:
        pieces = {token: piece for token, (piece, _) in enumerate(listed)}
    return pieces | {added["id"]: added["content"] for added in tokenizer.get("added_tokens", ())}
