"""The functions of the `logo` domain, and its renderer. Each command takes the rest of the drawing last."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from groundling.errors import import_optional

IMAGE_SIZE = 28
CANVAS_SIZE = 9.0
STROKE_WIDTH = 0.225

type Length = float
type Angle = float  # in full rotations
type Drawing = list[tuple[str, float, float]]


def stop() -> Drawing:
    return []


def move(length: Length, angle: Angle, rest: Drawing) -> Drawing:
    """Move forward by `length`, then rotate counterclockwise by `angle`."""
    return [("move", length, angle), *rest]


def repeat(count: int, body: Callable[[int], Drawing], rest: Drawing) -> Drawing:
    return [step for index in range(count) for step in body(index)] + rest


def pen_up(body: Drawing, rest: Drawing) -> Drawing:
    return [("lift", 0, 0), *body, ("lower", 0, 0), *rest]


def branch(body: Drawing, rest: Drawing) -> Drawing:
    """Draw `body`, then restore the position and heading."""
    return [("save", 0, 0), *body, ("restore", 0, 0), *rest]


def longer(length: Length, factor: int) -> Length:
    return length * factor


def shorter(length: Length, divisor: int) -> Length:
    return length / divisor


def wider(angle: Angle, factor: int) -> Angle:
    return angle * factor


def narrower(angle: Angle, divisor: int) -> Angle:
    return angle / divisor


def plus(angle: Angle, other: Angle) -> Angle:
    return angle + other


def minus(angle: Angle, other: Angle) -> Angle:
    return angle - other


def trace_segments(drawing: Drawing) -> list[tuple[float, float, float, float]]:
    """Return the line segments of `drawing`, each as (x0, y0, x1, y1)."""
    x = y = CANVAS_SIZE / 2
    heading = 0.0
    pen_up_depth = 0
    segments, saved_poses = [], []
    for command, length, angle in drawing:
        if command == "move":
            end = x + length * math.cos(heading * math.tau), y + length * math.sin(heading * math.tau)
            if not pen_up_depth:
                segments.append((x, y, *end))
            x, y = end
            heading += angle
        elif command == "save":
            saved_poses.append((x, y, heading))
        elif command == "restore":
            x, y, heading = saved_poses.pop()
        else:
            pen_up_depth += 1 if command == "lift" else -1
    return segments


def picture(drawing: Drawing) -> list[list[int]]:
    """Render `drawing`, centered, with Cairo as in the LAPS paper.

    Args:
        drawing: The value of a `logo` program.

    Returns:
        28 rows of 28 pixel intensities, from 0 for the background to 255.

    Raises:
        ValueError: If the drawing does not fit on the canvas.
    """
    cairo = import_optional("cairocffi", "logo")
    surface = cairo.ImageSurface(cairo.FORMAT_A8, IMAGE_SIZE, IMAGE_SIZE)
    if segments := trace_segments(drawing):
        points = np.reshape(segments, (-1, 2))
        points += CANVAS_SIZE / 2 - (points.min(axis=0) + points.max(axis=0)) / 2
        if not (points.min() >= -1e-9 and points.max() <= CANVAS_SIZE + 1e-9):
            raise ValueError("the drawing leaves the canvas")
        context = cairo.Context(surface)
        context.set_matrix(
            cairo.Matrix(IMAGE_SIZE / CANVAS_SIZE, 0, 0, -IMAGE_SIZE / CANVAS_SIZE, 0, IMAGE_SIZE)
        )
        context.set_line_width(STROKE_WIDTH)
        # No segments are joined, but a miter join would change Cairo's antialiasing.
        context.set_line_join(cairo.LINE_JOIN_ROUND)
        path_operations = [cairo.PATH_MOVE_TO, cairo.PATH_LINE_TO] * len(segments)
        context.append_path([*zip(path_operations, points.tolist(), strict=True)])
        context.stroke()
        surface.flush()
    pixels: list[list[int]] = (
        np.frombuffer(surface.get_data(), np.uint8).reshape(IMAGE_SIZE, IMAGE_SIZE).tolist()
    )
    return pixels


# The order must match the opcodes in `kernel`.
FUNCTIONS: list[Callable[..., Any]] = [
    *(stop, move, repeat, pen_up, branch),
    *(longer, shorter, wider, narrower, plus, minus),
]
