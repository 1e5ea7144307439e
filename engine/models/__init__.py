"""Models, written in the kernels' operations. Only those that are not native import transformers."""

from tailrace.engine.distributed.group import RankGroup, SingleRank
from tailrace.engine.models.loading import load_model
from tailrace.engine.models.model import Model

__all__ = ["Model", "RankGroup", "SingleRank", "load_model"]
