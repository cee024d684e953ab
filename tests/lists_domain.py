"""A user-defined domain over lists of integers, and tasks for it."""

from collections.abc import Callable
from random import Random

from groundling import Domain


def each(function: Callable[[int], int], numbers: list[int]) -> list[int]:
    return [function(number) for number in numbers]


def keep(predicate: Callable[[int], bool], numbers: list[int]) -> list[int]:
    return [number for number in numbers if predicate(number)]


def backwards(numbers: list[int]) -> list[int]:
    return numbers[::-1]


def plus(a: int, b: int) -> int:
    return a + b


def times(a: int, b: int) -> int:
    return a * b


def above(a: int, b: int) -> bool:
    return a > b


lists = Domain(
    [each, keep, backwards, plus, times, above],
    [2, 3, 5],
    input=list[int],
    output=list[int],
    samples=[[1, 4, 9]],
)

NUMBERS = {"two": 2, "three": 3, "five": 5}
VERBS = {
    "add": lambda n, numbers: [x + n for x in numbers],
    "scale": lambda n, numbers: [x * n for x in numbers],
    "over": lambda n, numbers: [x for x in numbers if x > n],
}


def build_task(*steps, count=5):
    """Return a task with `count` examples that applies `steps`, each a (verb, number word) pair."""
    rng = Random(str(steps))
    examples = []
    for _ in range(count):
        input_value = expected = rng.sample(range(12), 6)
        for verb, number in steps:
            expected = VERBS[verb](NUMBERS[number], expected)
        examples.append([input_value, expected])
    text = " then ".join(map(" ".join, steps))
    return {"task": text, "text": text, "examples": examples}


def build_tasks():
    steps = [(verb, number) for verb in VERBS for number in NUMBERS]
    return [build_task(step) for step in steps] + [
        build_task(first, second) for first in steps[6:] for second in steps[:6:2]
    ]
