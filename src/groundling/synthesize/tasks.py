"""`Task`: the examples and description that the solver receives. It excludes the task's name."""

import json
import math
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Any

from groundling.data.serialization import serializable
from groundling.synthesize.ibm_model1 import split_words
from groundling.synthesize.programs.domain import Domain, Example


@serializable(
    "synthesize.task",
    {"examples": "examples", "text": "text", "type": "type", "inputs": "inputs", "origin": "origin"},
)
@dataclass
class Task:
    examples: list[Example]  # as JSON
    text: str
    type: str
    inputs: list[Any]  # a sample of the query inputs, which have no output
    origin: str = ""  # the location in error messages

    @cached_property
    def words(self) -> list[str]:
        return split_words(self.text)

    @cached_property
    def key(self) -> str:
        """A hash of the examples and the description."""
        return sha256(json.dumps([self.examples, self.text], sort_keys=True).encode()).hexdigest()[:24]

    def decode_examples(self, domain: Domain) -> list[Example]:
        return [(domain.read_input(input_value), expected) for input_value, expected in self.examples]

    @cached_property
    def output_information(self) -> float:
        """An estimate of the outputs' information content, in nats. A costlier program may fit by chance."""
        return sum(
            _estimate_information(expected, _is_text(input_value)) for input_value, expected in self.examples
        )

    def to_stored(self) -> dict[str, Any]:
        """Replace `origin`, so that a saved model contains no file path."""
        return {"origin": "the model"}


def _is_text(input_value: Any) -> bool:
    """Return whether `input_value` is a string, or a list or dict of strings."""
    cells = (
        input_value.values()
        if isinstance(input_value, dict)
        else input_value
        if isinstance(input_value, list)
        else [input_value]
    )
    return all(isinstance(cell, str) for cell in cells)


def _estimate_information(value: Any, is_text_input: bool = False) -> float:
    """Estimate the nats in `value`.

    A string is charged per character if `is_text_input`, and otherwise as one label of a few.
    """
    if isinstance(value, list | dict):
        return 1 + sum(map(_estimate_information, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return 1.0 + 1.5 * len(value) if is_text_input else 1.0
    return 0.7 if isinstance(value, bool) or value is None else math.log(3 + abs(value))
