"""Which adapter is in which slot. Every rank sees the same sequences start and end, and so chooses alike."""

import torch

from tailrace.engine.executor.input_batch import InputBatch, Rows
from tailrace.engine.executor.lora.store import AdapterStore
from tailrace.engine.kernels.lora import NO_ADAPTER, LoraPair
from tailrace.engine.models import Model
from tailrace.ipc.plans import NewSequence


class ActiveAdapters:
    """Gives each sequence's adapter a slot: a free one, or that of the idle adapter which was used longest ago.

    Only rank 0 has a `store`, and sends the weights to the others, so that other hosts need none of the files.
    """

    def __init__(self, model: Model, batch: InputBatch, store: AdapterStore | None) -> None:
        assert model.lora is not None
        self._slots, self._group, self._batch, self._store = model.lora, model.group, batch, store
        self._held: dict[int, int | None] = dict.fromkeys(range(model.lora.num_slots))  # ids by slot, oldest use first
        self._failures: dict[int, str] = {}  # by adapter's slot, on rank 0

    def start(self, slot: int, new: NewSequence) -> None:
        if new.adapter_id is None:
            return
        own = next((each for each, held in self._held.items() if held == new.adapter_id), None)
        if own is None:
            own = next(each for each in self._held if each not in self._batch.adapter_slots)
            self._slots.write(own, self._from_rank_0(self._read(own, new.adapter_id)))
        self._batch.adapter_slots[slot] = own
        self._use(own, new.adapter_id)

    def end(self, slot: int) -> None:
        own, self._batch.adapter_slots[slot] = int(self._batch.adapter_slots[slot]), NO_ADAPTER
        if own != NO_ADAPTER:
            self._use(own, self._held[own])

    def errors(self, rows: Rows) -> dict[int, str]:
        """By row, for those whose adapter could not be read, and which so ran without it."""
        slots = self._batch.adapter_slots[rows.slots].tolist() if self._failures else []
        return {row: self._failures[own] for row, own in enumerate(slots) if own in self._failures}

    def _use(self, own: int, adapter_id: int | None) -> None:
        del self._held[own]
        self._held[own] = adapter_id

    def _read(self, own: int, adapter_id: int) -> dict[str, LoraPair]:
        self._failures.pop(own, None)
        try:
            return self._store.read(adapter_id) if self._store else {}
        except ValueError as error:
            self._failures[own] = f"the engine's copy of the LoRA adapter is lost, so load it again: {error}"
            return {}

    def _from_rank_0(self, pairs: dict[str, LoraPair]) -> dict[str, LoraPair]:
        shapes, kernels, send = self._slots.shapes, self._slots.backend.lora, self._group.broadcast
        ranks = torch.tensor([len(pairs[module][0]) if module in pairs else 0 for module in shapes])
        received = {}
        for (module, (outputs, inputs)), rank in zip(
            shapes.items(), send(ranks.to(kernels.device)).tolist(), strict=True
        ):
            if rank:
                a, b = pairs.get(module) or (torch.empty(rank, inputs), torch.empty(outputs, rank))
                received[module] = send(a.to(kernels.device, kernels.dtype)), send(b.to(kernels.device, kernels.dtype))
        return received
