"""Input columns that a program does not read are omitted from models and reports."""

import pytest

from groundling import InputError, Synthesizer, load

ROWS = [
    {"name": "Ada Lovelace", "title": "Countess", "ssn": "SECRET1", "output": "Lovelace"},
    {"name": "Emile Borel", "title": "Minister", "ssn": "SECRET2", "output": "Borel"},
    {"name": "Alan Turing", "title": "Fellow", "ssn": "SECRET3", "output": None},
]


@pytest.mark.parametrize("outputs", [["Lovelace", "Borel"], ["q7#", "%zk"]], ids=["solved", "unsolved"])
def test_models_and_reports_omit_unread_columns(outputs, tmp_path):
    rows = [row | {"output": output} for row, output in zip(ROWS, outputs, strict=False)]
    synthesizer = Synthesizer().fit(rows)
    synthesizer.save(tmp_path)
    reports = (synthesizer.report(), synthesizer.report(rows), synthesizer.evaluate(rows))
    for text in (
        *(path.read_text("latin-1") for path in tmp_path.iterdir()),
        *(report.html() for report in reports),
    ):
        assert "SECRET" not in text and "Countess" not in text


def test_loaded_model_recognizes_its_examples_and_accepts_new_ones(tmp_path):
    synthesizer = Synthesizer().fit(ROWS)
    synthesizer.save(tmp_path)
    assert load(tmp_path).predict(ROWS[1:]) == synthesizer.predict(ROWS[1:])
    assert load(tmp_path).evaluate(ROWS[:2])["seen_in_training"] == 2
    new_row = {"name": "John von Neumann", "title": "Professor", "ssn": "SECRET4", "output": "von Neumann"}
    updated = load(tmp_path).teach([*ROWS, new_row])
    assert updated.learned == 3
    assert (
        updated.predict([{"name": "Ludwig van Beethoven", "title": "", "ssn": ""}])[0]["output"]
        == "van Beethoven"
    )


def test_teach_requires_previous_examples_if_new_ones_need_unsaved_column(tmp_path):
    previous_rows = [{"name": name, "title": "", "output": name} for name in ("Ann", "Bob")]
    new_rows = [
        {"name": name, "title": title, "output": f"{title} {name}"}
        for title, name in (("Dr", "Cy"), ("Prof", "Ed"))
    ]
    Synthesizer().fit(previous_rows).save(tmp_path)
    with pytest.raises(InputError, match=r"need the column 'title'.*give the earlier examples again"):
        load(tmp_path).teach(new_rows)
    assert (
        load(tmp_path).teach(previous_rows + new_rows).predict([{"name": "Flo", "title": "Ms"}])[0]["output"]
        == "Ms Flo"
    )
