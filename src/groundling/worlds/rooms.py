"""A simulated classifier of objects in rooms, which confuses the labels of each confusable pair."""

from collections.abc import Iterator
from math import exp
from random import Random
from typing import Any

ROOMS = {
    "bathroom": ("shower curtain", "bathtub", "towel"),
    "bedroom": ("curtain", "bed", "night stand"),
    "kitchen": ("sink", "fridge", "cabinet"),
    "living room": ("sofa", "blanket", "bookshelf"),
}
CONFUSABLE_PAIRS = (
    ("shower curtain", "curtain"),
    ("bathtub", "sink"),
    ("towel", "blanket"),
    ("bed", "sofa"),
    ("night stand", "cabinet"),
    ("fridge", "bookshelf"),
)
LABELS = [label for pair in CONFUSABLE_PAIRS for label in pair]
IN_ROOM_WEIGHT = 12  # the relative frequency of an object in the room that ROOMS lists it under


def prior() -> list[dict[str, Any]]:
    """Return the true prior, as rows of `context`, `label` and `probability`."""
    total = len(LABELS) + 3 * (IN_ROOM_WEIGHT - 1)
    return [
        {
            "context": room,
            "label": label,
            "probability": (IN_ROOM_WEIGHT if label in room_labels else 1) / total,
        }
        for room, room_labels in ROOMS.items()
        for label in LABELS
    ]


def detections(
    count: int, seed: int = 0, group: int = 1, *, prior_weight: float = 0, temperature: float = 1
) -> Iterator[dict[str, Any]]:
    """Yield `count` rows of `scores`, `context` and `label`. Each run of `group` rows is in one room.

    The classifier itself applies the true prior at `prior_weight`, and divides its logits by `temperature`.
    """
    rng = Random(seed)
    room = ""
    for index in range(count):
        room = room if index % group else rng.choice([*ROOMS])
        [true_label] = rng.choices(
            LABELS, [IN_ROOM_WEIGHT if label in ROOMS[room] else 1 for label in LABELS]
        )
        pair = CONFUSABLE_PAIRS[LABELS.index(true_label) // 2]
        weights = {
            label: exp(rng.gauss(3 * (label in pair) + 0.7 * (label == true_label))) for label in LABELS
        }
        weights = {
            label: (weight * IN_ROOM_WEIGHT ** (prior_weight * (label in ROOMS[room]))) ** (1 / temperature)
            for label, weight in weights.items()
        }
        yield {
            "scores": {label: weight / sum(weights.values()) for label, weight in weights.items()},
            "context": room,
            "label": true_label,
        }
