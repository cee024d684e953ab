"""Built-in worlds, and rows sampled from them. The same seed always gives the same rows."""

from collections.abc import Callable, Iterator
from itertools import islice
from random import Random
from typing import Any

from groundling.errors import create_unknown_name_error
from groundling.worlds import blocks, records, rover, strings, tiles
from groundling.worlds.base import Event

WORLDS: dict[str, Callable[..., Iterator[Event]]] = {
    "blocks": blocks.generate_events,
    "records": records.generate_events,
    "rover": rover.generate_events,
    "strings": strings.generate_events,
    "tiles": tiles.generate_events,
}


def _generate_events(world: str, count: int, seed: str, options: dict[str, Any]) -> Iterator[Event]:
    if world not in WORLDS:
        raise create_unknown_name_error("world", world, WORLDS)
    return islice(WORLDS[world](Random(seed), **options), count)


def experience(world: str, count: int, seed: int = 0, **options: Any) -> Iterator[dict[str, Any]]:
    """Generate transitions without commands.

    Args:
        world: `blocks`, `records`, `rover`, `strings` or `tiles`.
        count: The number of rows.
        seed: The random seed.
        **options: Options of the world: `named` for blocks, `words` for strings, `size` for tiles.

    Yields:
        Rows with the columns `before` and `after`.

    Raises:
        InputError: If `world` is unknown.
    """
    for event in _generate_events(world, count, f"experience {seed}", options):
        yield {"before": event.before, "after": event.after}


def commands(
    world: str, count: int, seed: int = 0, language: int | None = None, **options: Any
) -> Iterator[dict[str, Any]]:
    """Generate transitions with commands.

    Args:
        world: `blocks`, `records`, `rover`, `strings` or `tiles`.
        count: The number of rows.
        seed: The random seed.
        language: The seed of an invented language, or None for terse English.
        **options: Options of the world: `named` for blocks, `words` for strings, `size` for tiles.

    Yields:
        Rows with the columns `before`, `text` and `after`.

    Raises:
        InputError: If `world` is unknown.
    """
    for event in _generate_events(world, count, f"commands {seed}", options):
        words = (
            event.words
            if language is None
            else [to_invented_language(word, language) for word in event.words]
        )
        yield {"before": event.before, "text": " ".join(words), "after": event.after}


def to_invented_language(word: str, language: int) -> str:
    """Return the pseudoword for `word` in the invented language whose seed is `language`."""
    return strings.generate_pseudowords(Random(f"{language} {word}"), 1)[0][:6]
