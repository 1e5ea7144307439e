"""The parts that native families are made of. Each loads and shards itself, and runs on any back end."""

from tailrace.engine.layers.attention import Attention, Heads
from tailrace.engine.layers.layer import Layer, StreamEdit
from tailrace.engine.layers.loader import Loader
from tailrace.engine.layers.mlp import GatedMlp, Mlp
from tailrace.engine.layers.moe import Moe, RoutedExperts, Router, SharedExpert
from tailrace.engine.layers.norm import RmsNorm
from tailrace.engine.layers.rotary import rotary_table

__all__ = [
    "Attention",
    "GatedMlp",
    "Heads",
    "Layer",
    "Loader",
    "Mlp",
    "Moe",
    "RmsNorm",
    "RoutedExperts",
    "Router",
    "SharedExpert",
    "StreamEdit",
    "rotary_table",
]
