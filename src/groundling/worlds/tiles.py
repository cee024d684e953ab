"""A square board of colored tiles, which are painted, cleared, stepped, slid and mirrored."""

from collections.abc import Iterator
from random import Random

from groundling.worlds.base import Event

Board = list[list[str]]
COLORS = ("red", "green", "blue", "yellow")
BLANK = "."
_DIRECTIONS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}


def _sample_region(rng: Random, board: Board) -> tuple[list[str], list[tuple[int, int]]]:
    """Return the words that describe a random region, and its squares as (row, column)."""
    squares = [(row, column) for row in range(len(board)) for column in range(len(board))]
    region_type = rng.choice(["colour", "colour", "row", "column"])
    if region_type == "colour":
        color = rng.choice(COLORS)
        return [color], [(row, column) for row, column in squares if board[row][column] == color]
    index = rng.randrange(min(len(board), 5))
    axis = 1 if region_type == "column" else 0
    return [region_type, str(index + 1)], [square for square in squares if square[axis] == index]


def _move_tiles(board: Board, color: str, direction: str, distance: int) -> None:
    row_step, column_step = _DIRECTIONS[direction]
    indices = range(len(board))
    tiles = [(row, column) for row in indices for column in indices if board[row][column] == color]
    for row, column in sorted(tiles, reverse=row_step + column_step > 0):
        for _ in range(distance):
            next_row, next_column = row + row_step, column + column_step
            if next_row not in indices or next_column not in indices or board[next_row][next_column] != BLANK:
                break
            board[row][column], board[next_row][next_column] = BLANK, color
            row, column = next_row, next_column


def _apply_random_action(rng: Random, board: Board) -> list[str]:
    """Modify `board` in place, and return the words of the command."""
    [verb] = rng.choices(["paint", "clear", "step", "slide", "mirror", "flip"], [8, 4, 4, 2, 1, 1])
    if verb in ("paint", "clear"):
        words, squares = _sample_region(rng, board)
        color = rng.choice(COLORS) if verb == "paint" else BLANK
        for row, column in squares:
            board[row][column] = color
        return [verb, *words, color] if verb == "paint" else [verb, *words]
    if verb in ("step", "slide"):
        color, direction = rng.choice(COLORS), rng.choice(list(_DIRECTIONS))
        _move_tiles(board, color, direction, 1 if verb == "step" else len(board))
        return [verb, color, direction]
    board[:] = [row[::-1] for row in board] if verb == "mirror" else board[::-1]
    return [verb]


def generate_events(rng: Random, size: int = 5) -> Iterator[Event]:
    while True:
        before = [rng.choices([BLANK, *COLORS], [6, 1, 1, 1, 1], k=size) for _ in range(size)]
        after = [list(row) for row in before]
        words = _apply_random_action(rng, after)
        if after != before:
            yield Event(before, words, after)
