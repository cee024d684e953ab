"""A rover on a plane: a continuous world, in which a command's effect depends on the heading."""

import math
from collections.abc import Iterator
from random import Random

from groundling.worlds.base import Event

NOISE_STD = 0.01
_FIELD_NAMES = ("x", "y", "heading", "mast")
MOVES = {  # the forward distance in meters, the rotation in radians, and the change in mast height
    "drive ahead": (1, 0, 0),
    "creep ahead": (0.4, 0, 0),
    "drive back": (-1, 0, 0),
    "turn left": (0, 0.5, 0),
    "turn right": (0, -0.5, 0),
    "veer left": (1, 0.5, 0),
    "raise mast": (0, 0, 0.2),
    "lower mast": (0, 0, -0.2),
}


def generate_events(rng: Random) -> Iterator[Event]:
    while True:
        x, y, heading, mast = (rng.uniform(-limit, limit) for limit in (4, 4, math.pi, 0.6))
        text, (distance, rotation, mast_change) = rng.choice([*MOVES.items()])
        before = (x, y, heading, mast)
        after = (
            x + distance * math.cos(heading) + rng.gauss(0, NOISE_STD),
            y + distance * math.sin(heading) + rng.gauss(0, NOISE_STD),
            heading + rotation,
            mast + mast_change,
        )
        states = (
            {name: round(value, 3) for name, value in zip(_FIELD_NAMES, state, strict=True)}
            for state in (before, after)
        )
        yield Event(next(states), text.split(), next(states))
