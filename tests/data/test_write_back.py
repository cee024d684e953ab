"""Columns outside a job's schema round-trip in value and type, in the input's format and in any other."""

import base64
import csv
import gzip
import io
import json
import pickle
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import run_python
from hypothesis import given
from hypothesis import strategies as st

from groundling import InputError, Matcher, read, write

pytestmark = pytest.mark.usefixtures("working_directory")

TEXTS = ["open it", "shut it", "open it"]
LABELS = ["o", "s", None]
EXPECTED_LABELS = ["o", "s", "o"]
cell_texts = st.lists(st.sampled_from([*"'\"\r\n,;\t <&ż", "007", "1.10", "NA", "true"]), max_size=4).map(
    "".join
)
non_formula_texts = cell_texts.filter(
    lambda text: not text.lstrip("'").startswith(("\t", "\r"))
) | st.sampled_from(["-1.234,56", "+44 (20) 7946-0958", "-3.2 N", "-5%", "-1e-05"])


def generate_columns(*strategies):
    return st.lists(
        st.one_of(*(st.lists(strategy, min_size=3, max_size=3) for strategy in strategies)),
        min_size=1,
        max_size=3,
    )


@pytest.fixture(scope="module")
def matcher():
    return Matcher(encoder="words").fit(
        [{"text": "open it", "label": "o"}, {"text": "shut it", "label": "s"}]
    )


def fill_file(matcher, path, output_path, **options):
    write(matcher.predict(read(path, **options)), output_path, force=True)


@given(
    generate_columns(non_formula_texts),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(
        [
            ("utf-8", "utf-8", ""),
            ("utf-8", "utf-8", "\ufeff"),
            ("cp1250", "cp1250", ""),
            ("utf-16", "utf-16-be", "\ufeff"),
        ]
    ),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_csv_preserves_every_byte_except_predictions(
    matcher, columns, separator, line_end, encodings, quoting
):
    def format_record(cells):
        csv.writer(buffer := io.StringIO(), delimiter=separator, quoting=quoting).writerow(cells)
        return buffer.getvalue().removesuffix("\r\n")

    encoding, codec, mark = encodings
    names = ["Label", *(f"extra {index}" for index in range(len(columns))), "text"]
    records = [*map(format_record, [names, *zip(LABELS, *columns, TEXTS, strict=True)])]
    Path("in.csv").write_bytes((mark + line_end.join(["A title", "", *records, ""])).encode(codec))
    fill_file(matcher, "in.csv", "out.csv", encoding=encoding)
    confidence = str(matcher.predict([{"text": "open it"}])[0]["confidence"])
    added = ["best;confidence;filled;written", ";;false;", ";;false;", f"o;{confidence};true;o"]
    records[3] = "o" + records[3].removeprefix('""')
    lines = [
        record + f";{cells}".replace(";", separator) for record, cells in zip(records, added, strict=True)
    ]
    expected = mark + line_end.join(["A title", "", *lines, ""])
    actual = Path("out.csv").read_bytes().decode(codec)
    assert actual.replace(confidence.replace(".", ","), confidence) == expected


@given(
    generate_columns(
        st.none() | cell_texts.filter(lambda text: text and "\r" not in text),
        st.integers(-(10**14), 10**14) | st.floats(-1e9, 1e9) | st.booleans(),
        st.datetimes(datetime(1901, 1, 1), datetime(9000, 1, 1)) | st.times(),
        st.timedeltas(timedelta(), timedelta(days=99)),
        st.sampled_from(["=1+1", "#N/A"]),
    )
)
def test_workbook_preserves_every_cell_except_predictions(matcher, columns):
    def read_cells(path):
        rows = openpyxl.load_workbook(path).active.iter_rows(min_col=2, max_col=len(columns) + 2)
        return [(cell.value, cell.data_type, cell.number_format) for row in rows for cell in row]

    workbook = openpyxl.Workbook()
    workbook.active.append(["label", *(f"extra {index}" for index in range(len(columns))), "text"])
    for row in zip(LABELS, *columns, TEXTS, strict=True):
        workbook.active.append(row)
    workbook.save("in.xlsx")
    fill_file(matcher, "in.xlsx", "out.xlsx")
    assert read_cells("out.xlsx") == read_cells("in.xlsx")
    assert [row["label"] for row in read("out.xlsx")] == EXPECTED_LABELS


def generate_typed_arrays(values, *data_types):
    cells = st.lists(st.none() | values, min_size=3, max_size=3)
    return st.builds(pa.array, cells, st.sampled_from(data_types))


arrow_arrays = st.one_of(
    generate_typed_arrays(st.integers(0, 2**64 - 1), pa.uint64(), pa.decimal128(30, 5)),
    generate_typed_arrays(
        st.integers(0, 2**62), pa.timestamp("ns"), pa.timestamp("ns", "UTC"), pa.duration("ns")
    ),
    generate_typed_arrays(st.integers(0, 127), pa.int8(), pa.date32(), pa.time64("ns"), pa.float16()),
    generate_typed_arrays(st.floats(width=32), pa.float32(), pa.float64()),
    generate_typed_arrays(st.binary(max_size=3), pa.binary()),
    generate_typed_arrays(
        cell_texts, pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())
    ),
    generate_typed_arrays(
        st.lists(st.integers(0, 9), max_size=2), pa.list_(pa.int16()), pa.list_(pa.time64("ns"))
    ),
    generate_typed_arrays(st.just([("k", 1), ("k", 2)]), pa.map_(pa.string(), pa.int32())),
)


