"""Views of a JSON state at one depth as lines of cells, with a bit mask for each attribute value.

A grid is one line of rows at depth 1, and several lines of tiles at depth 2. Every cell is a *site*,
indexed in row-major order. An empty line also has one site, so that an edit can insert into it. A set of
sites is a bit mask in a Python integer, so a conjunction over a thousand cells is one `&`.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from groundling.data.serialization import serializable
from groundling.follow.state.values import EMPTY, is_container, is_number, to_position, to_symbol

MAX_CELLS = 10_000
MAX_POSITION = 1024  # a cell that is farther than this from both ends has no numbered position
MAX_FIELDS = 32

CellSymbols = tuple[str, ...]
JsonPath = tuple[int | str, ...]
SiteMasks = dict[str, int]

DIRECTIONS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}


@serializable("follow.level", {"depth": "depth", "unit": "unit"}, intern=True)
class ViewLevel(NamedTuple):
    """A nesting `depth` and a `unit`: "items", or "letters" or "words" to split strings.

    At depth 0, the whole state is the only cell.
    """

    depth: int
    unit: str = "items"


class Line(NamedTuple):
    """A list, record or split string at `path` in the state. `node` holds its cells as JSON values."""

    path: JsonPath
    labels: tuple[CellSymbols, ...]  # the key or positions of each step of `path`, innermost first
    cells: CellSymbols
    keys: CellSymbols | None  # None unless the line is a record
    node: Any


def iter_sites(mask: int) -> Iterator[int]:
    """Yield the indices of the set bits of `mask`, in ascending order."""
    while mask:
        lowest_bit = mask & -mask
        yield lowest_bit.bit_length() - 1
        mask ^= lowest_bit


def _get_position_labels(index: int, length: int) -> CellSymbols:
    offsets = (offset for offset in (index + 1, index - length) if abs(offset) <= MAX_POSITION)
    return (*map(to_position, offsets), "#even" if index % 2 else "#odd")


def list_view_levels(state: Any) -> list[ViewLevel]:
    """Return every level at which `state` has a line."""
    levels = [ViewLevel(0)]
    nodes = [state]
    for depth in range(1, MAX_CELLS):
        texts = [node for node in nodes if isinstance(node, str)]
        nodes = [node for node in nodes if isinstance(node, list | dict)]
        if nodes:
            levels.append(ViewLevel(depth))
        if texts and (depth == 1 or max(map(len, texts)) > 1) and sum(map(len, texts)) <= MAX_CELLS:
            levels.append(ViewLevel(depth, "letters"))
        if any(" " in text for text in texts) and sum(text.count(" ") for text in texts) <= MAX_CELLS:
            levels.append(ViewLevel(depth, "words"))
        if not nodes:
            break
        nodes = [child for node in nodes for child in (node.values() if isinstance(node, dict) else node)]
    return levels


class StateView:
    """The lines and sites of `state` at `level`."""

    def __init__(self, state: Any, level: ViewLevel) -> None:
        self.state = state
        self.level = level
        self.lines: list[Line] = []
        # The parts of the state that no edit at `level` can change.
        self.fixed_structure: list[tuple[JsonPath, object]] = []
        if level.depth == 0:
            self.lines.append(Line((), (), (to_symbol(state),), None, [state]))
        else:
            self._collect_lines(state, (), ())
        self.line_starts: list[int] = []
        self.line_masks: list[int] = []  # the sites of each line
        self.symbols: list[str] = []
        self.site_coordinates: list[tuple[int, int]] = []  # each site's line and index
        self.occupied_mask = 0  # sites that contain a cell
        self.resizable_mask = 0  # sites in lists and strings
        for line_index, line in enumerate(self.lines):
            cells = line.cells or (EMPTY,)
            line_mask = ((1 << len(cells)) - 1) << len(self.symbols)
            self.line_starts.append(len(self.symbols))
            self.line_masks.append(line_mask)
            self.symbols += cells
            self.site_coordinates += [(line_index, index) for index in range(len(cells))]
            self.occupied_mask |= line_mask if line.cells else 0
            self.resizable_mask |= line_mask if line.keys is None and level.depth else 0
        self.full_mask = (1 << len(self.symbols)) - 1
        self._mask_cache: dict[str, SiteMasks] = {}

    def _collect_lines(self, node: Any, path: JsonPath, labels: tuple[CellSymbols, ...]) -> None:
        if len(path) == self.level.depth - 1:
            line = self._to_line(node, path, labels)
            self.fixed_structure.append((path, to_symbol(node) if line is None else line.keys))
            if line is not None:
                self.lines.append(line)
        elif isinstance(node, list) and node:
            for index, child in enumerate(node):
                self._collect_lines(child, (*path, index), (_get_position_labels(index, len(node)), *labels))
        elif isinstance(node, dict) and node:
            for key in sorted(node):
                self._collect_lines(node[key], (*path, key), ((to_symbol(key),), *labels))
        else:
            self.fixed_structure.append((path, to_symbol(node)))

    def _to_line(self, node: Any, path: JsonPath, labels: tuple[CellSymbols, ...]) -> Line | None:
        keys = None
        if self.level.unit != "items":
            if not isinstance(node, str):
                return None
            node = node.split(" ") if self.level.unit == "words" and node else list(node)
        elif isinstance(node, dict):
            keys = tuple(map(to_symbol, sorted(node)))
            node = [node[key] for key in sorted(node)]
        elif not isinstance(node, list):
            return None
        return Line(path, labels, tuple(map(to_symbol, node)), keys, node)

    def rebuild_state(self, changed_lines: dict[int, CellSymbols]) -> Any:
        """Return a copy of the state in which each line index in `changed_lines` has the given cells."""
        root = [json.loads(json.dumps(self.state))]
        for line_index, cells in changed_lines.items():
            line = self.lines[line_index]
            # Retained cells preserve their key order and number type (1.0 or 1).
            nodes_by_symbol = dict(zip(line.cells, line.node, strict=True))
            items = json.loads(
                json.dumps(
                    [nodes_by_symbol[cell] if cell in nodes_by_symbol else json.loads(cell) for cell in cells]
                )
            )
            parent: Any = root
            *parent_keys, last_key = (0, *line.path)
            for key in parent_keys:
                parent = parent[key]
            if self.level.depth == 0:
                parent[last_key] = items[0]
            elif self.level.unit != "items":
                parent[last_key] = (" " if self.level.unit == "words" else "").join(map(str, items))
            elif line.keys is not None:
                parent[last_key].update(zip(map(json.loads, line.keys), items, strict=True))
            else:
                parent[last_key] = items
        return root[0]

    def group_sites_by_line(self, sites: int) -> dict[int, list[int]]:
        """Map each line index to the indices, within that line, of `sites`."""
        indices_by_line = defaultdict(list)
        for site in iter_sites(sites):
            line_index, index = self.site_coordinates[site]
            indices_by_line[line_index].append(index)
        return indices_by_line

    def get_neighbor(self, site: int, direction: str) -> int | None:
        line_index, index = self.site_coordinates[site]
        line_offset, index_offset = DIRECTIONS[direction]
        line_index += line_offset
        index += index_offset
        if 0 <= line_index < len(self.lines) and 0 <= index < len(self.lines[line_index].cells):
            return self.line_starts[line_index] + index
        return None

    @cached_property
    def successor_mask(self) -> int:
        """The sites that have a next site in the same list or string."""
        return self.resizable_mask & ~sum(1 << line_mask.bit_length() - 1 for line_mask in self.line_masks)

    @cached_property
    def attributes(self) -> list[str]:
        """The attributes that `get_masks` supports in this view."""
        names = ["symbol"]
        if self.level.depth:
            names.append("position")
        if self.resizable_mask:
            names += ["left", "right"]
        names += [f"line{'+' * nesting}" for nesting in range(self.level.depth - 1)]
        if len(self.lines) > 1 and self.resizable_mask:
            names += ["up", "down"]
        if len(self.lines) > 1 or any(map(is_container, self.symbols)):
            names += ["size", "holds"]
        if any(map(is_number, self.symbols)):
            names.append("rank")
        return names + list(self._field_masks)[:MAX_FIELDS]

    def get_masks(self, attribute: str) -> SiteMasks:
        """Map each value of `attribute` to the mask of the sites that have it."""
        masks = self._mask_cache.get(attribute)
        if masks is None:
            masks = self._mask_cache[attribute] = {}
            for value, sites in self._iter_value_masks(attribute):
                if sites:
                    masks[value] = masks.get(value, 0) | sites
        return masks

    def _iter_value_masks(self, attribute: str) -> Iterator[tuple[str, int]]:
        if attribute == "symbol":
            yield from ((symbol, 1 << site) for site, symbol in enumerate(self.symbols))
        elif attribute == "position":
            yield from self._iter_position_masks()
        elif attribute in DIRECTIONS:
            for symbol, sites in self.get_masks("symbol").items():
                yield symbol, self.get_adjacent_mask(sites & self.occupied_mask, attribute)
        elif attribute.startswith("line"):
            nesting = attribute.count("+")
            for line, line_mask in zip(self.lines, self.line_masks, strict=True):
                for labels in line.labels[nesting : nesting + 1]:
                    yield from ((label, line_mask) for label in labels)
        elif attribute == "size":
            yield from ((to_position(len(cells)), sites) for cells, _, sites in self._containers)
            yield from _iter_extreme_masks([(len(cells), sites) for cells, _, sites in self._containers])
        elif attribute == "holds":
            yield from ((cell, sites) for cells, _, sites in self._containers for cell in set(cells))
        elif attribute == "rank":
            symbols = self.get_masks("symbol").items()
            yield from _iter_extreme_masks(
                [(float(symbol), sites) for symbol, sites in symbols if is_number(symbol)]
            )
        else:
            yield from self._field_masks.get(attribute, ())

    def _iter_position_masks(self) -> Iterator[tuple[str, int]]:
        starts_by_shape: dict[CellSymbols | int, int] = defaultdict(int)
        for line, start in zip(self.lines, self.line_starts, strict=True):
            starts_by_shape[line.keys or len(line.cells) or 1] |= 1 << start
        for shape, starts in starts_by_shape.items():
            if isinstance(shape, int):
                for index in range(shape):
                    yield from ((label, starts << index) for label in _get_position_labels(index, shape))
            else:
                yield from ((key, starts << index) for index, key in enumerate(shape))

    def get_adjacent_mask(self, sites: int, direction: str) -> int:
        """Return the sites whose neighbor in `direction` is in `sites`."""
        if direction == "right":
            return sites >> 1 & self.successor_mask
        if direction == "left":
            return (sites & self.successor_mask) << 1
        adjacent_mask = 0
        for width, upper_mask in self._vertical_neighbor_masks.items():
            adjacent_mask |= (
                (sites & upper_mask) << width if direction == "up" else sites >> width & upper_mask
            )
        return adjacent_mask & self.occupied_mask

    @cached_property
    def _vertical_neighbor_masks(self) -> dict[int, int]:
        """The sites that have a neighbor in the next line, keyed by that neighbor's offset in sites."""
        masks_by_offset: dict[int, int] = defaultdict(int)
        for upper_mask, lower_mask in pairwise(self.line_masks):
            masks_by_offset[upper_mask.bit_count()] |= upper_mask & lower_mask >> upper_mask.bit_count()
        return masks_by_offset

    @cached_property
    def _containers(self) -> list[tuple[CellSymbols, CellSymbols | None, int]]:
        """The (cells, keys, sites) of each container: the site itself if it is one, or else its line."""
        containers = []
        for line, start, line_mask in zip(self.lines, self.line_starts, self.line_masks, strict=True):
            for index, node in enumerate(line.node):
                if isinstance(node, list | dict) and (inner_line := self._to_line(node, (), ())):
                    containers.append((inner_line.cells, inner_line.keys, 1 << start + index))
                    line_mask ^= 1 << start + index
            if line_mask and len(self.lines) > 1:
                containers.append((line.cells, line.keys, line_mask))
        return containers

    @cached_property
    def _field_masks(self) -> dict[str, list[tuple[str, int]]]:
        fields = defaultdict(list)
        for cells, keys, sites in self._containers:
            for key, cell in zip(keys or (), cells, strict=False):
                fields[f"field {key}"].append((cell, sites))
        return fields


def _iter_extreme_masks(measures: list[tuple[float, int]]) -> Iterator[tuple[str, int]]:
    if measures:
        minimum, maximum = min(measures)[0], max(measures)[0]
        yield from (("#smallest", sites) for measure, sites in measures if measure == minimum)
        yield from (("#largest", sites) for measure, sites in measures if measure == maximum)


class ViewCache(dict[ViewLevel, StateView]):
    """The views of one state by level, each built on first access."""

    def __init__(self, state: Any) -> None:
        self.state = state

    def __missing__(self, level: ViewLevel) -> StateView:
        view = self[level] = StateView(self.state, level)
        return view
