"""The `strings` domain, the Synthesizer's default: transformations of spreadsheet text."""

from dataclasses import replace
from typing import Any

from groundling.data.column_table import format_normalized_cell
from groundling.synthesize.domains.strings.deduction import suggest_programs
from groundling.synthesize.domains.strings.language import BASE_DOMAIN, compute_symbol_cost

MAX_CHARACTERS = 10_000


def _parse_text(value: Any) -> str:
    if isinstance(value, list | dict):
        raise ValueError("is not text; give text, or set another domain (--domain)")
    text = format_normalized_cell(value)
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"is over {MAX_CHARACTERS:,} characters long; split it into lines")
    return text


def _parse_input(value: Any) -> Any:
    """Parse a string, or a list or dict of strings."""
    if isinstance(value, dict):
        return {key: _parse_text(cell) for key, cell in value.items()}
    return [*map(_parse_text, value)] if isinstance(value, list) else _parse_text(value)


DOMAIN = replace(
    BASE_DOMAIN,
    name="strings",
    samples=["Ada Lovelace, 10 Dec 1815 9:30", "007", "May", {"first": "żółw", "last": "O'Neil"}],
    seconds=0.5,
    read_input=_parse_input,
    read_output=_parse_text,
    suggest=suggest_programs,
    price=compute_symbol_cost,
)
