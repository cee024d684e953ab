"""LIBERO-Para (Kim et al., 2026): 4,092 paraphrases of ten instructions, with only the ten as training."""

import csv
import time
from statistics import fmean, median

import numpy as np

from groundling import Matcher
from groundling.core.metrics import compute_wilson_interval
from groundling.data.downloads import fetch_file
from groundling.reporting.report import Report
from groundling.text.sentence_encoder import SentenceEncoder

_PATH = "metrics/libero_para_metadata.csv"
_URL = f"https://raw.githubusercontent.com/cau-hai-lab/LIBERO-Para/dec2d93ad591a6f55d50e792dea4637a3b9dc1dd/{_PATH}"
_SHA256 = "c34b49822843189bc325382f6e9a086f801646343022aacc00c6ac7136b0627e"
PARAPHRASE_TYPES = {"act": "action", "obj": "object", "comp": "both"}  # the part that is paraphrased
TIMED_CALL_COUNT = 100


def load_paraphrases() -> list[dict[str, str]]:
    path = fetch_file(f"talar-instructions/libero-para/{_PATH}", _URL, _SHA256)
    with path.open(encoding="utf-8-sig") as file:
        return [
            {
                "text": row["new_instruction"],
                "label": row["original_instruction"],
                "kind": PARAPHRASE_TYPES[row["high"]],
            }
            for row in csv.DictReader(file)
        ]


def _compute_rejection_auroc(in_scope_scores: np.ndarray, out_of_scope_scores: np.ndarray) -> float:
    """Return the probability that a command with a known label outscores one with a held-out label."""
    from sklearn.metrics import roc_auc_score

    return float(
        roc_auc_score(
            [1] * len(in_scope_scores) + [0] * len(out_of_scope_scores),
            np.concatenate([in_scope_scores, out_of_scope_scores]),
        )
    )


def run(quick: bool, workers: int | None) -> Report:
    start_time = time.perf_counter()
    test_rows = load_paraphrases()[:: 10 if quick else 1]
    labels = sorted({test_row["label"] for test_row in test_rows})
    training_rows = [{"text": label, "label": label} for label in labels]
    queries = [{"text": test_row["text"]} for test_row in test_rows]
    matcher = Matcher().fit(training_rows)
    durations = []
    for row in queries[:: len(queries) // TIMED_CALL_COUNT]:
        call_start_time = time.perf_counter()
        matcher.predict([row])
        durations.append(time.perf_counter() - call_start_time)
    evaluation = matcher.evaluate(test_rows)
    predictions = matcher.predict(queries)
    is_correct = np.array(
        [
            prediction["best"] == test_row["label"]
            for prediction, test_row in zip(predictions, test_rows, strict=True)
        ]
    )
    confidences = np.array([prediction["confidence"] for prediction in predictions])
    is_correct_by_confidence = is_correct[np.argsort(-confidences, kind="stable")]
    low, high = compute_wilson_interval(is_correct.sum(), len(is_correct))
    out_of_scope_predictions = [
        prediction
        for label in labels
        for prediction in matcher.fit(row for row in training_rows if row["label"] != label).predict(
            {"text": test_row["text"]} for test_row in test_rows if test_row["label"] == label
        )
    ]
    encoder = SentenceEncoder()
    label_indices = np.array([labels.index(test_row["label"]) for test_row in test_rows])
    cosines = encoder([test_row["text"] for test_row in test_rows]) @ encoder(labels).T
    metrics = {
        "accuracy": is_correct.mean(),
        "accuracy_low": low,
        "accuracy_high": high,
        **{
            f"accuracy_{paraphrase_type}": is_correct[
                [test_row["kind"] == paraphrase_type for test_row in test_rows]
            ].mean()
            for paraphrase_type in PARAPHRASE_TYPES.values()
        },
        **{
            f"accuracy_at_coverage_{percent}": is_correct_by_confidence[
                : len(is_correct) * percent // 100
            ].mean()
            for percent in (50, 70, 90)
        },
        **{key: evaluation[key] for key in ("coverage", "accuracy_when_answered", "calibration_error")},
        "refused_without_label": fmean(
            prediction["label"] is None for prediction in out_of_scope_predictions
        ),
        "refusal_auroc": _compute_rejection_auroc(
            confidences, np.array([prediction["confidence"] for prediction in out_of_scope_predictions])
        ),
        "baseline": (cosines.argmax(1) == label_indices).mean(),
        "baseline_refusal_auroc": _compute_rejection_auroc(
            cosines.max(1), (cosines - 9 * np.eye(len(labels))[label_indices]).max(1)
        ),
        "command_seconds": median(durations),
        "command_seconds_95": np.quantile(durations, 0.95),
        "seconds": time.perf_counter() - start_time,
    }
    notes = [
        "accuracy is that of best. The baseline is MiniLM's nearest sentence.",
        "The development sentences behind the Matcher's weights mirror these ten tasks, with other objects.",
        "To test refusal, each label is left out in turn, and its commands are matched among the other nine.",
    ]
    return Report(
        "paraphrases", {key: float(value) for key, value in metrics.items()}, notes, evaluation.sections
    )
