import math
import re
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from groundling import InputError, read, write
from groundling.data.episodes.step_tables import StepTable
from groundling.data.number_parsing import is_mostly_numeric, parse_number_cells, parse_numbers
from groundling.data.prior_table import load_prior_rows
from groundling.data.read_options import DecimalHints
from groundling.rescore.score_table import read_score_table
from groundling.translate.log_validation import read_logs

pytestmark = pytest.mark.usefixtures("working_directory")

NO_HINTS = DecimalHints(default_mark=None)


def parse_cells(cells, hints=NO_HINTS):
    return parse_number_cells(cells, "x", hints, "row {}".format)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,197.3", "12", "1,000,000"], [1197.3, 12, 1e6]),
        (["1.197,3", "12", "1.000"], [1197.3, 12, 1000]),
        (["1 197,3", "1\u00a0000", "2\u202f000"], [1197.3, 1000, 2000]),
        (["1'197.3", "1’000"], [1197.3, 1000]),
        (["12,34,567", "1,000"], [1234567, 1000]),
        (["0,125", "1,250"], [0.125, 1.25]),
        (["1.250", "1250.500"], [1.25, 1250.5]),
        (["50%", "12.5 %", "0"], [0.5, 0.125, 0]),
        (["1197.3 N", "-3N", "0"], [1197.3, -3, 0]),
        (["9,81 m/s²", "1 m/s²"], [9.81, 1]),
        (["$1,200.50", "-$3", "($4)"], [1200.5, -3, -4]),
        (["1,5-", "2,5"], [-1.5, 2.5]),
        (["\N{MINUS SIGN}1,5e3", "+2", " ,5 "], [-1500, 2, 0.5]),
        (["1", "n/a", "#N/A", "-", " ", None, "NULL"], [1, *[None] * 6]),
        (["TRUE", "false", "-inf"], [1, 0, -math.inf]),
        ([1.373, "2,5", None, 4], [1.373, 2.5, None, 4]),
    ],
)
def test_marks_and_units_are_inferred_per_column(cells, expected):
    assert is_mostly_numeric(cells)
    assert parse_cells(cells) == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["697", "1.373"], "row 1: column 'x' has '1.373', whose mark"),
        (["1,373", "1.373"], "row 0: column 'x' has '1,373', whose mark"),
        (["1.5", "2.5", "3,5"], "row 2: column 'x' has '.' as its decimal mark, but also has '3,5'"),
        (["5 kg", "6 kg", "300 g"], "row 2: column 'x' holds numbers in 'kg', but has '300 g'"),
        (["5%", "6%", "30"], "row 2: column 'x' holds numbers in '%', but has '30'"),
        (["5%", "6%", 30], "row 2: column 'x' holds numbers in '%', but has 30.0"),
        (["1300", "1.3k", "900"], "row 1: column 'x' holds numbers with no unit, but has '1.3k'"),
        (["1", "2", "oops"], "row 2: column 'x' holds numbers, but has 'oops'"),
        (["1", "2", "1,2,3"], "row 2: column 'x' holds numbers, but has '1,2,3'"),
    ],
)
def test_invalid_cell_in_a_mostly_numeric_column_raises(cells, message):
    assert is_mostly_numeric(cells)
    with pytest.raises(InputError, match=re.escape(message)):
        parse_cells(cells)


@pytest.mark.parametrize(
    "cells",
    [["01.02.2024", "02.02.2024"], ["12:30", "12:31"], ["1 reach", "2 grasp"], ["3a", "4b"], ["n/a"], []],
)
def test_dates_times_and_labels_are_not_numbers(cells):
    assert not is_mostly_numeric(cells)


@pytest.mark.parametrize(
    ("cells", "hints", "expected"),
    [
        (["697", "1.373"], DecimalHints(",", "."), [697, 1373]),
        (["697", "1.373"], DecimalHints(".", ","), [697, 1.373]),
        (["1.5", "1.373"], DecimalHints(","), [1.5, 1.373]),
        (["2.125", "1.373"], DecimalHints(), [2.125, 1.373]),
        (["2,125", "1,373"], DecimalHints(None, ","), [2.125, 1.373]),
        (["697", "1.373"], DecimalHints(None, ",", lambda: [["20,5"], ["a.b"]]), [697, 1373]),
        (["2.125", "1.373"], DecimalHints(None, None, lambda: [["20.5"]]), [2.125, 1.373]),
        (["697", "1.373"], DecimalHints(), None),
        (["697", "1.373"], DecimalHints(None, ",", lambda: [["1.2"]]), None),
        (["2.125", "1.373"], DecimalHints(None, ".", lambda: [["1,2"]]), None),
    ],
)
def test_ambiguous_mark_is_resolved_by_the_option_or_other_columns(cells, hints, expected):
    if expected is None:
        with pytest.raises(InputError, match="--decimal"):
            parse_cells(cells, hints)
    else:
        assert parse_cells(cells, hints) == expected


