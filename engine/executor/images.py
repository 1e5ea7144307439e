"""Image embeddings in place of their tokens.

A sequence embeds each part of an image once, in the step that reaches its first uncached token, and keeps it until
its last. So chunked prefill spreads the vision tower's work over steps as it does the decoder's.
"""

from bisect import bisect_left

import numpy as np
from torch import Tensor

from tailrace.engine.executor.device_copy import upload
from tailrace.engine.executor.input_batch import Rows
from tailrace.engine.models import Model
from tailrace.ipc.generation import Image
from tailrace.ipc.plans import NewSequence


class ImageEmbeddings:
    """The images that running sequences have yet to compute, with the embeddings of those that are under way."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._pending: dict[int, list[tuple[Image, Tensor | None]]] = {}  # by slot

    def start(self, slot: int, new: NewSequence) -> None:
        parts = (part for image in new.images for part in self._model.split_image(image))
        uncached = [part for part in parts if part.positions and part.positions[-1] >= new.num_cached_tokens]
        if uncached:
            self._pending[slot] = [(image, None) for image in uncached]

    def end(self, slot: int) -> None:
        self._pending.pop(slot, None)

    def are_pending(self, rows: Rows) -> bool:
        return bool(rows.among(self._pending))

    def last_visible(self, rows: Rows) -> Tensor | None:
        """For `PagedBatch`. The scheduler ends no step within an image that attends both ways."""
        slots, positions = rows.tokens()
        last = positions.astype(np.int32)
        for _, slot in rows.among(self._pending):
            for image, _ in self._pending[slot]:
                if image.attends_both_ways:
                    start, end = image.positions[0], image.positions[-1]
                    last[(slots == slot) & (positions >= start) & (positions < end)] = end
        return upload(last, self._model.backend.device) if (last != positions).any() else None

    def insert(self, hidden: Tensor, rows: Rows) -> dict[int, str]:
        """Returns, by row, why an image could not be used."""
        errors = {}
        for row, slot in rows.among(self._pending):
            try:
                self._insert(hidden[rows.query_starts[row] :][: rows.lengths[row]], slot, int(rows.starts[row]))
            except ValueError as error:
                errors[row] = str(error)
        return errors

    def _insert(self, hidden: Tensor, slot: int, start: int) -> None:
        pending = []
        for image, embedding in self._pending.pop(slot):
            low, high = (bisect_left(image.positions, position) for position in (start, start + len(hidden)))
            if low < high:
                if embedding is None:
                    embedding = self._model.embed_image(image)
                indices = upload(np.array(image.positions[low:high]) - start, hidden.device)
                hidden[indices] = embedding[low:high].to(hidden.dtype)
            if high < len(image.positions):
                pending.append((image, embedding))
        if pending:
            self._pending[slot] = pending
