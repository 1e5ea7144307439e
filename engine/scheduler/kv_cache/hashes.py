"""The keys of the prefix cache. A full block's hash covers a salt, and every token and image up to the block's end."""

from array import array
from hashlib import sha256

from tailrace.ipc.generation import Prompt
from tailrace.ipc.settings import TOKENS_PER_BLOCK


class PromptHashes:
    """What the choices of one prompt share, so that its blocks are hashed once."""

    __slots__ = ("hashes", "image_marks", "is_private", "salt", "token_ids")

    def __init__(self, prompt: Prompt, salt: bytes, *, is_private: bool = False) -> None:
        self.token_ids = prompt.token_ids
        self.salt = salt
        self.is_private = is_private  # its tokens must not appear in KV events
        self.image_marks = _image_marks(prompt)
        self.hashes: list[bytes] = []  # of the blocks that lie wholly inside the prompt, as far as they were needed


class BlockHashes:
    """The hashes of one sequence: its prompt's, and then its own. The sequence goes on appending to `output_ids`."""

    __slots__ = ("_output_ids", "_own", "prompt")

    def __init__(self, prompt: PromptHashes, output_ids: list[int]) -> None:
        self.prompt = prompt
        self._output_ids = output_ids
        self._own: list[bytes] = []

    def first(self, num_blocks: int) -> list[bytes]:
        """Those blocks must be full."""
        prompt = self.prompt
        hashes, num_shared = prompt.hashes + self._own, len(prompt.token_ids) // TOKENS_PER_BLOCK
        for index in range(len(hashes), num_blocks):
            parent, tokens = hashes[-1] if hashes else prompt.salt, array("I", self.token_ids(index))
            hashes.append(sha256(parent + tokens.tobytes() + prompt.image_marks.get(index, b"")).digest())
            (prompt.hashes if index < num_shared else self._own).append(hashes[-1])
        del hashes[num_blocks:]
        return hashes

    def token_ids(self, block_index: int) -> list[int]:
        prompt_ids, start = self.prompt.token_ids, block_index * TOKENS_PER_BLOCK
        end = start + TOKENS_PER_BLOCK
        if end <= len(prompt_ids):
            return prompt_ids[start:end]
        return prompt_ids[start:] + self._output_ids[max(0, start - len(prompt_ids)) : end - len(prompt_ids)]


def _image_marks(prompt: Prompt) -> dict[int, bytes]:
    """By block: a digest of the images that begin in it, and of where they stand."""
    marks: dict[int, bytes] = {}
    for image in prompt.images:
        index = min(image.positions) // TOKENS_PER_BLOCK
        marks[index] = sha256(marks.get(index, b"") + image.digest + array("I", image.positions).tobytes()).digest()
    return marks
