"""The two ways in for images: `data:` URLs in a chat, and tensors that a gateway has preprocessed."""

import hashlib
from collections.abc import Callable, Sequence

from tailrace.ipc.generation import Array, Image, Prompt
from tailrace.ipc.token_ids import TokenIds, pack
from tailrace.workers.images.preprocessed import Preprocessed
from tailrace.workers.images.tiling import IMAGE_TOKEN, Tiling, read_tiling
from tailrace.workers.preparing import pause

MAX_PIXELS = 8192 * 4096


def load_images(folder: str, max_pixels: int = MAX_PIXELS) -> "ImageReader | None":
    """None for a model that takes only text. numpy and Pillow are imported with the first image."""
    tiling = read_tiling(folder)
    return None if tiling is None else ImageReader(tiling, max_pixels)


class ImageReader:
    """Holds no state, so any thread may call it. Both calls take long enough to belong off an event loop."""

    def __init__(self, tiling: Tiling, max_pixels: int) -> None:
        self._tiling = tiling
        self._max_pixels = max_pixels

    def from_chat(self, text: str, urls: Sequence[str], encode: Callable[[str], TokenIds], max_tokens: int) -> Prompt:
        """`text` is the rendered chat, with one `<image>` for each URL. No pixel is decoded if it cannot fit."""
        first, *rest = text.split(IMAGE_TOKEN)
        if len(rest) != len(urls):
            raise ValueError(f"the prompt has {len(rest)} {IMAGE_TOKEN} placeholders for {len(urls)} images")
        if not urls:
            return Prompt(encode(text))
        tiling = self._tiling
        if len(urls) * tiling.tokens_per_tile > max_tokens:
            raise ValueError(f"{len(urls)} images do not fit in the context of {max_tokens} tokens")
        from tailrace.workers.images import pictures

        opened = [pictures.open_url(url, self._max_pixels) for url in urls]
        needed = sum(tiling.count_tiles(*picture.size) for picture in opened) * tiling.tokens_per_tile
        if needed > max_tokens:
            raise ValueError(f"the images take {needed} tokens; the context holds {max_tokens}")
        cuts = []
        for picture in opened:
            pause()
            cuts.append(pictures.cut_tiles(picture, tiling))
        token_ids = encode(first + "".join(markup + after for (markup, _), after in zip(cuts, rest, strict=True)))

        positions = [position for position, token_id in enumerate(token_ids) if token_id == tiling.image_token_id]
        if len(positions) != sum(pixels.shape[0] for _, pixels in cuts) * tiling.tokens_per_tile:
            raise ValueError(f"the tokenizer does not read {IMAGE_TOKEN} as token {tiling.image_token_id}")
        images = []
        for _, pixels in cuts:
            count = pixels.shape[0] * tiling.tokens_per_tile
            images.append(_image(positions[:count], {"pixel_values": pixels}))
            del positions[:count]
        return Prompt(token_ids, images)

    def from_tensors(self, token_ids: list[int], inputs: Preprocessed) -> Prompt:
        """`token_ids` have their placeholders expanded already."""
        from tailrace.workers.images.tensors import check_images

        return Prompt(pack(token_ids), [_image(*item) for item in check_images(token_ids, inputs, self._tiling)])


def _image(positions: list[int], arrays: dict[str, Array]) -> Image:
    """The digest is never the client's: a false one would draw another image's blocks from the prefix cache."""
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.data)
    return Image(digest.digest(), positions, arrays)
