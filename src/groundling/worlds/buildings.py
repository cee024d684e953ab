"""Synthetic building descriptions, with programs in four libraries. The text names the parts of only one."""

from collections.abc import Iterator
from itertools import pairwise
from random import Random
from typing import Any

LEVELS = ("blocks", "pieces", "storeys", "houses")
SIZES = (6, 12, 24, 48)


def descriptions(count: int, level: str, seed: int = 0) -> Iterator[dict[str, Any]]:
    """Generate described buildings. Each component consists of two or three components of the level below.

    Args:
        count: The number of rows.
        level: The one of `LEVELS` whose components the text names. It omits some, and adds filler words.
        seed: The random seed.

    Yields:
        Rows with `text`, and one column of program tokens for each of `LEVELS`.
    """
    rng = Random(seed)
    decompositions = [
        [rng.choices(range(lower_size), k=rng.randint(2, 3)) for _ in range(size)]
        for lower_size, size in pairwise(SIZES)
    ]
    for _ in range(count):
        components_by_level = [rng.choices(range(SIZES[-1]), k=2)]
        for decomposition in reversed(decompositions):
            components_by_level.insert(
                0, [part for component in components_by_level[0] for part in decomposition[component]]
            )
        mentioned = [
            component for component in components_by_level[LEVELS.index(level)] if rng.random() < 0.8
        ]
        words = [rng.choice("ab") + "x" * (component + 1) for component in mentioned] + rng.choices(
            ["a", "the", "on", "by"], k=3
        )
        programs = {
            name: [f"{name}{component}" for component in parts]
            for name, parts in zip(LEVELS, components_by_level, strict=True)
        }
        yield {"text": " ".join(rng.sample(words, len(words))), **programs}
