"""Image embeddings in place of their tokens.

A sequence embeds each part of an image once, in the step that reaches its first uncached token, and keeps it until
its last. So chunked prefill spreads the vision tower's work over steps as it does the decoder's.
"""

from bisect import bisect_left

import numpy as np
from torch import Tensor

from tailrace.engine.executor.device_copy import upload
from tailrace.engine.executor.sequence import Row
from tailrace.engine.models import Model
from tailrace.ipc.generation import Image
from tailrace.ipc.plans import NewSequence


class Images:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._ahead: dict[int, list[tuple[Image, Tensor | None]]] = {}  # by sequence: those not yet wholly computed

    def start(self, new: NewSequence) -> None:
        parts = (part for image in new.images for part in self._model.split_image(image))
        uncached = [part for part in parts if part.positions and part.positions[-1] >= new.num_cached_tokens]
        if uncached:
            self._ahead[new.sequence_id] = [(image, None) for image in uncached]

    def end(self, sequence_id: int) -> None:
        self._ahead.pop(sequence_id, None)

    def are_ahead(self, rows: list[Row]) -> bool:
        return bool(self._ahead) and any(row.sequence.id in self._ahead for row in rows)

    def insert(self, hidden: Tensor, rows: list[Row]) -> dict[int, str]:
        """Returns, by row, why an image could not be used."""
        errors, first = {}, 0
        for index, row in enumerate(rows):
            if row.sequence.id in self._ahead:
                try:
                    self._insert(hidden[first : first + row.length], row)
                except ValueError as error:
                    errors[index] = str(error)
            first += row.length
        return errors

    def _insert(self, hidden: Tensor, row: Row) -> None:
        ahead = []
        for image, embedding in self._ahead.pop(row.sequence.id):
            low, high = (bisect_left(image.positions, position) for position in (row.start, row.start + row.length))
            if low < high:
                if embedding is None:
                    embedding = self._model.embed_image(image)
                places = upload(np.array(image.positions[low:high]) - row.start, hidden.device)
                hidden[places] = embedding[low:high].to(hidden.dtype)
            if high < len(image.positions):
                ahead.append((image, embedding))
        if ahead:
            self._ahead[row.sequence.id] = ahead
