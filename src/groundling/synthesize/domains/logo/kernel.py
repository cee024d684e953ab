"""The compiled evaluator of the `logo` domain.

It sets each pixel's intensity from its distance to the nearest stroke. That approximates Cairo's output
and is much faster. The interpreter verifies candidates with Cairo.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from groundling.core.domain import Batch
from groundling.runtime.jit import int64, jit_fastmath, jit_inline, jit_no_alloc
from groundling.synthesize.domains.logo.functions import CANVAS_SIZE, FUNCTIONS, IMAGE_SIZE, STROKE_WIDTH
from groundling.synthesize.programs.domain import DEPENDS_ON_VARIABLE, MAX_NODES, Evaluator, Example
from groundling.synthesize.programs.evaluators import (
    CONSTANT,
    DEPENDENCY,
    END_OFFSET,
    FIRST_FUNCTION,
    MEMO_STAMP,
    MEMO_VALUE,
    NODE_STRIDE,
    OPCODE,
    OPERAND,
    VARIABLE,
    ArrayPointer,
    build_instruction_table,
    get_data_pointer,
    load_program,
)
from groundling.synthesize.programs.terms import Symbol

type Floats = NDArray[Any]

STOP, MOVE, REPEAT, PEN_UP, BRANCH, LONGER, SHORTER, WIDER, NARROWER, PLUS, MINUS = range(
    FIRST_FUNCTION, FIRST_FUNCTION + 11
)
LENGTH, COSINE, SINE = range(MEMO_VALUE, MEMO_VALUE + 3)
# The cells of the turtle's state.
X, Y, HEADING_X, HEADING_Y, LINE_COUNT, STEPS_LEFT, LEFT, RIGHT, BOTTOM, TOP, STROKE_LENGTH = range(11)
SCALE = IMAGE_SIZE / CANVAS_SIZE
HALF_WIDTH = STROKE_WIDTH * SCALE / 2
PADDED_SIZE = IMAGE_SIZE + 4  # the canvas has a margin of 2 pixels
MAX_STEPS = 2000
MAX_LINES = 800
SAMPLE_SPACING = 0.45  # pixels between the sample points of a stroke
MAX_OVERDRAW_RATIO = 1.5  # stroke length, relative to the target's, up to which no loss is added
EXTENT_LOSS_WEIGHT = 0.4  # weight in the loss of the error in width and height


def build_evaluator(symbols: Sequence[Symbol], examples: Sequence[Example]) -> Evaluator:
    table = build_instruction_table(symbols, FUNCTIONS, lambda symbol: float(symbol.value))
    target = np.pad(np.array(examples[0][1], np.float32)[::-1] / 255, 2)
    extent = np.array(
        [_measure_extent(target.max(axis=axis)) for axis in (0, 1)] + [target.sum() / (2 * HALF_WIDTH)]
    )
    scratch = (
        np.zeros(MAX_NODES * NODE_STRIDE),
        np.zeros(11),
        np.zeros((MAX_LINES, 5)),
        np.zeros(PADDED_SIZE * PADDED_SIZE, np.float32),
    )
    return lambda batch, limits, losses: _evaluate_batch(
        batch, limits, losses, table, target.ravel(), extent, *scratch
    )


def _measure_extent(profile: Floats) -> float:
    """Return the distance in pixels between the centers of the first and last strokes in `profile`."""
    nonzero = np.flatnonzero(profile)
    return (
        max(np.ptp(nonzero) - 1 + profile[nonzero[[0, -1]]].sum() - 2 * HALF_WIDTH, 0.0)
        if len(nonzero)
        else 0.0
    )


@jit_no_alloc
def _evaluate_batch(
    batch: Batch,
    limits: Floats,
    losses: Floats,
    table: Floats,
    target: Floats,
    extent: Floats,
    node_buffer: Floats,
    turtle_buffer: Floats,
    line_buffer: Floats,
    canvas: Floats,
) -> None:
    """Write the losses of `batch`. `extent` holds the target's width, height and total stroke length."""
    nodes, turtle, lines = (
        get_data_pointer(node_buffer),
        get_data_pointer(turtle_buffer),
        get_data_pointer(line_buffer),
    )
    for program in range(len(limits)):
        if not load_program(batch, program, table, nodes):
            continue
        turtle[X] = turtle[Y] = 0
        turtle[HEADING_X], turtle[HEADING_Y] = 1, 0
        turtle[LINE_COUNT] = turtle[STROKE_LENGTH] = 0
        turtle[STEPS_LEFT] = MAX_STEPS
        turtle[LEFT] = turtle[BOTTOM] = np.inf
        turtle[RIGHT] = turtle[TOP] = -np.inf
        if not _execute_drawing(nodes, turtle, lines, int64(0), np.bool_(True), 0.0, 0.0):
            continue
        if not (turtle[STROKE_LENGTH] and extent[2]):
            losses[program, :] = turtle[STROKE_LENGTH] + extent[2] > 0
            continue
        extent_error = max(abs(turtle[RIGHT] - turtle[LEFT] - extent[0]) - 1, 0.0)
        extent_error += max(abs(turtle[TOP] - turtle[BOTTOM] - extent[1]) - 1, 0.0)
        extent_error += 4 * max(turtle[STROKE_LENGTH] / (extent[2] + 1) - MAX_OVERDRAW_RATIO, 0.0)
        extent_loss = extent_error / (extent_error + 4)
        # The extent error is a lower bound on the loss, so rasterize only if it is within the limit.
        if extent_loss * (1 + EXTENT_LOSS_WEIGHT) / 2 <= limits[program]:
            _rasterize_lines(turtle, lines, canvas)
            pixel_loss = max(_compute_cosine_distance(canvas, target), extent_loss / 2)
            losses[program, :] = EXTENT_LOSS_WEIGHT * extent_loss + (1 - EXTENT_LOSS_WEIGHT) * pixel_loss


