"""Images as a gateway sends them. It is plain data, so a request's schema may hold it as a field."""

from msgspec import Struct

from tailrace.ipc.generation import Array


class Preprocessed(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A tensor that is neither batched nor flat is shared by all the images."""

    tensors: dict[str, Array]  # pixel_values among them
    placeholders: list[tuple[int, int]]  # each image's (offset, length) in the prompt
    im_token_id: int | None = None  # only this token of a placeholder takes an embedding; None: all of them do
    batched_keys: list[str] = []  # axis 0 is the image
    flat_keys: dict[str, str] = {}  # axis 0 is split by the sizes in the tensor that is named