@given(
    st.lists(st.integers(-(10**10), 10**10), min_size=1, max_size=6),
    st.integers(0, 4),
    st.sampled_from([".,", ",.", ", ", ".'", ".", ","]),
    st.sampled_from(["", " N", "€"]),
    st.booleans(),
)
def test_formatted_column_parses_exactly_or_raises(integers, decimal_count, marks, unit, is_arrow):
    values = [integer / 10**decimal_count for integer in integers]
    marks_table = str.maketrans({".": marks[0], ",": marks[1:]})
    cells = [f"{value:,.{decimal_count}f}".translate(marks_table) + unit for value in values]
    column = pa.chunked_array([cells]) if is_arrow else cells
    assert parse_numbers(column, "x", DecimalHints(marks[0]), str).values.tolist() == values
    try:
        actual = parse_cells(column)
    except InputError as error:
        assert "--decimal" in str(error) and decimal_count in (0, 3)
    else:
        assert actual == values


def read_text(text, name="rows.csv", **options):
    Path(name).write_text(text, encoding="utf-8")
    return read(name, **options)


@pytest.mark.parametrize(
    "cells", [["1.197,5", "n/a", "3"], ["1,197.5 N", "-", "3 N"], ["119750%", "", "300%"]]
)
def test_segment_reads_a_formatted_signal(cells):
    [source] = read_text("episode;force\n" + "".join(f"a;{cell}\n" for cell in cells)).sources
    [episode] = StepTable.from_source(source, ()).episodes
    assert episode.steps.numbers.ravel() == pytest.approx([1197.5, math.nan, 3], nan_ok=True)


def test_ambiguous_signal_raises_unless_resolved_or_excluded():
    text = "episode;force;x\na;697;1\na;1.373;2\n"
    with pytest.raises(InputError, match=r"line 3: column 'force' .* --decimal"):
        StepTable.from_source(read_text(text).sources[0], ())
    [episode] = StepTable.from_source(read_text(text, decimal=",").sources[0], ()).episodes
    assert episode.steps.numbers.tolist() == [[697, 1], [1373, 2]]
    assert StepTable.from_source(read_text(text).sources[0], ["x"]).episodes[0].steps.channels == ["x"]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "xlsx"])
def test_format_conversion_preserves_parsed_numbers(suffix):
    write(read_text("episode;force;x\na;13.562;2,9\na;14.000;3,1\n"), f"out.{suffix}")
    [episode] = StepTable.from_source(read(f"out.{suffix}").sources[0], ()).episodes
    assert episode.steps.numbers[:, 0].tolist() == [13562, 14000]


def test_time_column_is_scaled_by_its_unit():
    [source] = read_text("episode,time,x\na,0 ms,1\na,100 ms,2\n").sources
    assert StepTable.from_source(source, ()).episodes[0].fps == pytest.approx(10)


def test_rescore_reads_percentages_and_decimal_commas():
    [source] = read_text("context;p_a;p_b\nx;25 %;0,75\n", job="rescore").sources
    assert [*map(math.exp, read_score_table(source, "p_*", False).scores[0])] == pytest.approx([0.25, 0.75])
    prior = load_prior_rows(read_text("context;label;probability\nx;a;12,5%\nx;b;0,5\n", job="prior"))
    assert [row["probability"] for row in prior] == [0.125, 0.5]


@pytest.mark.parametrize(
    ("situations", "expected"),
    [
        (['{"t": 27.5}', '{"t": "n/a"}', '{"t": "3"}'], [{"t": 27.5}, {"t": None}, {"t": 3}]),
        (["0,5 1", "2 1,25", "3 4"], [[0.5, 1], [2, 1.25], [3, 4]]),
        (["1.200,5", "3", "4"], [1200.5, 3, 4]),
        (["120 230 130", "130 130 130", "230 20 20"], ["120 230 130", "130 130 130", "230 20 20"]),
        (["2", "10", "K"], ["2", "10", "K"]),
    ],
)
def test_translate_reads_the_numbers_in_situations(situations, expected):
    rows = read_text(
        "situation\ttext\n" + "".join(f"{situation}\thot\n" for situation in situations), "rows.tsv"
    )
    actual = read_logs(rows, [])[0]["text"].situations
    assert (actual if isinstance(actual, list) else actual.tolist()) == expected
