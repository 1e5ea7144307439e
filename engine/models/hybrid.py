"""The keys of config.json that the families with recurrent layers share."""

import math
from typing import Any, ClassVar, Self

from tailrace.engine.models.config import FULL, DecoderConfig

RECURRENT = "linear_attention"
OLDER_LAYER_TYPES = {"attention": FULL, "mamba": RECURRENT}


class HybridConfig(DecoderConfig, frozen=True, kw_only=True):
    """A decoder whose layers are of several kinds."""

    layer_types: list[str] | None = None

    known_layer_types: ClassVar[tuple[str, ...]] = (FULL, RECURRENT)
    older_keys: ClassVar[dict[str, str]] = {}  # with today's names. As in transformers, they win over those.

    @classmethod
    def parse(cls, raw: dict[str, Any]) -> Self:
        return super().parse(raw | {key: raw[older] for older, key in cls.older_keys.items() if older in raw})

    def default_layer_type(self, index: int) -> str:
        return RECURRENT

    @property
    def layer_kinds(self) -> list[str]:
        if self.layer_types is None:
            return [self.default_layer_type(index) for index in range(self.num_hidden_layers)]
        kinds = [OLDER_LAYER_TYPES.get(kind, kind) for kind in self.layer_types]
        self.check_layer_types(kinds, self.known_layer_types)
        return kinds


class MambaConfig(HybridConfig, frozen=True, kw_only=True):
    """One with Mamba-2 layers."""

    time_step_limit: tuple[float, float | dict[str, str]] | None = (0.0, math.inf)

    @property
    def step_limits(self) -> tuple[float, float]:
        least, most = self.time_step_limit or (0.0, math.inf)
        if most == {"__float__": "Infinity"}:  # how transformers writes what JSON has no number for
            most = math.inf
        if isinstance(most, dict) or not least <= most:
            raise ValueError("config.json: time_step_limit is not a lower and an upper limit")
        return least, most
