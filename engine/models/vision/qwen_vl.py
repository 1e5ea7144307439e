"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: a picture of any shape, whose tokens have positions on three axes."""

from typing import Any

import torch
import transformers
from torch import Tensor

from tailrace.engine.kernels import Backend
from tailrace.engine.layers import Attention, Loader, StreamEdit
from tailrace.engine.layers.mrope import Mrope
from tailrace.engine.models.decoder import Decoder
from tailrace.engine.models.vision.modules import load_module, read_config
from tailrace.engine.models.vision.tower import Tower, count_squares

_CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_DEFAULT_SECTIONS = {"qwen2_5_vl": [16, 24, 24], "qwen3_vl": [24, 20, 20], "qwen3_5": [11, 11, 10]}


class DeepFeatures(StreamEdit):
    """Adds what one of the tower's inner layers made of an image. For a token of text those columns are zeros."""

    def __init__(self, backend: Backend, start: int, stop: int) -> None:
        self._backend, self._columns = backend, (start, stop)

    def forward(self, residual: Tensor, update: Tensor | None, inputs: Tensor) -> Tensor:
        features = self._backend.columns(inputs, *self._columns)
        return features if update is None else self._backend.add(update, features)


class QwenTower(Tower):
    def __init__(self, raw: dict[str, Any], loader: Loader, decoder: Decoder) -> None:
        config, family, size = read_config(raw), raw["model_type"].removesuffix("_moe"), decoder.hidden_size
        vision = config.vision_config
        self._depth = min(len(vision.deepstack_visual_indexes), len(decoder.block_ends)) if family == "qwen3_vl" else 0
        for block in reversed(range(self._depth)):
            edit = DeepFeatures(loader.backend, (block + 1) * size, (block + 2) * size)
            decoder.layers.insert(decoder.block_ends[block], edit)
        decoder.num_zero_columns = self._depth * size
        super().__init__(loader, size + decoder.num_zero_columns, _CLIP)
        self._encoder = load_module(lambda: transformers.AutoModel.from_config(vision), loader, "visual")
        self._patch_size, self._merge_size = vision.patch_size, vision.spatial_merge_size
        self._num_frames = vision.temporal_patch_size

        table = next(layer.rotary for layer in decoder.layers if isinstance(layer, Attention))
        sections = config.text_config.rope_parameters.get("mrope_section", _DEFAULT_SECTIONS[family])
        assert table is not None
        self.mrope = Mrope(table, loader.max_model_len, sections, interleaved=family != "qwen2_5_vl")

    def count_tokens(self, height: int, width: int) -> int:
        return count_squares(height, width, self._patch_size * self._merge_size)

    def embed_tile(self, pixels: Tensor, *extras: Tensor) -> Tensor:
        """The encoder takes the patches of one token after each other, and a still picture once for every frame."""
        patch, merge = self._patch_size, self._merge_size
        rows, columns = pixels.shape[1] // patch, pixels.shape[2] // patch
        frames = pixels.expand(self._num_frames, -1, -1, -1)
        patches = frames.reshape(-1, 3, rows // merge, merge, patch, columns // merge, merge, patch)
        patches = patches.permute(2, 5, 3, 6, 1, 0, 4, 7).reshape(rows * columns, -1)
        features = self._encoder(patches, grid_thw=torch.tensor([[1, rows, columns]], device=pixels.device))
        deep = features.deepstack_features[: self._depth] if self._depth else []
        return torch.cat([features.pooler_output, *deep], dim=1)


load = QwenTower
