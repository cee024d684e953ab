"""A report as HTML."""

import io
from base64 import b64encode
from collections.abc import Mapping, Sequence
from colorsys import hls_to_rgb
from hashlib import sha256
from itertools import count
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image
from scipy.ndimage import binary_dilation

from groundling.reporting.sections import GraphNode, LineChart, Section, StateDiagram, Table
from groundling.reporting.state_rendering import StateRenderer

# The page's policy lets this one script run, and no other.
_SEARCH_SCRIPT = r"""
const normalizeText = text => " " + text.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, " ");
for (const box of document.querySelectorAll("input[type=search]")) {
  const cards = [...box.closest("section").querySelectorAll("article")];
  box.addEventListener("input", () => {
    const words = normalizeText(box.value).split(" ");
    for (const card of cards) {
      const text = normalizeText(card.querySelector("div").textContent);
      card.hidden = !words.every(word => text.includes(" " + word));
    }
    box.nextElementSibling.value = `${cards.filter(card => !card.hidden).length} of ${cards.length}`;
  });
}
"""


def render_html(
    title: str, figures: Mapping[str, str], notes: Sequence[str], sections: Sequence[Section]
) -> str:
    rows = (row for section in sections if isinstance(section, Table) for row in section.rows)
    state_renderer = StateRenderer(
        [cell.state for row in rows for cell in row if isinstance(cell, StateDiagram)]
    )
    environment = Environment(
        loader=PackageLoader("groundling.reporting", "."),
        undefined=StrictUndefined,
        autoescape=True,
        trim_blocks=True,
    )
    helpers = {
        "render_state": state_renderer.render_state,
        "render_chart": _render_chart,
        "get_category_color": _get_category_color,
        "format_polyline": _format_polyline,
        "format_percent": "{:.2%}".format,
        "to_data_uri": _to_data_uri,
        "render_mask_overlay": _render_mask_overlay,
        "render_bitmap": _render_bitmap,
        "render_animation": _render_animation,
        "render_heatmap_row": _render_heatmap_row,
        "compute_scatter_positions": _compute_scatter_positions,
        "compute_node_positions": _compute_node_positions,
        "get_line_color": lambda index: to_hex(f"C{index}"),
        "search": _SEARCH_SCRIPT,
        "search_hash": b64encode(sha256(_SEARCH_SCRIPT.encode()).digest()).decode(),
    }
    return environment.get_template("page.html").render(
        helpers, title=title, figures=figures, notes=notes, sections=sections
    )


def _get_category_color(category: int) -> str:
    """Hues a golden angle apart stay distinct however many there are."""
    return (
        to_hex(hls_to_rgb(category * 0.382 % 1, 0.84 - 0.07 * (category // 8 % 2), 0.65))
        if category >= 0
        else "#e3e6ea"
    )


def _format_polyline(signal: Sequence[float]) -> str:
    return " ".join(
        f"{1000 * index / max(len(signal) - 1, 1):.0f},{99 - 98 * y:.0f}" for index, y in enumerate(signal)
    )


def _render_chart(chart: LineChart) -> str:
    figure = Figure(figsize=(7, 2.8), layout="constrained")
    axes = figure.subplots()
    for label, rates in chart.lines.items():
        axes.plot(chart.x, rates, marker="o", markersize=3, label=label, clip_on=False)
    axes.set(xlabel=chart.x_label, ylim=(0 if chart.is_percentage else None, chart.y_max))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    if chart.is_percentage:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=160, metadata={"Software": None})
    return _to_data_uri(image.getvalue())


def _to_data_uri(image: bytes, image_format: str = "png") -> str:
    return f"data:image/{image_format};base64,{b64encode(image).decode()}"


def _compute_node_positions(nodes: Sequence[GraphNode]) -> list[tuple[int, int]]:
    """Return each node's column, one past its parents', and its row, the first free one from theirs."""
    positions: list[tuple[int, int]] = []
    for node in nodes:
        parent_positions = [positions[parent] for parent in node.parent_indices]
        column, row = max(parent_positions, default=(-1, 0))
        positions.append(
            next(
                position
                for candidate_row in count(row)
                if (position := (column + 1, candidate_row)) not in positions
            )
        )
    return positions


def _encode_image(image: Image.Image, image_format: str = "png", **options: Any) -> str:
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return _to_data_uri(file.getvalue(), image_format)


def _render_bitmap(pixels: Any) -> str:
    return _encode_image(Image.fromarray(255 - np.array(pixels, np.uint8)))


def _render_mask_overlay(mask: Any) -> str:
    """An overlay that outlines the mask and darkens the rest. Shading alone is lost on dark photos."""
    inside = mask.repeat(3, 0).repeat(3, 1)
    overlay = Image.fromarray(inside.astype("uint8") + binary_dilation(inside))
    overlay.putpalette([0, 0, 0, 90, 255, 255, 255, 255, 0, 0, 0, 0], "RGBA")
    return _encode_image(overlay, bits=2)


def _render_animation(frames: Sequence[Any]) -> str:
    images = [Image.fromarray(frame.astype("uint8")) for frame in frames]
    for image in images:
        image.thumbnail((256, 256))
    durations = [250] * (len(images) - 1) + [1000]
    options = {"duration": durations, "loop": 0, "lossless": max(images[0].size) < 128}
    return _encode_image(images[0], "webp", save_all=True, append_images=images[1:], **options)


def _render_heatmap_row(intensities: Any) -> str:
    return _encode_image(Image.fromarray(colormaps["RdBu_r"]((intensities[None] + 1) / 2, bytes=True)))


def _compute_scatter_positions(points: Any, labels: Sequence[str]) -> list[tuple[float, float, float]]:
    """Each point's x and y on the page, and the nearest y at which its label covers no other."""
    coordinates = (points - points.min(axis=0)) / np.ptp(points, axis=0).clip(1e-9) * (880, 480) + (10, 60)
    positions: list[tuple[float, float, float]] = []
    for (x, y), label in zip(coordinates.tolist(), labels, strict=True):
        previous_labels = zip(positions, labels, strict=False)
        occupied_heights = [
            height
            for (left, _, height), neighbor in previous_labels
            if label and neighbor and -6.5 * len(label) - 14 < x - left < 6.5 * len(neighbor) + 14
        ]
        heights = (y + 4 * step * sign for step in count() for sign in (1, -1))
        positions.append(
            (
                x,
                y,
                next(
                    height
                    for height in heights
                    if height > 8 and all(abs(height - neighbor) >= 12 for neighbor in occupied_heights)
                ),
            )
        )
    return positions