@jit_inline
def _evaluate_number(nodes: ArrayPointer, node: int, inner_index: float, outer_index: float) -> float:
    opcode = nodes[node + OPCODE]
    if opcode == CONSTANT:
        return float(nodes[node + OPERAND])
    if opcode == VARIABLE:
        return outer_index if nodes[node + OPERAND] else inner_index
    left = _evaluate_number(nodes, node + NODE_STRIDE, inner_index, outer_index)
    right = _evaluate_number(nodes, int64(nodes[node + NODE_STRIDE + END_OFFSET]), inner_index, outer_index)
    if opcode in (LONGER, WIDER):
        return left * right
    if opcode in (SHORTER, NARROWER):
        return left / right if right else np.nan
    return left + right if opcode == PLUS else left - right


@jit_inline
def _execute_drawing(
    nodes: ArrayPointer,
    turtle: ArrayPointer,
    lines: ArrayPointer,
    node: int,
    is_pen_down: bool,
    inner_index: float,
    outer_index: float,
) -> bool:
    """Run the drawing at `node`, and return False if it fails.

    `inner_index` and `outer_index` are the variables of the two innermost loops.
    """
    if turtle[STEPS_LEFT] < 0:
        return False
    while nodes[node + OPCODE] != STOP:
        opcode, second_argument = nodes[node + OPCODE], int64(nodes[node + NODE_STRIDE + END_OFFSET])
        turtle[STEPS_LEFT] -= 1
        if opcode == MOVE:
            if not _execute_move(nodes, turtle, lines, node, is_pen_down, inner_index, outer_index):
                return False
        elif opcode == REPEAT:
            for index in range(int(_evaluate_number(nodes, node + NODE_STRIDE, inner_index, outer_index))):
                turtle[STEPS_LEFT] -= 1
                if not _execute_drawing(
                    nodes, turtle, lines, second_argument, is_pen_down, float(index), inner_index
                ):
                    return False
        else:
            saved_pose = turtle[X], turtle[Y], turtle[HEADING_X], turtle[HEADING_Y]
            if not _execute_drawing(
                nodes,
                turtle,
                lines,
                node + NODE_STRIDE,
                is_pen_down and opcode == BRANCH,
                inner_index,
                outer_index,
            ):
                return False
            if opcode == BRANCH:
                turtle[X], turtle[Y], turtle[HEADING_X], turtle[HEADING_Y] = saved_pose
        node = int64(nodes[second_argument + END_OFFSET]) if opcode in (MOVE, REPEAT) else second_argument
    return True


