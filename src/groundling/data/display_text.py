"""The text that a spreadsheet shows for a number or a date."""

from typing import Any


class DisplayText(str):
    """A cell's displayed text, with the `value` that the cell stores and its `number_format`."""

    value: Any
    number_format: str

    @staticmethod
    def from_value(text: str, value: Any, number_format: str) -> DisplayText:
        display_text = DisplayText(text)
        display_text.value, display_text.number_format = value, number_format
        return display_text


def get_stored_value(cell: Any) -> Any:
    return cell.value if isinstance(cell, DisplayText) else cell
