"""What a family's image processor does in a worker. Whatever the family, a rank gets `[tiles, 3, height, width]`.

The roundings are those of transformers' processors: a pixel's difference in size changes every pixel of the result.
These modules only name the types of numpy and Pillow, which a worker imports with its first image.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from tailrace.ipc.generation import Array

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

    from tailrace.workers.images.view import View

PIXELS = "pixel_values"


class ImageProcessor(ABC):
    """How one model resizes a picture, spells it in a prompt, and takes it from a gateway. It holds no state."""

    placeholder: str  # what the chat template writes for an image
    image_token: str  # each of these in the prompt takes one embedding
    image_token_id: int
    attends_both_ways = False  # see `Image.attends_both_ways`

    @abstractmethod
    def count_tokens(self, width: int, height: int) -> int:
        """The embeddings that a picture of this size will give."""

    @abstractmethod
    def count_pixels(self, width: int, height: int) -> int:
        """In the tiles that a picture of this size will give."""

    @abstractmethod
    def cut(self, picture: "Picture") -> tuple[str, list["Picture"]]:
        """What replaces the placeholder of an RGB picture, and its tiles, all of one size."""

    @abstractmethod
    def read_tensors(self, tensors: dict[str, "View"]) -> dict[str, Array]:
        """The arrays for the ranks, from one image's share of what transformers' processor or a gateway's made."""

    @abstractmethod
    def count_embeddings(self, tiles: int, height: int, width: int) -> int: ...

    def grid(self, height: int, width: int) -> tuple[int, int] | None:
        """See `Image.grid`."""
        return None


class OneTile(ImageProcessor):
    """For towers that take a picture whole, and give a token for each square of `token_side` pixels."""

    token_side: int
    markup = "{}"  # around the image's tokens

    def __init__(self, settings: dict[str, Any], resample: int) -> None:
        self._resizes = settings.get("do_resize") is not False
        self._resample = settings.get("resample", resample)

    @abstractmethod
    def fit(self, width: int, height: int) -> tuple[int, int]:
        """The size that a picture is stretched to."""

    def count_tokens(self, width: int, height: int) -> int:
        width, height = self._size(width, height)
        return self.count_embeddings(1, height, width)

    def count_pixels(self, width: int, height: int) -> int:
        return self.count_tokens(width, height) * self.token_side**2

    def cut(self, picture: "Picture") -> tuple[str, list["Picture"]]:
        tokens = self.image_token * self.count_tokens(*picture.size)
        return self.markup.format(tokens), [picture.resize(self._size(*picture.size), self._resample)]

    def count_embeddings(self, tiles: int, height: int, width: int) -> int:
        if height % self.token_side or width % self.token_side:
            raise ValueError(f"an image has {width} x {height} pixels, but both must be multiples of {self.token_side}")
        return tiles * height * width // self.token_side**2

    def _size(self, width: int, height: int) -> tuple[int, int]:
        return self.fit(width, height) if self._resizes else (width, height)
