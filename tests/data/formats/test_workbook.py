import re
from datetime import date, datetime
from zipfile import ZipFile

import openpyxl
import pytest
from openpyxl.chart import BarChart, Reference
from openpyxl.styles import Font
from openpyxl.workbook.defined_name import DefinedName
from openpyxl.worksheet.table import Table

from groundling import InputError, Synthesizer, read, write

pytestmark = pytest.mark.usefixtures("working_directory")

SHEET_PART = "xl/worksheets/sheet1.xml"
NAMES = [["input", "output"], ["Ada Lovelace", "Lovelace"], ["Emile Borel", "Borel"], ["Alan Turing", None]]


def create_workbook(rows, formats=(), merged_ranges=()):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for reference, number_format in dict(formats).items():
        for [cell] in workbook.active[reference]:
            cell.number_format = number_format
    for reference in merged_ranges:
        workbook.active.merge_cells(reference)
    workbook.save("in.xlsx")
    return workbook


def read_parts(path):
    with ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def edit_parts(path, edits):
    parts = read_parts(path)
    parts |= {name: edit(parts.get(name, b"").decode()).encode() for name, edit in edits.items()}
    with ZipFile(path, "w") as archive:
        for name, data in parts.items():
            archive.writestr(name, data)


def fill_workbook(path="in.xlsx", output_path="out.xlsx"):
    rows = read(path, job="synthesize")
    write(Synthesizer().fit(rows).predict(rows), output_path)
    return openpyxl.load_workbook(output_path).active


def write_labels(labels):
    rows = read("in.xlsx")
    for row, label in zip(rows, labels, strict=True):
        row["label"] = label
    write(rows, "out.xlsx", force=True)
    return openpyxl.load_workbook("out.xlsx").active


@pytest.mark.parametrize(
    ("state", "active_index", "expected"),
    [("hidden", 0, "new"), ("visible", 1, "new"), ("visible", 0, "old")],
)
def test_read_selects_a_visible_sheet_preferring_the_active_one(state, active_index, expected):
    workbook = create_workbook([["text"], ["old"]])
    for row in (["text"], ["new"]):
        (workbook["second"] if "second" in workbook else workbook.create_sheet("second")).append(row)
    workbook.active = active_index
    workbook.worksheets[0].sheet_state = state
    workbook.save("in.xlsx")
    assert read("in.xlsx") == [{"text": expected}]


def test_merged_cells_share_their_value_and_headings_are_skipped():
    rows = [["text", "label"], [None, None], ["Doors"], ["open it", "open"], ["unlatch it"], ["shut it"]]
    create_workbook(rows, merged_ranges=["A1:A2", "B1:B2", "A3:B3", "B4:B5"])
    actual = read("in.xlsx")
    assert [row["label"] for row in actual] == ["open", "open", None]
    assert actual.notes == ["in.xlsx: skipped row 3, which is merged across the table"]


@pytest.mark.parametrize(("labels", "expected_ranges"), [("aab", {"B2:B3"}), ("abb", set())])
def test_merged_cells_are_split_only_for_different_predictions(labels, expected_ranges, caplog):
    create_workbook([["text", "label"], ["x"], ["y"], ["z"]], merged_ranges=["B2:B3"])
    assert {*map(str, write_labels(labels).merged_cells.ranges)} == expected_ranges
    assert [row["label"] for row in read("out.xlsx")] == [*labels]
    assert ("will be split: B2:B3" in caplog.text) == (not expected_ranges)


@pytest.mark.parametrize("input_name", ["input", "zip"])
@pytest.mark.parametrize(
    ("values", "number_format", "texts"),
    [
        ([10001, 94305, 2139], "00000", ["10001", "94305", "02139"]),
        ([0.25, 0.5, 0.123], "0%", ["25%", "50%", "12%"]),
        (
            [date(2024, 3, 5), date(2023, 11, 17), date(2022, 1, 9)],
            "dd.mm.yy",
            ["05.03.24", "17.11.23", "09.01.22"],
        ),
    ],
)
def test_job_reads_the_displayed_text(input_name, values, number_format, texts):
    outputs = [f"US-{texts[0]}", f"US-{texts[1]}", None]
    create_workbook([[input_name, "output"], *zip(values, outputs, strict=True)], {"A2:A4": number_format})
    assert fill_workbook()["B4"].value == f"US-{texts[2]}"


def test_conversion_restores_digits_that_the_display_rounds():
    create_workbook([["text", "zip"], [3.14159, 2139], [2.5, 10001]], {"A2:A3": "0.00", "B2:B3": "00000"})
    write(read("in.xlsx"), "out.jsonl")
    assert read("out.jsonl") == [{"text": 3.14159, "zip": "02139"}, {"text": "2.50", "zip": "10001"}]