@jit_inline
def _execute_move(
    nodes: ArrayPointer,
    turtle: ArrayPointer,
    lines: ArrayPointer,
    node: int,
    is_pen_down: bool,
    inner_index: float,
    outer_index: float,
) -> bool:
    second_argument = int64(nodes[node + NODE_STRIDE + END_OFFSET])
    if not (nodes[node + MEMO_STAMP] and nodes[node + NODE_STRIDE + DEPENDENCY] != DEPENDS_ON_VARIABLE):
        nodes[node + LENGTH] = SCALE * _evaluate_number(nodes, node + NODE_STRIDE, inner_index, outer_index)
    if not (nodes[node + MEMO_STAMP] and nodes[second_argument + DEPENDENCY] != DEPENDS_ON_VARIABLE):
        radians = math.tau * _evaluate_number(nodes, second_argument, inner_index, outer_index)
        nodes[node + COSINE], nodes[node + SINE] = math.cos(radians), math.sin(radians)
    nodes[node + MEMO_STAMP] = 1
    length, cosine, sine = nodes[node + LENGTH], nodes[node + COSINE], nodes[node + SINE]
    x, y, heading_x, heading_y = turtle[X], turtle[Y], turtle[HEADING_X], turtle[HEADING_Y]
    turtle[X], turtle[Y] = x + length * heading_x, y + length * heading_y
    turtle[HEADING_X], turtle[HEADING_Y] = (
        heading_x * cosine - heading_y * sine,
        heading_x * sine + heading_y * cosine,
    )
    if math.isnan(length + cosine):
        return False
    if not is_pen_down:
        return True
    line = 5 * int(turtle[LINE_COUNT])
    lines[line], lines[line + 1], lines[line + 2], lines[line + 3], lines[line + 4] = (
        x,
        y,
        heading_x,
        heading_y,
        length,
    )
    turtle[LINE_COUNT] += 1
    turtle[STROKE_LENGTH] += length
    turtle[LEFT], turtle[RIGHT] = min(turtle[LEFT], x, turtle[X]), max(turtle[RIGHT], x, turtle[X])
    turtle[BOTTOM], turtle[TOP] = min(turtle[BOTTOM], y, turtle[Y]), max(turtle[TOP], y, turtle[Y])
    max_extent = max(turtle[RIGHT] - turtle[LEFT], turtle[TOP] - turtle[BOTTOM])
    return bool(turtle[LINE_COUNT] < MAX_LINES and max_extent <= IMAGE_SIZE + 1e-6)


@jit_inline
def _rasterize_lines(turtle: ArrayPointer, lines: ArrayPointer, canvas: Floats) -> None:
    canvas[:] = 0
    shift_x = (PADDED_SIZE - 1 - turtle[LEFT] - turtle[RIGHT]) / 2  # puts pixel centers at integers
    shift_y = (PADDED_SIZE - 1 - turtle[BOTTOM] - turtle[TOP]) / 2
    offset = SAMPLE_SPACING / 2
    for line in range(0, 5 * int(turtle[LINE_COUNT]), 5):
        heading_x, heading_y, length = lines[line + 2], lines[line + 3], lines[line + 4]
        while offset < length:
            x, y = lines[line] + shift_x + offset * heading_x, lines[line + 1] + shift_y + offset * heading_y
            column, row = int(x), int(y)
            for corner in range(4):
                dx, dy = column + (corner & 1) - x, row + (corner >> 1) - y
                distance = max(abs(dx * heading_y - dy * heading_x), abs(dx * heading_x + dy * heading_y))
                pixel = np.uint64((row + (corner >> 1)) * PADDED_SIZE + column + (corner & 1))
                canvas[pixel] = max(
                    canvas[pixel], np.float32(min(HALF_WIDTH + 0.5 - distance, 2 * HALF_WIDTH))
                )
            offset += SAMPLE_SPACING
        offset -= length


@jit_fastmath
def _compute_cosine_distance(canvas: Floats, target: Floats) -> float:
    """Return sqrt(1 - cosine similarity): 0 for proportional images, and 1 for disjoint ones."""
    dot_product = canvas_energy = target_energy = np.float32(0)
    for pixel in range(len(canvas)):
        dot_product += canvas[pixel] * target[pixel]
        canvas_energy += canvas[pixel] * canvas[pixel]
        target_energy += target[pixel] * target[pixel]
    return math.sqrt(max(1 - float(dot_product) / math.sqrt(canvas_energy * target_energy + 1e-9), 0.0))
