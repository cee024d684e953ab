"""A room's control panel: a record with switches, numbers, a mode and a queue of songs."""

from collections.abc import Iterator
from copy import deepcopy
from random import Random
from typing import Any

from groundling.worlds.base import Event

_CHOICES: dict[str, list[Any]] = {
    "lamp": ["off", "dim", "bright"],
    "fan": ["off", "slow", "fast"],
    "door": ["open", "shut", "locked"],
}
_NUMERIC_FIELDS = ("heat", "volume")
_SONGS = ("jazz", "folk", "opera", "disco", "blues")


def _apply_random_action(rng: Random, panel: dict[str, Any]) -> list[str]:
    """Modify `panel` in place, and return the words of the command."""
    verb_weights = {"set": 6, "raise": 2, "lower": 2, "mute": 1, "queue": 3, "drop": 2, "skip": 1}
    verb_weights |= {"sort": 1, "empty": 1}
    [verb] = rng.choices(list(verb_weights), list(verb_weights.values()))
    queue = panel["songs"]
    song = rng.choice(_SONGS)
    if verb == "set":
        field = rng.choice(list(_CHOICES))
        panel[field] = rng.choice(_CHOICES[field])
        return [verb, field, panel[field]]
    if verb in ("raise", "lower"):
        numeric_field, amount = rng.choice(_NUMERIC_FIELDS), rng.randint(1, 3)
        panel[numeric_field] += amount if verb == "raise" else -amount
        return [verb, numeric_field, "by", str(amount)]
    if verb == "mute":
        panel["muted"] = not panel["muted"]
        return [verb]
    panel["songs"] = {
        "queue": [*queue, song],
        "drop": [other for other in queue if other != song],
        "skip": queue[1:],
        "sort": sorted(queue),
        "empty": [],
    }[verb]
    return [verb, song] if verb in ("queue", "drop") else [verb, "songs"]


def generate_events(rng: Random) -> Iterator[Event]:
    while True:
        before = {field: rng.choice(options) for field, options in _CHOICES.items()}
        before |= {numeric_field: rng.randint(5, 30) for numeric_field in _NUMERIC_FIELDS}
        before |= {"muted": rng.random() < 0.5, "songs": rng.sample(_SONGS, rng.randint(0, 5))}
        after = deepcopy(before)
        words = _apply_random_action(rng, after)
        if after != before:
            yield Event(before, words, after)
