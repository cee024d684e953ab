import json
from random import Random

import numpy as np
import pandas as pd
import pytest
from helpers import drop_columns

import groundling
from groundling import InputError, Rescorer
from groundling.data.prior_table import SMOOTHING_WEIGHT, build_probability_table, load_prior_rows
from groundling.worlds import rooms

TEST_ROWS = [*rooms.detections(600, seed=1)]
AMBIGUOUS_ROW = {"scores": {"curtain": 0.55, "shower curtain": 0.45}, "context": "Bathroom"}


def create_permuted_prior(seed):
    renamed = dict(zip(rooms.LABELS, Random(seed).sample(rooms.LABELS, len(rooms.LABELS)), strict=True))
    return [row | {"label": renamed[row["label"]]} for row in rooms.prior()]


@pytest.mark.parametrize("labeled_count", [0, 5, 50])
def test_true_prior_improves_accuracy_with_or_without_labels(labeled_count):
    rows = [*rooms.detections(labeled_count), *drop_columns([*rooms.detections(100, 2)], "label")]
    assert Rescorer(prior=rooms.prior()).fit(rows).evaluate(TEST_ROWS)["gain"] > 0.1


def test_prior_weight_is_half_for_one_unlabeled_row():
    rescorer = Rescorer(prior=rooms.prior()).fit([AMBIGUOUS_ROW])
    [row] = rescorer.predict([AMBIGUOUS_ROW])
    assert (row["label"], rescorer.weight) == ("shower curtain", pytest.approx(0.5))
    assert sum(row["posterior"].values()) == pytest.approx(1, abs=1e-5)


def test_wrong_prior_loses_under_one_point_with_fifty_labels():
    fitted = (
        Rescorer(prior=create_permuted_prior(seed)).fit(rooms.detections(50, 10 + seed)) for seed in range(8)
    )
    assert min(rescorer.evaluate(TEST_ROWS)["gain"] for rescorer in fitted) > -0.01


def test_labels_update_the_table():
    rescorer = Rescorer(prior=create_permuted_prior(0)).fit(rooms.detections(500))
    assert rescorer.evaluate(TEST_ROWS)["gain"] > 0.1


def test_temperature_is_fitted():
    def scale_logits(rows):
        return [
            row
            | {"scores": {label: 4 * np.log(score) for label, score in row["scores"].items()}, "context": ""}
            for row in rows
        ]

    rescorer = Rescorer(logits=True).fit(scale_logits(rooms.detections(300)))
    report = rescorer.evaluate(scale_logits(TEST_ROWS))
    assert 2.5 < rescorer.temperature < 6
    assert report["gain"] == 0
    assert report["loss"] < 0.6 * report["baseline_loss"]
    assert "no prior to apply" in report.notes[0]


