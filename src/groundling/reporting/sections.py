"""The tables, charts and galleries that a report's page is made of."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class StateDiagram(NamedTuple):
    """A state to draw. Where it differs from `previous_state`, its cells are outlined."""

    state: Any
    previous_state: Any = None


class CodeBlock(NamedTuple):
    code: str


class Bitmap(NamedTuple):
    """A small grayscale image, from 0 for white to 255 for black."""

    pixels: Any


class VideoClip(NamedTuple):
    """Frames as uint8 arrays, grayscale or RGB."""

    frames: Sequence[Any]


type TableCell = str | StateDiagram | CodeBlock | Bitmap | VideoClip


class Table(NamedTuple):
    title: str
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[TableCell]]


class LineChart(NamedTuple):
    """Lines over an integer axis."""

    title: str
    caption: str
    x_label: str
    x: Sequence[float]
    lines: dict[str, Sequence[float]]
    y_max: float | None = 1.0  # None fits the axis to the lines
    is_percentage: bool = True  # whether the values are rates from 0 to 1


class Heatmap(NamedTuple):
    title: str
    caption: str
    labels: Sequence[str]
    highlighted: Sequence[bool]
    intensities: Any  # a row for each label, from -1 to 1


class ScatterPlot(NamedTuple):
    title: str
    caption: str
    labels: Sequence[str]
    highlighted: Sequence[bool]
    points: Any  # x and y for each label
    categories: Sequence[int] = ()  # each category has a color


class TimelineSpan(NamedTuple):
    start: int
    end: int
    text: str
    category: int  # each category has a color; -1 is gray
    confidence: float


class Timeline(NamedTuple):
    title: str
    length: int
    rows: Mapping[str, Sequence[TimelineSpan]]
    signals: Sequence[Sequence[float]]  # from 0 to 1, evenly spaced


class TimelineGroup(NamedTuple):
    title: str
    caption: str
    timelines: Sequence[Timeline]


class Exemplar(NamedTuple):
    name: str
    image_index: int | None = None  # into `Gallery.thumbnails`
    mask: Any = None  # a Boolean array: where the unit fires


class UnitCard(NamedTuple):
    title: str
    texts: Sequence[str]
    scores: str
    exemplars: Sequence[Exemplar]
    is_validated: bool


class Gallery(NamedTuple):
    title: str
    caption: str
    cards: Sequence[UnitCard]
    thumbnails: Sequence[bytes]  # JPEG files


class GraphNode(NamedTuple):
    name: str
    note: str
    parent_indices: Sequence[int]  # each is less than the index of this node


class Graph(NamedTuple):
    title: str
    caption: str
    nodes: Sequence[GraphNode]


type Section = Table | LineChart | Heatmap | ScatterPlot | TimelineGroup | Gallery | Graph
