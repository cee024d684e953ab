from datetime import datetime, time, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from groundling.data.formats.workbook.number_formats import format_value, parse_display_text

TIMESTAMP = datetime(2024, 3, 5, 14, 7, 9)
CASES = [
    (2139, "00000", "02139"),
    (5551234567, r"[<=9999999]###\-####;\(###\)\ ###\-####", "(555) 123-4567"),
    (1234567, r"[<=9999999]###\-####;\(###\)\ ###\-####", "123-4567"),
    (0.1 + 0.2, "General", "0.3"),
    (2.675, "0.00", "2.68"),
    (-0.001, '0.00" m2"', "0.00 m2"),
    (0.5, "#.##", ".5"),
    (-1234.5, "#,##0.00", "-1,234.50"),
    (-1234.5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "($1,234.50)"),
    (1234.5, "#,##0.00\\ [$€-407]", "1,234.50 €"),
    (0, '#,##0;-#,##0;"-"', "-"),
    (0.256, "0.0%", "25.6%"),
    (12345678, '0.0,,"M"', "12.3M"),
    (99999, "0.00E+00", "1.00E+05"),
    (0.00012345, "##0.0E+0", "123.5E-6"),
    (1.75, "# ?/?", "1 3/4"),
    (7, 'General" kg"', "7 kg"),
    (TIMESTAMP, "dd/mm/yyyy", "05/03/2024"),
    (TIMESTAMP, "[$-409]dddd, mmmm d, yyyy;@", "Tuesday, March 5, 2024"),
    (TIMESTAMP, "d-mmm-yy h:mm AM/PM", "5-Mar-24 2:07 PM"),
    (TIMESTAMP, "DD.MM.YYYY HH:MM:SS", "05.03.2024 14:07:09"),
    (time(0, 4, 6, 500_000), "mm:ss.0", "04:06.5"),
    (timedelta(days=1, minutes=362), "[hh]:mm:ss", "30:02:00"),
    (timedelta(minutes=62, seconds=3), "[mm]:ss", "62:03"),
]


@pytest.mark.parametrize(("value", "number_format", "expected"), CASES)
def test_format_value_matches_spreadsheet_display(value, number_format, expected):
    assert format_value(value, number_format) == expected


@given(
    st.integers(-(10**12), 10**12), st.sampled_from(["General", "#,##0.00", '0.00" m2"', "0%", "0.00;(0.00)"])
)
def test_formatted_number_round_trips(hundredths, number_format):
    value = hundredths / 100
    assert parse_display_text(format_value(value, number_format), number_format) == value


@given(
    st.datetimes(datetime(1930, 1, 1), datetime(2029, 12, 31)),
    st.sampled_from(["yyyy-mm-dd hh:mm", "ddd d mmm yy h:mm AM/PM", "m/d/yyyy h:mm:ss"]),
)
def test_formatted_date_round_trips(timestamp, number_format):
    timestamp = timestamp.replace(second=0, microsecond=0)
    assert parse_display_text(format_value(timestamp, number_format), number_format) == timestamp


@pytest.mark.parametrize(
    ("text", "number_format"),
    [
        ("007", "General"),
        ("1.10", "General"),
        ("US-1", "0"),
        ("2024-02-30", "yyyy-mm-dd"),
        ("5-Mar", "d-mmm"),
    ],
)
def test_text_that_no_value_formats_to_is_not_parsed(text, number_format):
    assert parse_display_text(text, number_format) is None


@given(
    st.text('0#?.,%E+-/;"\\_*[]ymdhs@ <>=1', max_size=10), st.floats(allow_nan=False, allow_infinity=False)
)
def test_arbitrary_format_code_returns_text(number_format, value):
    assert isinstance(format_value(value, number_format), str)
    assert isinstance(format_value(TIMESTAMP, number_format), str)
