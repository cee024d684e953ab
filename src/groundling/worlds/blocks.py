"""The blocks world of SHRDLURN (Wang, Liang and Manning, 2016), with Gaddy and Klein's levels.

A wall is a list of stacks, left to right, each bottom to top. A block is its color index, 0 to 3.
"""

from collections.abc import Iterator
from random import Random
from typing import NamedTuple

from groundling.worlds.base import Event

Wall = list[list[int]]
COLORS = ("blue", "brown", "red", "orange")


class Action(NamedTuple):
    selector: int | str  # the top block's color, "first" or "last"
    is_inverted: bool  # act on all the other stacks instead
    added_color: int | None  # None removes the top block


def apply_action(wall: Wall, action: Action) -> Wall:
    def update_stack(index: int, stack: list[int]) -> list[int]:
        if action.selector == "first":
            is_selected = index == 0
        elif action.selector == "last":
            is_selected = index == len(wall) - 1
        else:
            is_selected = action.selector in stack[-1:]
        if is_selected == action.is_inverted:
            return list(stack)
        return stack[:-1] if action.added_color is None else [*stack, action.added_color]

    return [update_stack(index, stack) for index, stack in enumerate(wall)]


def _sample_wall(rng: Random, widths: range, heights: list[int], color_count: int) -> Wall:
    palette = rng.sample(range(len(COLORS)), color_count)
    return [rng.choices(palette, k=rng.choice(heights)) for _ in range(rng.choice(widths))]


def _sample_present_color(rng: Random, wall: Wall) -> int:
    return rng.choice(sorted({block for stack in wall for block in stack}))


def _sample_pattern_level(rng: Random) -> tuple[Wall, Action]:
    colors = rng.sample(range(len(COLORS)), 3)
    pattern_index = rng.randrange(3)
    wall = []
    for index in range(rng.randint(3, 6)):
        color, other_color = colors[index % 2], colors[1 - index % 2]
        wall.append([[colors[0], color], [color, color], [color, other_color]][pattern_index])
    action_type = rng.randrange(4)
    if action_type < 2:
        return wall, Action(rng.choice(colors[:2]), False, None if action_type else rng.choice(colors))
    first_action = Action(colors[1], False, None)
    if rng.random() < 0.5:
        return wall, first_action
    return apply_action(wall, first_action), Action(colors[0], False, rng.choice(colors))


def _sample_level(rng: Random) -> tuple[Wall, Action]:
    [level_type] = rng.choices(["remove", "step", "not", "stack", "pattern"], [1, 2, 2, 2, 2])
    if level_type == "pattern":
        return _sample_pattern_level(rng)
    if level_type == "remove":
        wall = _sample_wall(rng, range(5, 8), [1], 4)
        return wall, Action(_sample_present_color(rng, wall), False, None)
    if level_type == "stack":
        wall = _sample_wall(rng, range(2, 5), [1, 2], 3)
        is_inverted = rng.random() < 0.5
    else:
        wall = _sample_wall(rng, range(4 if level_type == "step" else 3, 7), [1], 2)
        is_inverted = level_type == "not"
    selectors: list[int | str] = [_sample_present_color(rng, wall), "first", "last"]
    added_color = None if rng.random() < 0.5 else rng.randrange(len(COLORS))
    return wall, Action(rng.choice(selectors), is_inverted, added_color)


def generate_events(rng: Random, named: bool = False) -> Iterator[Event]:
    """Yield events indefinitely. With `named`, a block is its color's name instead of its index."""

    def format_wall(wall: Wall) -> list[list[int]] | list[list[str]]:
        return [[COLORS[block] for block in stack] for stack in wall] if named else wall

    while True:
        wall, action = _sample_level(rng)
        words = ["remove"] if action.added_color is None else ["put", COLORS[action.added_color], "on"]
        selector_word = COLORS[action.selector] if isinstance(action.selector, int) else action.selector
        if action.is_inverted:
            words.append("not")
        yield Event(format_wall(wall), [*words, selector_word], format_wall(apply_action(wall, action)))
