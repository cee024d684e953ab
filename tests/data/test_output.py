import csv
from datetime import datetime
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow.parquet as pq
import pytest
from helpers import states
from hypothesis import given
from hypothesis import strategies as st

from groundling import InputError, read, write
from groundling.data.safe_writes import check_output
from groundling.follow.state.values import to_symbol

pytestmark = pytest.mark.usefixtures("working_directory")

FORMATS = ["jsonl", "json", "csv", "tsv", "parquet", "xlsx"]
special_texts = st.lists(
    st.sampled_from([*"'\"=+-@\t\r\n,; [\\ż\x01", "007", "null", "_x0041_"]), min_size=1, max_size=4
).map("".join)


@pytest.mark.parametrize("extension", FORMATS)
@given(
    st.lists(
        st.fixed_dictionaries(
            {"before": states | special_texts, "text": special_texts.filter(str.strip), "own": special_texts}
        ),
        max_size=3,
    ),
    special_texts,
)
def test_rows_round_trip(extension, rows, last_state):
    rows = [*rows, {"before": last_state, "text": "x", "own": "y"}]
    write(rows, f"rows.{extension}", force=True)
    assert to_symbol(list(read(f"rows.{extension}"))) == to_symbol(rows)


@pytest.mark.parametrize("extension", FORMATS)
def test_added_columns_keep_their_types(extension):
    row = {
        "before": "a",
        "confidence": 0.25,
        "alternatives": [{"after": [1]}, {"after": "b"}],
        "filled": True,
    }
    write([row], f"rows.{extension}")
    assert read(f"rows.{extension}") == [row]


@pytest.mark.parametrize("extension", ["jsonl", "parquet", "xlsx"])
def test_scalar_states_round_trip_as_numbers(extension):
    write([{"before": 0, "after": 4.5}], f"rows.{extension}")
    assert read(f"rows.{extension}") == [{"before": 0, "after": 4.5}]


def test_scalar_states_raise_in_csv():
    with pytest.raises(InputError, match="would read back as text"):
        write([{"before": 3, "after": 4}], "rows.csv")
    assert not list(Path().iterdir())


def test_columns_are_the_union_of_keys_and_extra_state_column_stays_text():
    write([{"before": [1], "state": "TX"}, {"before": [2], "late": 5}], "rows.csv")
    assert Path("rows.csv").read_text().split() == ["before,state,late", "[1],TX,", "[2],,5"]


def test_text_never_becomes_a_formula():
    rows = [{"before": "a", "=own": text} for text in ("=1+1", "-5", "'@x")]
    write(rows, "rows.csv")
    write(rows, "rows.xlsx")
    with Path("rows.csv").open() as file:
        assert [cells[1] for cells in csv.reader(file)] == ["'=own", "'=1+1", "-5", "''@x"]
    assert {cell.data_type for cell in openpyxl.load_workbook("rows.xlsx").active["B"]} == {"s"}


def test_parquet_preserves_the_types_of_extra_columns():
    row = {"before": "a", "when": datetime(2020, 1, 2), "pose": [0.5, 1.0]}
    write([row], "rows.parquet")
    assert pq.read_table("rows.parquet").to_pylist() == [row | {"before": '"a"'}]


def test_replacing_a_file_requires_force_and_is_atomic():
    def generate_interrupted_rows():
        yield {"before": "b"}
        raise KeyboardInterrupt

    write([{"before": "a"}], "rows.jsonl")
    with pytest.raises(InputError, match="--force"):
        write([{"before": "b"}], "rows.jsonl")
    with pytest.raises(KeyboardInterrupt):
        write(generate_interrupted_rows(), "rows.jsonl", force=True)
    assert read("rows.jsonl") == [{"before": "a"}]
    assert [path.name for path in Path().iterdir()] == ["rows.jsonl"]


def test_input_is_protected_through_links():
    Path("input.csv").touch()
    Path("soft.csv").symlink_to("input.csv")
    Path("hard.csv").hardlink_to("input.csv")
    for name in ("input.csv", "soft.csv", "hard.csv", "model/rows.csv"):
        with pytest.raises(InputError, match="which this run uses"):
            check_output(Path(name), True, [Path("input.csv"), Path("model")])


def test_matrices_are_stored_in_parquet_as_numbers(tmp_path):
    steps = [np.arange(count * 2, dtype=np.float32).reshape(-1, 2) for count in (3, 1)]
    write(
        [{"episode": str(index), "steps": matrix} for index, matrix in enumerate(steps)],
        tmp_path / "a.parquet",
    )
    assert "fixed_size_list" in str(pq.read_schema(tmp_path / "a.parquet").field("steps").type)
    assert [row["steps"] for row in read(tmp_path / "a.parquet")] == [matrix.tolist() for matrix in steps]
