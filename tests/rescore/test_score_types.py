import json

import numpy as np
import pytest
from helpers import drop_columns
from scipy.special import expit, log_softmax, logit, softmax

import groundling
from groundling import InputError, Rescorer

LABELS = ["heron", "owl", "swift", "tern", "wren"]
RATES = {"coast": [0.3, 0.02, 0.05, 0.5, 0.05], "forest": [0.03, 0.4, 0.1, 0.02, 0.4]}
PRIOR = [
    {"context": context, "label": label, "probability": rate}
    for context, rates in RATES.items()
    for label, rate in zip(LABELS, rates, strict=True)
]
LOW_SCORE_ROW = {"scores": dict.fromkeys(LABELS, 0.001) | {"tern": 0.02}, "context": "coast"}


def create_rows(scores, contexts=None):
    contexts = ["coast"] * len(scores) if contexts is None else contexts
    return [
        {"scores": dict(zip(LABELS, row, strict=True)), "context": context}
        for row, context in zip(scores.tolist(), contexts, strict=True)
    ]


def simulate_sigmoids(row_count, seed=0, as_logits=False):
    """A calibrated multi-label classifier that ignores the context, with a list of true labels."""
    rng = np.random.default_rng(seed)
    contexts = rng.choice([*RATES], row_count).tolist()
    targets = rng.random((row_count, len(LABELS))) < [RATES[context] for context in contexts]
    logits = 2 * (2 * targets + rng.normal(size=targets.shape)) - 2 + logit(np.mean([*RATES.values()], 0))
    rows = create_rows(logits if as_logits else expit(logits), contexts)
    return [row | {"label": np.array(LABELS)[mask].tolist()} for row, mask in zip(rows, targets, strict=True)]


def keep_top_scores(rows, count):
    return [
        row | {"scores": dict(sorted(row["scores"].items(), key=lambda item: -item[1])[:count])}
        for row in rows
    ]


LOGITS = np.random.default_rng(0).normal(0, 2, (300, len(LABELS)))
SOFTMAX_ROWS = create_rows(softmax(LOGITS, 1))
SIGMOID_ROWS = drop_columns(simulate_sigmoids(300), "label")


@pytest.mark.parametrize(
    ("rows", "are_logits", "expected"),
    [
        (SOFTMAX_ROWS, False, "exclusive"),
        (create_rows(softmax(LOGITS, 1).round(2)), False, "exclusive"),
        ([*SOFTMAX_ROWS, *create_rows(np.full((1, 5), 0.9))], False, "exclusive"),
        (keep_top_scores(SOFTMAX_ROWS, 2), False, "exclusive"),
        (SIGMOID_ROWS, False, "independent"),
        (keep_top_scores(SIGMOID_ROWS, 2), False, "independent"),
        ([*SOFTMAX_ROWS, *create_rows(np.tile([0.9, 0.9, 0, 0, 0], (30, 1)))], False, "independent"),
        ([LOW_SCORE_ROW], False, "independent"),
        (create_rows(LOGITS), True, "relative"),
        (
            create_rows(LOGITS - LOGITS.max(1, keepdims=True) + np.linspace(-1, 3, 300)[:, None]),
            True,
            "relative",
        ),
        (create_rows(LOGITS - 300), True, "relative"),
        (keep_top_scores(create_rows(log_softmax(LOGITS, 1)), 2), True, "exclusive"),
        (drop_columns(simulate_sigmoids(300, as_logits=True), "label"), True, "independent"),
    ],
)
def test_score_type_is_detected_from_all_rows(rows, are_logits, expected):
    assert Rescorer(prior=PRIOR, logits=are_logits).fit(rows).resolved_score_type == expected


@pytest.mark.parametrize("method", Rescorer.methods)
@pytest.mark.parametrize(
    "rows",
    [
        [],
        SOFTMAX_ROWS,
        SIGMOID_ROWS,
        simulate_sigmoids(200),
        [row | {"label": "tern"} for row in SOFTMAX_ROWS],
    ],
)
def test_low_scores_give_low_confidence(method, rows):
    rescorer = Rescorer(prior=PRIOR, method=method).fit([*rows, LOW_SCORE_ROW])
    [row] = rescorer.predict([LOW_SCORE_ROW])
    assert row["confidence"] < 0.15
    assert f"read as {rescorer.resolved_score_type}" in rescorer.notes[-1]