@pytest.mark.parametrize(
    ("inputs", "outputs", "number_format"),
    [
        (
            ["a 2024-03-05", "bc 2023-11-17", "d 2022-01-09"],
            [datetime(2024, 3, 5), datetime(2023, 11, 17), datetime(2022, 1, 9)],
            "dd/mm/yyyy",
        ),
        (["a 17", "bc 9", "d 112"], [17, 9, 112], "General"),
        (["a 17.50", "bc 9.25", "d 112.10"], [17.5, 9.25, 112.1], "0.00"),
        (["a 17", "bc 9", "d 112"], ["17", "9", "112"], "General"),
    ],
)
def test_filled_cell_has_the_type_and_format_of_the_examples(inputs, outputs, number_format):
    workbook = create_workbook(
        [["input", "output"], *zip(inputs, [*outputs[:2], None], strict=True)], {"B2:B3": number_format}
    )
    workbook.active["B4"].font = Font(bold=True)
    workbook.save("in.xlsx")
    cell = fill_workbook()["B4"]
    assert (cell.value, cell.number_format, cell.font.bold) == (outputs[2], number_format, True)
    assert Synthesizer().fit(read("out.xlsx")).learned == 2
    cell.number_format = "d mmm yyyy" if cell.is_date else "#,##0.000"
    cell.parent.parent.save("reformatted.xlsx")
    assert Synthesizer().fit(read("reformatted.xlsx")).learned == 2


def test_every_other_part_is_copied_and_formulas_keep_their_values():
    workbook = create_workbook([[*row, "total" if index == 0 else "=1+1"] for index, row in enumerate(NAMES)])
    chart = BarChart()
    chart.add_data(Reference(workbook.active, 3, 2, 3, 4))
    workbook.create_sheet("Budget").add_chart(chart)
    workbook.active.add_table(Table(displayName="People", ref="A1:C4"))
    workbook.active.column_dimensions["A"].width = 33
    workbook.save("in.xlsx")
    edit_parts("in.xlsx", {SHEET_PART: lambda xml: re.sub(r"<v\s*/>|<v></v>", "<v>2</v>", xml)})
    sheet = fill_workbook()
    before, after = read_parts("in.xlsx"), read_parts("out.xlsx")
    assert before.keys() == after.keys()
    assert {name for name in before if before[name] != after[name]} <= {
        SHEET_PART,
        "xl/tables/table1.xml",
        "xl/workbook.xml",
    }
    assert (sheet["B4"].value, sheet["C4"].value, sheet.column_dimensions["A"].width) == (
        "Turing",
        "=1+1",
        33,
    )
    assert openpyxl.load_workbook("out.xlsx", data_only=True).active["C4"].value == 2
    assert sheet.parent.calculation.fullCalcOnLoad
    table = sheet.tables["People"]
    assert (table.ref, table.autoFilter.ref) == ("A1:I4", "A1:I4")
    assert table.column_names == [cell.value for cell in sheet[1]]


def test_uncomputed_formula_raises_only_in_a_required_column():
    create_workbook([["name", "output", "total"], *([*row, "=1+1"] for row in NAMES[1:])])
    assert [cell.value for cell in fill_workbook()[4][:3]] == ["Alan Turing", "Turing", "=1+1"]
    message = "in.xlsx, row 2: column '.*' has a formula with no stored value"
    with pytest.raises(InputError, match=message):
        Synthesizer(input_columns=["total"]).fit(read("in.xlsx"))
    with pytest.raises(InputError, match=message):
        Synthesizer().fit(read("in.xlsx", columns={"input": "total"}))


def test_prediction_replaces_a_blank_formula_and_preserves_shared_copies(caplog):
    create_workbook([["text", "label"], ["x", "=1"], ["y", "=2"]])
    cells = {
        "B2": '<f t="shared" ref="B2:B3" si="0">IF(A2="y","b","")</f><v></v>',
        "B3": '<f t="shared" si="0"/><v>b</v>',
    }
    edit_parts(
        "in.xlsx",
        {
            SHEET_PART: lambda xml: re.sub(
                r'<c r="(B[23])">.*?</c>',
                lambda match: f'<c r="{match[1]}" t="str">{cells[match[1]]}</c>',
                xml,
            )
        },
    )
    sheet = write_labels("ab")
    assert (sheet["B2"].value, sheet["B3"].value) == ("a", '=IF(A3="y","b","")')
    assert "will replace formulas that give no value: 1, from B2" in caplog.text


