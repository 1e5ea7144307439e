"""A rank's part in moving KV blocks between engines. What another engine sent is checked before it is written."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from tailrace.engine.executor.model_runner import ModelRunner
from tailrace.engine.kernels.caches import BlockCache
from tailrace.ipc.kv_transfer import FromKvTransfer, Piece, RankDone, ReadBlocks, ToRank, WritePiece

_DTYPES = {str(dtype): dtype for dtype in (torch.bfloat16, torch.float16, torch.float32)}


class KvTransferWorker:
    """Reads a producer's blocks out as pieces, and writes pieces into a consumer's blocks."""

    def __init__(self, runner: ModelRunner, incarnation: int, send: Callable[[object], object]) -> None:
        self._runner = runner
        self._caches = [cache for cache in runner.caches if isinstance(cache, BlockCache)]
        self._send = lambda message: send(FromKvTransfer(incarnation, message))
        self._written: defaultdict[int, set[tuple[int, int]]] = defaultdict(set)
        self._block_shapes: dict[int, list[int]] = {}

    def accept(self, message: ToRank) -> None:
        if isinstance(message, ReadBlocks):
            self._read(message)
        elif isinstance(message, WritePiece):
            self._write(message)
        else:
            num_pieces = len(self._caches) * len(self._runner.model.kv_heads)
            has_all = len(self._written.pop(message.transfer_id, ())) == num_pieces
            self._send(RankDone(message.transfer_id, has_all))

    def _read(self, message: ReadBlocks) -> None:
        blocks = self._indices(message.blocks)
        for layer, cache in enumerate(self._caches):
            for local_head, kv_head in enumerate(self._runner.model.kv_heads):
                contents = cache.read_blocks(blocks, local_head).cpu().contiguous()
                data = contents.view(torch.uint8).numpy().reshape(-1).data
                self._send(Piece(message.transfer_id, layer, kv_head, str(contents.dtype), list(contents.shape), data))
        self._send(RankDone(message.transfer_id, True))

    def _write(self, message: WritePiece) -> None:
        piece, heads = message.piece, self._runner.model.kv_heads
        if piece.kv_head not in heads or piece.layer not in range(len(self._caches)):
            return
        shape, dtype = [len(message.blocks), *self._block_shape(piece.layer)], _DTYPES.get(piece.dtype)
        if dtype is None or piece.shape != shape or len(piece.data) != math.prod(shape) * dtype.itemsize:
            return
        with warnings.catch_warnings(action="ignore"):  # torch warns of a read-only buffer, which is only read here
            # The copy aligns the bytes, which may begin anywhere in their message.
            contents = torch.frombuffer(piece.data, dtype=torch.uint8).clone().view(dtype).view(shape)
        self._caches[piece.layer].write_blocks(self._indices(message.blocks), heads.index(piece.kv_head), contents)
        self._written[message.transfer_id].add((piece.layer, piece.kv_head))

    def _block_shape(self, layer: int) -> list[int]:
        if layer not in self._block_shapes:
            self._block_shapes[layer] = list(self._caches[layer].read_blocks(self._indices([0]), 0).shape[1:])
        return self._block_shapes[layer]

    def _indices(self, blocks: list[int]) -> Tensor:
        return torch.tensor(blocks, device=self._runner.device)
