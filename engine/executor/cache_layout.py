"""How layers are put in groups, and where in memory each layer's blocks lie.

Layers with one window share block tables. All groups draw on one pool, so a block must be as large in one group as in
another: five sliding layers to each full one make five groups with a window and one without. The memory is a few
columns, each with one cell for every block of the pool, and a layer of each group lies in each column. A block serves
one group at a time, so those layers never meet. Where layers differ in size, several small ones share a cell.
"""

import math
from collections import Counter
from typing import NamedTuple

from tailrace.engine.kernels.caches import KvCache, LayerCache
from tailrace.engine.models import Model
from tailrace.ipc.cache_spec import CacheSpec, Full, Latent, State, Window

Windows = tuple[int | None, ...]  # by group, as in `Capacity`

MAX_GROUPS = 16  # each has a table for the scheduler and the ranks to keep


class TableView(NamedTuple):
    """A group's block table, for layers of which `stride` share a cell: their block is the pool's times that."""

    group: int
    stride: int


class _Place(NamedTuple):
    view: TableView
    column: int
    offset: int  # among the layers that share the column's cells


def plan_groups(model: Model, max_model_len: int) -> Windows:
    """The groups that waste the least memory. Every rank finds the same."""
    layer_sizes, totals = [], Counter[int | None]()
    for spec in model.cache_specs:
        if not isinstance(spec, State):
            layer_sizes.append(max(model.layer_bytes_per_token(spec, rank) for rank in range(model.group.size)))
            totals[spec.window if isinstance(spec, Window) and spec.window < max_model_len else None] += layer_sizes[-1]
    windows = sorted(totals, key=_reach, reverse=True)
    if len(windows) < 2:
        return tuple(windows) or (None,)

    def groups(block_size: int) -> Windows:
        return tuple(window for window in windows for _ in range(-(-totals[window] // block_size)))

    def cost(block_size: int) -> tuple[bool, int]:
        """A short context takes a block in every group, and a long one mostly in those with the widest window."""
        chosen = groups(block_size)
        return len(chosen) > MAX_GROUPS, len(chosen) * chosen.count(windows[0]) * block_size**2

    cell = math.lcm(*layer_sizes)
    return groups(min(reversed(range(cell, max(totals.values()) + cell, cell)), key=cost))


def widest_window(model: Model) -> int | None:
    return max((_window(spec) for spec in model.cache_specs if not isinstance(spec, State)), key=_reach, default=1)


def widen(windows: Windows, needed: int | None) -> Windows:
    """A draft model's layers join the target's groups, so the widest of those must keep what they all see."""
    widest = max(windows[0], needed, key=_reach)
    return tuple(widest if window == windows[0] else window for window in windows)


class CacheLayout:
    """One model's caches on one rank. Each layer joins a group with the narrowest window that covers its own."""

    def __init__(self, model: Model, windows: Windows) -> None:
        self._model, self._places = model, _place_layers(model, windows)
        places = [place for place in self._places if place]
        self.views = list(dict.fromkeys(place.view for place in places)) or [TableView(0, 1)]
        cells = {
            place.column: place.view.stride * model.layer_bytes_per_token(spec, model.group.rank)
            for spec, place in zip(model.cache_specs, self._places, strict=True)
            if place and not isinstance(spec, State)
        }
        self.bytes_per_token = len(windows) * sum(cells.values())  # with a block in every group
        self.bytes_per_state = 4 * sum(s.sizes[model.group.rank] for s in model.cache_specs if isinstance(s, State))

    def new_caches(self, num_blocks: int, num_state_slots: int) -> list[LayerCache]:
        model, caches = self._model, []
        columns: dict[int, LayerCache] = {}
        for spec, place in zip(model.cache_specs, self._places, strict=True):
            if place is None:
                caches.append(model.new_cache(spec, num_state_slots))
                continue
            if place.column in columns:
                column = columns[place.column]
                assert isinstance(column, KvCache) and isinstance(spec, Full | Window)
                cache: LayerCache = column.alias(*spec.shape(model.group.rank), place.offset)
            else:
                cache = columns[place.column] = model.new_cache(spec, num_blocks * place.view.stride)
            cache.group = self.views.index(place.view)
            caches.append(cache)
        return caches


def _place_layers(model: Model, windows: Windows) -> list[_Place | None]:
    """None for a layer with a state. Latents, and the layers of a lone group, have a column each."""
    rank, specs = model.group.rank, model.cache_specs
    shared = {s: model.layer_bytes_per_token(s, rank) for s in specs if isinstance(s, Full | Window) and windows[1:]}
    cell = math.lcm(*shared.values())
    num_dealt, num_columns = Counter[int | None](), Counter[int]()
    latest: dict[TableView, _Place] = {}
    places: list[_Place | None] = []
    for layer, spec in enumerate(specs):
        if isinstance(spec, State):
            places.append(None)
            continue
        window = min((each for each in windows if _reach(each) >= _reach(_window(spec))), key=_reach)
        group = windows.index(window) + num_dealt[window] % windows.count(window)
        num_dealt[window] += 1
        if isinstance(spec, Latent) or spec not in shared:
            places.append(_Place(TableView(group, 1), len(specs) + layer, 0))
            continue
        view = TableView(group, cell // shared[spec])
        if view in latest and latest[view].offset + 1 < view.stride:
            latest[view] = latest[view]._replace(offset=latest[view].offset + 1)
        else:
            latest[view] = _Place(view, num_columns[group], 0)
            num_columns[group] += 1
        places.append(latest[view])
    return places


def _window(spec: CacheSpec) -> int | None:
    return spec.window if isinstance(spec, Window) else None


def _reach(window: int | None) -> float:
    return math.inf if window is None else window
