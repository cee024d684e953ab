"""Any JSON state as nested boxes, with one color for each symbol."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from matplotlib import colormaps
from matplotlib.colors import CSS4_COLORS, to_hex, to_rgb

from groundling.reporting.sections import StateDiagram

MAX_BOXES = 1500  # in one diagram
MAX_LABEL_LENGTH = 40
_ABSENT = object()


@dataclass
class LayoutBox:
    """A symbol if it has a `color`, and otherwise a container of `children`."""

    css_class: str
    label: str = ""
    color: str = ""
    is_dark: bool = False
    is_changed: bool = False
    children: Sequence[LayoutBox] = ()


def _is_nested_list(state: Any) -> bool:
    return isinstance(state, list) and all(isinstance(line, list) for line in state)


def _align_with_previous(items: Sequence[Any], previous: Any) -> dict[int, Any]:
    """Map the index of each of `items` to the item of `previous` that it is compared with."""
    if not isinstance(previous, list | str):
        return dict.fromkeys(range(len(items)), _ABSENT)
    if len(items) == len(previous):
        return dict(enumerate(previous))
    blocks = SequenceMatcher(None, [*map(repr, previous)], [*map(repr, items)]).get_matching_blocks()
    unchanged = {new + k: previous[old + k] for old, new, size in blocks for k in range(size)}
    return {index: unchanged.get(index, _ABSENT) for index in range(len(items))}


class StateRenderer:
    """Renders the states of one page consistently. Lists of lists are stacks if any is ragged, and otherwise
    grids.
    """

    def __init__(self, states: Sequence[Any]) -> None:
        self.renders_stacks = any(len(set(map(len, state))) > 1 for state in states if _is_nested_list(state))
        self._colors_by_label: dict[str, str] = {}
        self._remaining_boxes = 0

    def render_state(self, diagram: StateDiagram) -> LayoutBox:
        state = diagram.state
        previous = state if diagram.previous_state is None else diagram.previous_state
        self._remaining_boxes = MAX_BOXES
        if isinstance(state, str):
            letters = state[:MAX_BOXES]
            counterparts = _align_with_previous(
                letters, previous[:MAX_BOXES] if isinstance(previous, str) else None
            )
            boxes = [LayoutBox("letter", c, is_changed=c != counterparts[i]) for i, c in enumerate(letters)]
            if letters != state:
                boxes.append(LayoutBox("letter", "…"))
            return LayoutBox("text", children=boxes)
        return self._build_box(state, previous, "row")

    def _build_box(self, value: Any, previous: Any, css_class: str) -> LayoutBox:
        self._remaining_boxes -= 1
        if not isinstance(value, list | dict):
            label = value if isinstance(value, str) else json.dumps(value)
            color = self._get_color(label) if not isinstance(value, float) else "#eeeeee"
            is_dark = sum(w * c for w, c in zip((0.3, 0.59, 0.11), to_rgb(color), strict=True)) < 0.55
            label = label if len(label) <= MAX_LABEL_LENGTH else f"{label[:MAX_LABEL_LENGTH]}…"
            return LayoutBox("symbol", label, color, is_dark, value != previous)
        if isinstance(value, dict):
            css_class, child_class, keys = "record", "row", list(value)
            counterparts: Any = {
                key: previous.get(key, _ABSENT) if isinstance(previous, dict) else _ABSENT for key in keys
            }
        else:
            child_class, keys, counterparts = (
                "row",
                list(range(len(value))),
                _align_with_previous(value, previous),
            )
            if value and _is_nested_list(value):
                css_class, child_class = ("wall", "stack") if self.renders_stacks else ("grid", "cells")
        children = []
        for key in keys:
            if self._remaining_boxes <= 0:
                children.append(LayoutBox("letter", "…"))
                break
            child = self._build_box(value[key], counterparts[key], child_class)
            children.append(LayoutBox("field", key, children=[child]) if css_class == "record" else child)
        return LayoutBox(css_class, children=children)

    def _get_color(self, label: str) -> str:
        if label.lower() in CSS4_COLORS:
            red, green, blue = (0.8 * part + 0.17 for part in to_rgb(CSS4_COLORS[label.lower()]))
            return to_hex((red, green, blue))
        if not any(map(str.isalnum, label)):
            return "#f4f4f4"
        return self._colors_by_label.setdefault(
            label, to_hex(colormaps["Set3"](len(self._colors_by_label) % 12))
        )
