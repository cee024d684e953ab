"""From a value to a cell's XML. Text is always stored as text, and so never runs as a formula."""

import math
from collections.abc import Iterable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from openpyxl.utils.datetime import to_excel

from groundling.data.cell_values import is_missing
from groundling.data.column_table import build_format_error, format_cell
from groundling.data.formats.workbook.markup import escape_text
from groundling.data.formats.workbook.number_formats import GENERAL, SIGNIFICANT_DIGITS, parse_display_text
from groundling.data.formats.workbook.styles import Styles

MAX_CHARACTERS = 32_767  # Excel's limit for a cell


def _choose_temporal_format(value: date | time | timedelta, epoch: datetime) -> str | None:
    """Return a number format that shows all of `value`, or None if a serial number cannot hold it."""
    microseconds = value.microseconds if isinstance(value, timedelta) else getattr(value, "microsecond", 0)
    nanoseconds = getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0)
    if microseconds % 1000 or nanoseconds or getattr(value, "tzinfo", None):
        return None
    time_format = "mm:ss.000" if microseconds else "mm:ss"
    if not isinstance(value, date):
        return f"[h]:{time_format}" if isinstance(value, timedelta) else f"hh:{time_format}"
    if value.toordinal() <= epoch.toordinal() + 1:
        return None
    return f"yyyy-mm-dd hh:{time_format}" if isinstance(value, datetime) else "yyyy-mm-dd"


def _is_exact_number(value: Any) -> bool:
    if isinstance(value, Decimal):
        return value.is_finite() and Decimal(f"{float(value):.{SIGNIFICANT_DIGITS}g}") == value
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int) and abs(value) < 10**SIGNIFICANT_DIGITS


class CellEncoder:
    def __init__(self, styles: Styles, epoch: datetime, prefix: str, file_name: str) -> None:
        """`prefix` is the sheet's namespace prefix, and `file_name` is for error messages."""
        self._styles = styles
        self._epoch = epoch
        self._prefix = prefix
        self._file_name = file_name

    def infer_type(self, value: Any, style: int, example_styles: Iterable[int]) -> tuple[Any, int]:
        """Turn text into the number or date that it shows in the format of `style` or of an example.

        Returns the value and its style, which are unchanged if no format shows a value as that text.
        """
        if not isinstance(value, str):
            return value, style
        styles = self._styles
        if styles.get_number_format(style) != GENERAL:
            example_styles = (style, *example_styles)
        for example_style in example_styles:
            number_format = styles.get_number_format(example_style)
            parsed_value = parse_display_text(value, number_format)
            if _is_exact_number(parsed_value) or (
                isinstance(parsed_value, date | time | timedelta)
                and _choose_temporal_format(parsed_value, self._epoch)
            ):
                return parsed_value, styles.derive_style(style, styles.get_format_id(example_style))
        return value, style

    def encode_cell(self, reference: str, value: Any, style: int) -> str:
        prefix = self._prefix
        if type(value) is not str:
            value = value.item() if getattr(value, "shape", None) == () else value
            if isinstance(value, date | time | timedelta) and (
                code := _choose_temporal_format(value, self._epoch)
            ):
                if self._styles.get_number_format(style) == GENERAL:
                    style = self._styles.derive_style(style, self._styles.register_format(code))
                value = to_excel(value, self._epoch)
        start = f'<{prefix}c r="{reference}" s="{style}"' if style else f'<{prefix}c r="{reference}"'
        if type(value) is not str:
            if is_missing(value):
                return f"{start}/>" if style else ""
            if isinstance(value, bool):
                return f'{start} t="b"><{prefix}v>{value:d}</{prefix}v></{prefix}c>'
            if _is_exact_number(value):
                return f"{start}><{prefix}v>{value}</{prefix}v></{prefix}c>"
            value = format_cell(value)
        if len(value) > MAX_CHARACTERS:
            raise build_format_error(
                f"{self._file_name}: cell {reference} would have over {MAX_CHARACTERS:,} characters"
            )
        text = f'<{prefix}t xml:space="preserve">{escape_text(value)}</{prefix}t>'
        return f'{start} t="inlineStr"><{prefix}is>{text}</{prefix}is></{prefix}c>'
