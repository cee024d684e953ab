"""Synthetic, unpaired logs of agents' messages and human texts about the same objects."""

from collections.abc import Iterator
from random import Random
from typing import Any

ATTRIBUTES = {
    "colour": ("red", "green", "blue", "orange"),
    "shape": ("ball", "cube", "ring"),
    "size": ("small", "large"),
}
_TEMPLATES = (
    "the {colour} {shape}",
    "a {size} {colour} one",
    "it is {colour}",
    "pick the {size} {shape}",
    "{colour} {shape}, please",
    "that {shape}",
)


def _sample_situation(rng: Random) -> dict[str, str]:
    return {name: rng.choice(values) for name, values in ATTRIBUTES.items()}


def messages(count: int, seed: int = 0, babble: float = 0.1) -> Iterator[dict[str, Any]]:
    """Yield `count` rows whose message has one symbol for the colour and one for the shape.

    With probability `babble`, the message is the uninformative `[9, 9]`.
    """
    rng = Random(f"messages {seed}")
    for _ in range(count):
        situation = _sample_situation(rng)
        message = [
            1 + ATTRIBUTES["colour"].index(situation["colour"]),
            5 + ATTRIBUTES["shape"].index(situation["shape"]),
        ]
        yield {"situation": situation, "message": [9, 9] if rng.random() < babble else message}


def texts(count: int, seed: int = 0) -> Iterator[dict[str, Any]]:
    """Yield `count` rows whose text describes one or two attributes of the situation."""
    rng = Random(f"texts {seed}")
    for _ in range(count):
        situation = _sample_situation(rng)
        yield {"situation": situation, "text": rng.choice(_TEMPLATES).format_map(situation)}
