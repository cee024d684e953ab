import json
from pathlib import Path

import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from groundling import InputError, read
from groundling.data.reading import stream_rows

EXPECTED_ROWS = [
    {"before": ["a", "ż"], "text": "usuń a", "after": ["ż"], "id": "007"},
    {"before": [], "text": "NA", "after": None, "id": "1.10"},
]
HEADER = "before,text,after,id"
BODY = '"[""a"", ""ż""]",usuń a,"[""ż""]",007\n[],NA,,1.10\n'


def write_file(text, name="rows.csv"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.mark.parametrize(
    "text",
    [
        f"{HEADER}\n{BODY}",
        f"\ufeff{HEADER}\n{BODY}".replace("\n", "\r\n"),
        f"{HEADER}\n{BODY}".replace("\n", "\r"),
        f"BEFORE,Text ,After,id\n{BODY}",
        f"Moves, before and after\n\n{HEADER}\n,,,\n{BODY}\n\n",
        f"{HEADER}\n{BODY}".replace("\n", ",,\n"),
        f"{HEADER}\n{HEADER}\n{BODY}",
        'sep=;\nbefore;text;after;id\n"[""a"", ""ż""]";usuń a;"[""ż""]";007\n[];NA;;1.10',
        'before\ttext\tafter\tid\n["a", "ż"]\tusuń a\t["ż"]\t007\n[]\tNA\t\t1.10\n',
        'before, text, after, id\n"[""a"", ""ż""]", usuń a, "[""ż""]", 007\n[], NA, , 1.10\n',
    ],
)
def test_csv_variants_read_as_equal_rows(text):
    assert read(write_file(text)) == EXPECTED_ROWS


@pytest.mark.parametrize("name", ["rows.json", "rows.JSONL", "rows"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(EXPECTED_ROWS),
        json.dumps(EXPECTED_ROWS, indent=2),
        "\ufeff" + "\r\n\r\n".join(map(json.dumps, EXPECTED_ROWS)),
        "\n".join(map(json.dumps, EXPECTED_ROWS)).replace('"text"', '"Text"'),
    ],
)
def test_json_variants_read_as_equal_rows(text, name):
    assert read(write_file(text, name)) == EXPECTED_ROWS


def test_workbook_title_and_cover_sheet_are_skipped():
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    sheet = workbook.create_sheet("moves")
    for row in (
        ["Moves"],
        [],
        [None, "Before", "Text", "After", "id"],
        [None, '["a", "ż"]', "usuń a", '["ż"]', "007"],
    ):
        sheet.append(row)
    sheet.append([])
    sheet.append([None, "[]", "NA", None, "1.10"])
    workbook.save("rows.xlsx")
    rows = read("rows.xlsx")
    assert rows == EXPECTED_ROWS
    assert rows.notes == [
        "rows.xlsx: skipped rows 1 to 2, above the header",
        "rows.xlsx: skipped the sheet 'Sheet'",
    ]


def test_parquet_nested_columns_are_read():
    pq.write_table(pa.Table.from_pylist(EXPECTED_ROWS), "rows.parquet")
    assert read("rows.parquet") == EXPECTED_ROWS


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.Table.from_pylist])
def test_data_frames_stream_as_rows(create_frame):
    assert [row for row, _ in stream_rows(create_frame(EXPECTED_ROWS), "follow")] == EXPECTED_ROWS


def test_data_frame_from_csv_parses_like_the_file():
    frame = pd.read_csv(write_file(f"{HEADER}\n{BODY}"), dtype=str, keep_default_na=False, na_values=[""])
    assert [row for row, _ in stream_rows(frame, "follow")] == EXPECTED_ROWS


def test_states_that_do_not_look_like_json_stay_text():
    assert read(write_file("before,after\n007,true\nnull,1.10\n")) == [
        {"before": "007", "after": "true"},
        {"before": "null", "after": "1.10"},
    ]


def test_path_is_not_expanded_as_a_glob():
    write_file("before,after\nx,y\n", "run1.csv")
    assert read(write_file("before,after\na,b\n", "run[1].csv"))[0]["before"] == "a"


def test_non_utf8_file_requires_an_explicit_encoding():
    name = write_file("before,text\na,b\nc,żółte\n".encode("cp1250"))
    with pytest.raises(InputError, match=r"rows.csv, line 3: .*--encoding"):
        read(name)
    assert read(name, encoding="cp1250")[1]["text"] == "żółte"


def test_alias_preserves_a_column_with_the_schema_name():
    rows = read(write_file("before,Order,text\na,go,a remark\n"), columns={"text": "order"})
    assert rows[0]["text"] == "go"
    assert rows.sources[0].restore_names(rows[0]) == {"before": "a", "Order": "go", "text": "a remark"}


def test_rows_behave_like_a_list():
    rows = read(write_file(f"{HEADER}\n{BODY}"))
    assert (rows[-1], rows[:1], len(rows + rows), [1] + rows) == (
        EXPECTED_ROWS[1],
        EXPECTED_ROWS[:1],
        4,
        [1, *EXPECTED_ROWS],
    )
    for row in rows:
        row["text"] = "edited"
    assert [row["text"] for row, _ in stream_rows(rows, "follow")] == ["edited"] * 2


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("rows.csv", "", "no rows"),
        ("rows.csv", "before,text\n", "no rows"),
        ("rows.json", "[]", "no rows"),
        ("rows.csv", "befor,text\na,b\n", "line 1: there is no column 'before', but there is 'befor'"),
        ("rows.csv", "before,txet\na,b\n", "no column 'text', but there is 'txet'"),
        ("rows.csv", "x,y\na,b\n", "no column 'before' or 'state'.*--column"),
        ("rows.csv", "before,text,Text\na,b,c\n", "line 1: two columns are called 'text'"),
        ("rows.csv", 'before,text\n"a\nb",c\nd,e,f\n', "line 4: this row has 3 cells"),
        ("rows.csv", 'before,text\na,b\n"c,d\n', "line 3: unexpected end of data"),
        ("rows.csv", "before,text\n[1],b\n['x'],c\n", "line 3: column 'before' holds JSON"),
        ("rows.jsonl", '{"before": 1}\n\n{"before": \n{"before": 1}', "line 3: this row is not valid JSON"),
        ("rows.jsonl", '{"before": 1}\n{"before": 1, "aftr": 2}', "line 2: there is no column 'after'"),
        ("rows.jsonl", '{"before": 1, "before": 2}', "a key is repeated"),
        ("rows.jsonl", "[1, 2]", "is not a row"),
        ("rows.json", '[{"before": 1},\n{"before": 2}', "is truncated"),
        pytest.param("rows.jsonl", '{"before": ' + "[" * 100_000, "nested too deeply", id="deep"),
        ("rows.parquet", "PAR1", "not a complete Parquet file"),
        ("rows.xlsx", "before,text", "not a complete .xlsx"),
        ("rows.pdf", "before,text", "no known format"),
    ],
)
def test_invalid_file_error_has_location_cause_and_remedy(name, text, message):
    with pytest.raises(InputError, match=message) as error_info:
        read(write_file(text, name), job="follow")
    assert str(error_info.value).startswith(name)
    assert "; " in str(error_info.value)
    assert "\n" not in str(error_info.value)
