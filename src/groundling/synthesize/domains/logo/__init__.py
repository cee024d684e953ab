"""The `logo` domain: the turtle graphics of DreamCoder and LAPS."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from groundling.errors import import_optional
from groundling.synthesize.domains.logo.functions import (
    FUNCTIONS,
    IMAGE_SIZE,
    Angle,
    Drawing,
    Length,
    picture,
)
from groundling.synthesize.programs.domain import Domain, Evaluator, Example
from groundling.synthesize.programs.terms import Symbol


def _parse_bitmap(value: Any) -> Any:
    import_optional("cairocffi", "logo")
    try:
        pixels = np.reshape(np.array(value, float), (IMAGE_SIZE, IMAGE_SIZE))
        if np.isin(pixels, range(256)).all():
            return pixels.astype(int).tolist()
    except TypeError, ValueError:
        pass
    raise ValueError(
        f"is not an image; give {IMAGE_SIZE} rows of {IMAGE_SIZE} integers, from 0 (background) to 255"
    )


def _build_compiled_evaluator(symbols: Sequence[Symbol], examples: Sequence[Example]) -> Evaluator:
    from groundling.synthesize.domains.logo.kernel import build_evaluator  # imports numba, which is slow

    return build_evaluator(symbols, examples)


DOMAIN = Domain(
    FUNCTIONS,
    {int: [*range(10), 20], Length: [0, 1, 0.05], Angle: [0, 1, 0.025]},
    input=None,
    output=Drawing,
    name="logo",
    samples=[None],
    read_input=lambda _: None,
    read_output=_parse_bitmap,
    finish=picture,
    type_of=lambda _: Drawing,
    draw=lambda pixels: pixels,
    seconds=None,
    compiled=_build_compiled_evaluator,
    tolerance=0.25,
)