@given(
    st.lists(arrow_arrays, min_size=1, max_size=3),
    st.sampled_from(
        [pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())]
    ),
)
def test_parquet_keeps_every_type_and_its_metadata(matcher, arrays, label_type):
    extra_fields = [
        pa.field(f"extra {index}", array.type, metadata={"unit": "N"}) for index, array in enumerate(arrays)
    ]
    schema = pa.schema([("Label", label_type), ("text", pa.string()), *extra_fields], {"source": "lab"})
    pq.write_table(
        pa.table([pa.array(LABELS, label_type), TEXTS, *arrays], schema=schema),
        "in.parquet",
        compression="zstd",
    )
    fill_file(matcher, "in.parquet", "out.parquet")
    before = pq.read_table("in.parquet")
    after = pq.read_table("out.parquet").select(before.column_names)
    assert after.schema.equals(before.schema, check_metadata=True)
    assert after.drop_columns("Label").to_string(preview_cols=9) == before.drop_columns("Label").to_string(
        preview_cols=9
    )
    assert after["Label"].to_pylist() == EXPECTED_LABELS
    assert pq.read_metadata("out.parquet").row_group(0).column(0).compression == "ZSTD"


json_numbers = st.integers(-(10**30), 10**30) | st.decimals(-(10**9), 10**9, places=20)


@pytest.mark.parametrize("suffix", ["jsonl", "json"])
@given(
    generate_columns(
        cell_texts.map(json.dumps), json_numbers.map(str), json_numbers.map('{{"a": [{}, null]}}'.format)
    )
)
def test_json_keeps_every_value(matcher, suffix, columns):
    lines = [
        json.dumps({"text": text, "label": label})[:-1]
        + "".join(f', "extra {index}": {cell}' for index, cell in enumerate(cells))
        + "}"
        for text, label, *cells in zip(TEXTS, LABELS, *columns, strict=True)
    ]
    Path(f"in.{suffix}").write_text("\n".join(lines) if suffix == "jsonl" else f"[{','.join(lines)}]")
    fill_file(matcher, f"in.{suffix}", f"out.{suffix}")
    text = Path(f"out.{suffix}").read_text(encoding="utf-8")
    actual_rows = json.loads(
        text if suffix == "json" else f"[{','.join(text.splitlines())}]", parse_float=Decimal
    )
    for actual, line, label in zip(actual_rows, lines, EXPECTED_LABELS, strict=True):
        assert actual | json.loads(line, parse_float=Decimal) | {"label": label} == actual


EXACT_TABLE = pa.table(
    {
        "id": pa.array([2**64 - 1], pa.uint64()),
        "price": pa.array([Decimal("12345678901234567890.12345")]),
        "at": pa.array([1_700_000_000_123_456_789], pa.timestamp("ns")),
        "clock": pa.array([123_456_789], pa.time64("ns")),
        "blob": [b"\x00\xff"],
        "ratio": [0.1 + 0.2],
        "limit": [float("inf")],
        "nested": [[Decimal("0.12345678901234567890123")]],
    }
)
EXACT_TEXTS = [
    str(2**64 - 1),
    "12345678901234567890.12345",
    "22:13:20.123456789",
    "00:00:00.123456789",
    base64.b64encode(b"\x00\xff").decode(),
    "0.30000000000000004",
    "0.12345678901234567890123",
]
CONVERT_WITHOUT_PANDAS = """
import sys
class Blocker:
    def find_spec(self, name, *_):
        if name == "pandas":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Blocker())
import groundling
groundling.write(groundling.read("in.parquet"), "out.jsonl")
"""


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "xlsx"])
def test_format_conversion_is_lossless(suffix):
    pq.write_table(EXACT_TABLE, "in.parquet")
    write(read("in.parquet"), f"out.{suffix}")
    text = (
        str([*openpyxl.load_workbook("out.xlsx").active.values])
        if suffix == "xlsx"
        else Path(f"out.{suffix}").read_text()
    )
    assert [expected for expected in EXACT_TEXTS if expected not in text] == []
    assert float(read(f"out.{suffix}")[0]["limit"]) == float("inf")


