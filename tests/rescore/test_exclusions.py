import pytest

import groundling
from groundling import Rescorer

TABLE = {"coast": {"tern": 30, "wren": 10, "owl": 0}, "forest": {"tern": 0, "wren": 20, "owl": 20}}
PRIOR = [
    {"context": context, "label": label, "probability": count}
    for context, counts in TABLE.items()
    for label, count in counts.items()
]
OWL_ROW = {"scores": {"owl": 0.9999, "tern": 0.00008, "wren": 0.00002}, "context": "Coast"}
TERN_ROW = {"scores": {"owl": 0.05, "tern": 0.9, "wren": 0.05}, "context": "coast"}
LOOKALIKES = [{"context": "tern", "label": "owl", "probability": 1}]


@pytest.mark.parametrize("method", Rescorer.methods)
@pytest.mark.parametrize("score_type", ["exclusive", "independent"])
@pytest.mark.parametrize(
    "rows", [[], [OWL_ROW], [TERN_ROW | {"label": "tern"}] * 30, [OWL_ROW | {"label": "owl"}] * 30]
)
def test_label_with_probability_zero_is_never_predicted(method, score_type, rows):
    rescorer = Rescorer(prior=PRIOR, lookalikes=LOOKALIKES, method=method, score_type=score_type, top=3).fit(
        rows
    )
    [row] = rescorer.predict([OWL_ROW])
    assert (row["label"], row["posterior"]["owl"]) == ("tern", 0)
    assert "owl" not in [alternative["label"] for alternative in row["alternatives"]]


def test_true_label_that_contradicts_the_table_is_retained_with_a_note():
    rows = [OWL_ROW | {"label": "owl"}] * 3 + [TERN_ROW | {"label": "tern"}] * 27
    rescorer = Rescorer(prior=PRIOR).fit(rows)
    assert rescorer.predict(rows)[0]["label"] == "owl"
    assert any("In 3 rows the given label" in note for note in rescorer.notes)
    assert rescorer.temperature <= 1
    assert rescorer.evaluate(rows)["accuracy"] == rescorer.cross_validate(rows, 3)["accuracy"] == 0.9


@pytest.mark.parametrize("scores", [{"owl": 1}, {"owl": 1, "tern": 0, "wren": 0}])
def test_row_whose_candidates_are_all_excluded_is_not_filled(cli, scores):
    stale_answer = {"label": "owl", "filled": True, "written": "owl"}
    groundling.write([TERN_ROW, OWL_ROW | {"scores": scores} | stale_answer], "rows.jsonl")
    groundling.write(PRIOR, "prior.csv")
    result = cli("rescore", "rows.jsonl", "--prior", "prior.csv", "-o", "out.jsonl", "--report", "page.html")
    assert "1 filled, 1 left unanswered" in result.err
    assert [row["label"] for row in groundling.read("out.jsonl")] == ["tern", None]


def test_exclusion_applies_only_where_the_table_states_it():
    rows = [OWL_ROW | {"context": context} for context in ("forest", "desert", None)]
    rows.append(OWL_ROW | {"scores": {"owl": 0.6, "heron": 0.3, "tern": 0.1}})
    predictions = Rescorer(prior=PRIOR).fit(rows).predict(rows)
    assert [row["label"] for row in predictions] == ["owl", "owl", "owl", "heron"]


@pytest.mark.parametrize("context", ["coast", None])
def test_exclusion_applies_to_explicit_or_inferred_group_context(context):
    rows = [OWL_ROW | {"context": None}, *[TERN_ROW | {"context": context}] * 5]
    rows = [row | {"group": "dawn"} for row in rows]
    assert Rescorer(prior=PRIOR).fit(rows).predict(rows)[0]["label"] == "tern"


def test_exclusions_persist_in_exported_table_and_saved_model(tmp_path):
    rescorer = Rescorer(prior=PRIOR).fit([TERN_ROW])
    rescorer.save(tmp_path)
    for copy in (groundling.load(tmp_path), Rescorer(prior=rescorer.table()).fit([TERN_ROW])):
        assert copy.predict([OWL_ROW])[0]["label"] == "tern"
        assert "the prior excludes owl" in copy.report([OWL_ROW]).html()