def test_sheet_with_namespace_prefixes_and_no_references_is_filled():
    create_workbook(NAMES)

    def rewrite_sheet(xml):
        xml = re.sub(r' r="\w+"', "", xml).replace("xmlns=", "xmlns:x=")
        return re.sub(r"<(/?)(?=[a-z])", r"<\1x:", xml)

    edit_parts("in.xlsx", {SHEET_PART: rewrite_sheet})
    assert [cell.value for cell in fill_workbook()["B"]] == ["output", "Lovelace", "Borel", "Turing"]


@pytest.mark.parametrize("suffix", ["xlsm", "xlsx"])
def test_macros_are_preserved_in_xlsm_and_their_loss_is_reported(suffix, caplog, working_directory):
    create_workbook(NAMES)
    relationship_type = "http://schemas.microsoft.com/office/2006/relationships/vbaProject"
    relationship = f'<Relationship Id="m" Type="{relationship_type}" Target="vbaProject.bin"/>'
    edit_parts(
        "in.xlsx",
        {
            "xl/vbaProject.bin": lambda _: "macro",
            "xl/_rels/workbook.xml.rels": lambda xml: xml.replace(
                "</Relationships>", f"{relationship}</Relationships>"
            ),
        },
    )
    assert (
        fill_workbook((working_directory / "in.xlsx").rename("in.xlsm"), f"out.{suffix}")["B4"].value
        == "Turing"
    )
    parts = read_parts(f"out.{suffix}")
    has_macros = suffix == "xlsm"
    assert (
        ("xl/vbaProject.bin" in parts) == (b"vbaProject" in parts["xl/_rels/workbook.xml.rels"]) == has_macros
    )
    assert (b"macroEnabled" in parts["[Content_Types].xml"]) == has_macros
    assert ("will not hold the workbook's macros" in caplog.text) != has_macros


def test_contents_lost_in_a_new_file_are_reported(cli):
    workbook = create_workbook(NAMES)
    workbook.create_sheet("Budget").append([1])
    workbook.save("in.xlsx")
    result = cli("synthesize", "in.xlsx", "--only-filled", "-o", "out.xlsx")
    assert "out.xlsx will hold values only, without the other sheets and formatting of in.xlsx" in result.err
    assert [row["output"] for row in read("out.xlsx")] == ["Turing"]


def test_only_stored_values_that_depend_on_a_prediction_are_removed():
    expected = {
        "=LEN(Sheet!B4)": None,
        "=LEN(Sheet!$B$3)": 7,
        "=COUNTA('Sheet'!B:B)": None,
        '=LEN("Sheet!B4")+LOG10(B4)': 7,
        "=A6+1": None,
        "=A1+1": None,
        "=COUNTA(People[output])": None,
        "=COUNTA(People[input])": 7,
        "=COUNTA(Answers)": None,
        '=INDIRECT("Sheet!B4")': None,
    }
    workbook = create_workbook(NAMES)
    workbook.active.add_table(Table(displayName="People", ref="A1:B4"))
    workbook.defined_names.add(DefinedName("Answers", attr_text="Sheet!$B$2:$B$4"))
    totals = workbook.create_sheet("Totals")
    for formula in expected:
        totals.append([formula])
    workbook.save("in.xlsx")
    edit_parts(
        "in.xlsx", {"xl/worksheets/sheet2.xml": lambda xml: re.sub(r"<v\s*/>|<v></v>", "<v>7</v>", xml)}
    )
    formulas = fill_workbook().parent["Totals"]["A"]
    values = openpyxl.load_workbook("out.xlsx", data_only=True)["Totals"]["A"]
    assert {formula.value: value.value for formula, value in zip(formulas, values, strict=True)} == expected


def test_two_row_header_and_unnamed_columns_get_distinct_names():
    rows = [
        ["text", "label", "Buy", None, "Sell"],
        [None, None, "net", "gross", "net"],
        ["x", "a", 1, 2, 3, "b", "c"],
    ]
    create_workbook(rows, merged_ranges=["A1:A2", "B1:B2", "C1:D1"])
    assert read("in.xlsx") == [
        {"text": "x", "label": "a", "net": 1, "gross": 2, "net E": 3, "": "b", "Unnamed: 6": "c"}
    ]


def test_totals_row_is_skipped_and_error_value_is_read_as_blank():
    workbook = create_workbook([*NAMES[:3], ["Alan Turing", "#N/A"], ["Total"]])
    workbook.active.add_table(Table(displayName="People", ref="A1:B5", totalsRowCount=1))
    workbook.save("in.xlsx")
    assert [cell.value for cell in fill_workbook()["B"][3:]] == ["Turing", None]