def test_nanoseconds_need_no_pandas():
    pq.write_table(EXACT_TABLE, "in.parquet")
    run_python(CONVERT_WITHOUT_PANDAS)
    assert read("out.jsonl")[0]["at"] == "2023-11-14 22:13:20.123456789"


def test_concatenated_parquet_files_preserve_their_types():
    pq.write_table(EXACT_TABLE, "in.parquet")
    write(read("in.parquet", "in.parquet"), "out.parquet")
    assert pq.read_table("out.parquet") == pq.read_table(["in.parquet"] * 2)


def test_parquet_types_are_preserved_when_combined_with_another_format():
    pq.write_table(expected := EXACT_TABLE.drop_columns("clock"), "in.parquet")
    Path("in.jsonl").write_text('{"id": 1}')
    write(read("in.parquet", "in.jsonl"), "out.parquet")
    assert pq.read_table("out.parquet")[:1] == expected


def test_parquet_files_with_incompatible_types_are_combined(matcher):
    pq.write_table(pa.table({"text": ["open it"], "id": [1]}), "first.parquet")
    pq.write_table(pa.table({"text": ["shut it"], "id": ["b"]}), "second.parquet")
    write(matcher.predict(read("first.parquet", "second.parquet")), "out.parquet")
    assert [(row["label"], row["id"]) for row in read("out.parquet")] == [("o", 1), ("s", "b")]


@pytest.mark.parametrize("suffix", ["jsonl", "tsv", "parquet", "xlsx"])
def test_any_format_can_be_compressed(matcher, suffix):
    write([{"text": "open it"}], f"in.{suffix}.gz")
    fill_file(matcher, f"in.{suffix}.gz", f"out.{suffix}.gz")
    assert read(f"out.{suffix}.gz")[0]["label"] == "o"


@pytest.mark.parametrize("data_type", ["Int64", "float64", "object"])
def test_empty_prediction_column_takes_the_type_of_the_predictions(matcher, data_type):
    pd.DataFrame({"text": TEXTS, "label": pd.Series([None] * 3, dtype=data_type)}, index=[*"xyz"]).to_parquet(
        "in.parquet"
    )
    fill_file(matcher, "in.parquet", "out.parquet")
    assert pd.read_parquet("out.parquet")["label"].to_dict() == dict(zip("xyz", EXPECTED_LABELS, strict=True))


def test_short_rows_a_separator_line_and_gzip_are_read_and_kept(matcher):
    Path("in.csv.gz").write_bytes(gzip.compress(b"sep=|\ntext|label|own\nopen it\nshut it|s|=1+1"))
    assert "short rows, whose last cells were read as blank: 1, from line 3" in read("in.csv.gz").notes[1]
    fill_file(matcher, "in.csv.gz", "out.csv.gz")
    lines = gzip.decompress(Path("out.csv.gz").read_bytes()).decode().split("\n")
    assert (lines[0], lines[2][:13], lines[3]) == ("sep=|", "open it|o||o|", "shut it|s|'=1+1|||false|")


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_reordered_rows_and_deleted_columns_are_written_as_edited(matcher, suffix):
    write([{"text": text, "secret": "s3"} for text in ("open it", "shut it")], f"in.{suffix}")
    reordered, trimmed = (matcher.predict(read(f"in.{suffix}")) for _ in range(2))
    reordered.reverse()
    for row in trimmed:
        del row["secret"]
    for rows in (reordered, trimmed):
        write(rows, f"out.{suffix}", force=True)
        assert read(f"out.{suffix}") == rows == pickle.loads(pickle.dumps(rows))


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
@pytest.mark.parametrize("prediction", ["plain", "[bracketed", " ", ["a"]])
def test_states_become_json_if_a_prediction_cannot_round_trip_as_text(suffix, prediction):
    expected = [{"before": "a", "after": "b"}, {"before": "007", "after": None}]
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(expected), "in.parquet")
    else:
        write(expected, f"in.{suffix}")
    rows = read(f"in.{suffix}")
    rows[1]["after"] = expected[1]["after"] = prediction
    write(rows, f"out.{suffix}")
    assert read(f"out.{suffix}") == expected


def test_unencodable_prediction_raises():
    Path("in.csv").write_bytes(b"text,label\ncaf\xe9,\n")
    rows = read("in.csv", encoding="cp1252")
    rows[0]["label"] = "żółw"
    with pytest.raises(InputError, match=r"cp1252, cannot hold 'ż'; write \.jsonl"):
        write(rows, "out.csv")