def test_independent_posteriors_do_not_depend_on_batch_or_saving(tmp_path):
    row = LOW_SCORE_ROW | {"scores": LOW_SCORE_ROW["scores"] | {"heron": 0.95, "tern": 0.9}}
    rescorer = Rescorer(prior=PRIOR).fit(SIGMOID_ROWS)
    rescorer.save(tmp_path)
    [expected] = rescorer.predict([row])
    assert min(expected["posterior"]["heron"], expected["posterior"]["tern"]) > 0.9
    assert groundling.load(tmp_path).predict([row, *SOFTMAX_ROWS])[0] == expected


@pytest.mark.parametrize("as_logits", [False, True])
def test_lists_of_labels_fit_a_calibrated_model(as_logits):
    rows = simulate_sigmoids(600, 0, as_logits)
    test_rows = simulate_sigmoids(1000, 1, as_logits)
    rescorer = Rescorer(prior=PRIOR, logits=as_logits).fit(rows)
    assert rescorer.temperature == pytest.approx(1, abs=0.15)
    for report in (rescorer.evaluate(test_rows), rescorer.cross_validate(rows, 3)):
        assert report["loss"] < 0.9 * report["baseline_loss"]
    predictions = rescorer.predict(drop_columns(test_rows, "label"))
    accuracy = np.mean(
        [row["label"] in test_row["label"] for row, test_row in zip(predictions, test_rows, strict=True)]
    )
    assert np.mean([row["confidence"] for row in predictions]) == pytest.approx(accuracy, abs=0.05)


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".csv"])
def test_command_fills_a_column_of_lists_with_lists(cli, suffix):
    rows = [*simulate_sigmoids(40), LOW_SCORE_ROW | {"label": None}]
    groundling.write(rows, f"rows{suffix}")
    groundling.write(PRIOR, "prior.csv")
    result = cli(
        "rescore", f"rows{suffix}", "--prior", "prior.csv", "-o", f"out{suffix}", "--report", "page.html"
    )
    assert "41 learned from, 1 filled" in result.err
    second_result = cli("rescore", f"out{suffix}", "--prior", "prior.csv")
    assert "41 learned from, 1 filled" in second_result.err
    assert json.loads(second_result.out.splitlines()[-1])["label"] == ["tern"]


def test_true_label_outside_a_top_list_does_not_distort_the_temperature():
    rng = np.random.default_rng(0)
    labels = [rng.choice(LABELS, p=probabilities) for probabilities in softmax(LOGITS, 1)]
    rows = [row | {"label": str(label)} for row, label in zip(SOFTMAX_ROWS, labels, strict=True)]
    assert Rescorer(prior=PRIOR).fit(keep_top_scores(rows, 2)).temperature == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("score_type", ["exclusive", "independent", "relative"])
def test_row_of_zeros_is_not_filled(score_type):
    zero_row = LOW_SCORE_ROW | {"scores": dict.fromkeys(LABELS, 0)}
    [row] = Rescorer(prior=PRIOR, score_type=score_type).fit([zero_row, LOW_SCORE_ROW]).predict([zero_row])
    assert (row["label"], row["confidence"], row["filled"]) == (None, None, False)


def test_percentages_are_rejected_as_logits():
    with pytest.raises(InputError, match="percentages"):
        Rescorer(prior=PRIOR, logits=True).fit(create_rows(100 * softmax(LOGITS, 1)))


def test_command_sets_the_score_type(cli):
    groundling.write([LOW_SCORE_ROW], "rows.jsonl")
    groundling.write(PRIOR, "prior.csv")
    result = cli("rescore", "rows.jsonl", "--prior", "prior.csv", "--score-type", "relative")
    assert sum(json.loads(result.out)["posterior"].values()) == pytest.approx(1, abs=1e-4)
    assert "read as relative" in result.err


def test_single_logit_is_not_normalized_to_certainty():
    rows = keep_top_scores(create_rows(LOGITS), 1)
    low_score_row = LOW_SCORE_ROW | {"scores": {"tern": -4.0}}
    [row] = Rescorer(prior=PRIOR, logits=True).fit([*rows, low_score_row]).predict([low_score_row])
    assert row["confidence"] < 0.1