def test_group_context_is_inferred():
    def create_grouped_rows(seed):
        rows = drop_columns([*rooms.detections(400, seed, group=10)], "context")
        return [row | {"group": index // 10} for index, row in enumerate(rows)]

    rescorer = Rescorer(prior=rooms.prior()).fit(create_grouped_rows(0))
    assert rescorer.evaluate(create_grouped_rows(1))["gain"] > 0.05
    row_without_context = {"scores": AMBIGUOUS_ROW["scores"], "group": "a"}
    assert (
        rescorer.predict([row_without_context, AMBIGUOUS_ROW | {"group": "a"}])[0]["label"]
        == "shower curtain"
    )
    assert rescorer.predict([row_without_context])[0]["label"] == "curtain"


def test_lookalikes_reduce_loss_on_confused_labels():
    def confuse_labels(rows):
        lookalike_by_label = {
            label: lookalike for pair in rooms.CONFUSABLE_PAIRS for label, lookalike in (pair, pair[::-1])
        }
        rng = Random(0)
        observed_labels = (
            lookalike_by_label[row["label"]] if rng.random() < 0.4 else row["label"] for row in rows
        )
        return [
            {
                "scores": {name: 0.989 if name == observed_label else 0.001 for name in rooms.LABELS},
                "label": row["label"],
            }
            for row, observed_label in zip(rows, observed_labels, strict=True)
        ]

    lookalikes = [
        {"context": label, "label": lookalike, "probability": 1}
        for pair in rooms.CONFUSABLE_PAIRS
        for label, lookalike in (pair, pair[::-1])
    ]
    baseline, with_lookalikes = (
        Rescorer(lookalikes=table)
        .fit(confuse_labels(TEST_ROWS[:300]))
        .evaluate(confuse_labels(TEST_ROWS[300:]))
        for table in (None, lookalikes)
    )
    assert with_lookalikes["loss"] < baseline["loss"] - 0.5


def test_scores_are_unchanged_for_labels_and_contexts_missing_from_prior():
    rows = [AMBIGUOUS_ROW | {"context": context} for context in ("", None, "garage")]
    rows.append({"scores": {"zebra": 0.6, "horse": 0.4}, "context": "bedroom"})
    rescorer = Rescorer(prior=rooms.prior()).fit(rows + [AMBIGUOUS_ROW])
    for row in rescorer.predict(rows):
        assert row["posterior"] == pytest.approx(row["scores"], abs=0.03)
    assert "['horse', 'zebra']" in "".join(rescorer.notes)
    assert "['garage']" in "".join(rescorer.notes)


def test_context_missing_from_skewed_prior_leaves_scores_unchanged():
    probabilities = {"hall": 0.99, "yard": 0.9}
    prior = [
        {"context": context, "label": "curtain", "probability": probability}
        for context, probability in probabilities.items()
    ]
    prior += [
        {"context": context, "label": "shower curtain", "probability": 1 - probability}
        for context, probability in probabilities.items()
    ]
    [row] = Rescorer(prior=prior).fit([AMBIGUOUS_ROW]).predict([AMBIGUOUS_ROW])
    assert row["posterior"] == pytest.approx(AMBIGUOUS_ROW["scores"], abs=1e-4)


def test_sparse_prior_distributes_remaining_probability():
    rows = load_prior_rows(
        [
            {"context": context, "label": label, "probability": probability}
            for context, label, probability in [("a", "x", "80%"), ("b", "y", 1)]
        ]
    )
    assert build_probability_table(rows, ["A", "b"], ["x", "y"]) == pytest.approx(
        (1 - SMOOTHING_WEIGHT) * np.array([[0.8, 0.2], [0, 1]]) + SMOOTHING_WEIGHT / 2
    )


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"scores": {"bed": 2.5, "sofa": 0.1}}, "pass --logits"),
        ({"scores": {"bed": -0.1, "sofa": 0.1}}, "pass --logits"),
        ({"scores": {"bed": float("nan"), "sofa": 0.1}}, "NaN"),
        ({"scores": {"bed": "high"}}, "column 'scores.bed' holds numbers, but has 'high'"),
        ({"scores": {"bed": 85, "sofa": 15}}, "divide percentages by 100"),
        ({"scores": [0.5, 0.5]}, "map each label"),
        ({"label": "zebra"}, "'zebra' has no score"),
    ],
)
def test_invalid_row_error_gives_row_number(change, expected_message):
    with pytest.raises(InputError, match=f"row 2: .*{expected_message}"):
        Rescorer(prior=rooms.prior()).fit([TEST_ROWS[0], TEST_ROWS[1] | change])


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_wide_score_columns_match_mapping_scores(cli, suffix):
    rows = TEST_ROWS[:40] + drop_columns(TEST_ROWS[40:60], "label")
    wide_rows = [
        {
            "Context": row["context"],
            "label": row.get("label"),
            **{f"p_{label}": score for label, score in row["scores"].items()},
        }
        for row in rows
    ]
    groundling.write(wide_rows, f"rows{suffix}")
    groundling.write(rooms.prior(), "prior.csv")
    options = ("--scores", "p_*", "--prior", "prior.csv", "--report", "page.html", "--save-prior", "copy.csv")
    assert (
        "60 rows read, 60 learned from, 20 filled"
        in cli("rescore", f"rows{suffix}", "-o", f"out{suffix}", *options).err
    )
    expected = Rescorer(prior="copy.csv").fit(rows).predict(rows)
    for actual_row, expected_row in zip(groundling.read(f"out{suffix}")[40:], expected[40:], strict=True):
        assert actual_row["label"] == expected_row["label"]
        assert {label: float(actual_row[f"posterior_{label}"]) for label in rooms.LABELS} == pytest.approx(
            expected_row["posterior"], abs=0.01
        )
    assert "gain" in cli("rescore", f"rows{suffix}", "--test", f"rows{suffix}", *options[:4]).err
    second_result = cli("rescore", f"out{suffix}", "--scores", "p_*", "--prior", "prior.csv")
    assert [json.loads(line)["label"] for line in second_result.out.splitlines()] == [
        row["label"] for row in expected
    ]


def test_names_match_after_normalization():
    row = {"context": "Ｂathroom.", " p_Curtain ": 0.55, "p_shower_curtain ": 0.45}
    rescorer = Rescorer(prior=rooms.prior(), scores="p_*").fit([row])
    assert rescorer.predict([row])[0]["label"] == "shower_curtain"


def test_integer_labels_are_predicted_as_integers():
    frame = pd.DataFrame({"p0": [0.9, 0.2], "p1": [0.1, 0.8], "label": [0, None]})
    assert [row["label"] for row in Rescorer(scores="p*").fit(frame).predict(frame)] == [0, 1]
    frame["label"] = [[0, 1], None]
    assert Rescorer(scores="p*").fit(frame).predict(frame)[1]["label"] == [1]


def test_demo_improves_accuracy(cli):
    before, after = (int(word.strip("%.")) for word in cli("demo", "rescore").out.split()[-3::2])
    assert after > before + 10
