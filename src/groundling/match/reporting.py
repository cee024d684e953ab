"""Evaluation reports and model reports for the Matcher."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from groundling.core.metrics import compute_calibration_error, summarize_accuracy
from groundling.data.column_table import format_cell
from groundling.data.schema import Row, truncate_repr
from groundling.match.examples import Example
from groundling.reporting.report import Report
from groundling.reporting.sections import LineChart, Section, Table

MAX_TABLE_ROWS = 40


class EvaluationResult(NamedTuple):
    example: Example
    predicted_key: str
    confidence: float
    is_accepted: bool
    has_known_label: bool  # whether the example's label occurs in the training data
    baseline_key: str
    is_in_training: bool

    @property
    def is_top_correct(self) -> bool:
        return self.predicted_key == self.example.label_key

    @property
    def is_correct(self) -> bool:
        """A known label must be predicted and accepted, and an unknown label must be rejected."""
        return self.is_top_correct and self.is_accepted if self.has_known_label else not self.is_accepted


def _build_coverage_chart(results: Sequence[EvaluationResult]) -> LineChart:
    cumulative_correct = np.cumsum(
        [result.is_top_correct for result in sorted(results, key=lambda result: -result.confidence)]
    )
    percentages = range(5, 101, 5)
    counts = np.ceil(np.multiply(percentages, len(results) / 100)).astype(int).clip(max=len(results))
    caption = "If only the surest commands are answered. The threshold sets how many are."
    lines: dict[str, Sequence[float]] = {"right": (cumulative_correct[counts - 1] / counts).tolist()}
    return LineChart("Accuracy against coverage", caption, "% of commands answered", percentages, lines)


def build_evaluation_report(results: Sequence[EvaluationResult], title: str) -> Report:
    correct_flags = [result.is_correct for result in results]
    in_scope = [result for result in results if result.has_known_label]
    out_of_scope = [result for result in results if not result.has_known_label]
    confidences = [result.confidence for result in results]
    overlap_count = sum(result.is_in_training for result in results)
    flags_by_metric = {
        "best_accuracy": [result.is_top_correct for result in in_scope],
        "coverage": [result.is_accepted for result in in_scope],
        "accuracy_when_answered": [result.is_top_correct for result in results if result.is_accepted],
        "refused_without_label": [not result.is_accepted for result in out_of_scope],
        "baseline": [result.baseline_key == result.example.label_key for result in results],
    }
    metrics = {
        **summarize_accuracy(correct_flags),
        **{name: fmean(values) for name, values in flags_by_metric.items() if values},
        "confidence": fmean(confidences),
        "calibration_error": compute_calibration_error(
            confidences, [result.is_top_correct for result in results]
        ),
        "rows": len(results),
        "seen_in_training": overlap_count,
    }
    notes = []
    if overlap_count:
        notes.append(f"{overlap_count:,} of the {len(results):,} test rows were also in the training data.")
    if out_of_scope:
        notes.append(
            f"{len(out_of_scope):,} have a label that was never learned, and count as right if refused."
        )
    errors = sorted(
        (result for result in results if not result.is_correct), key=lambda result: -result.confidence
    )
    rows = [
        (
            result.example.text,
            result.example.label_key,
            result.predicted_key if result.is_accepted else f"{result.predicted_key} (refused)",
            f"{result.confidence:.0%}",
        )
        for result in errors[:MAX_TABLE_ROWS]
    ]
    sections: list[Section] = [_build_coverage_chart(results)]
    if rows:
        columns = ["command", "expected", "best", "confidence"]
        sections.append(Table("Mistakes", "The surest first.", columns, rows))
    return Report(title, metrics, notes, sections)


def build_model_report(
    examples: Sequence[Example], collisions: Sequence[tuple[Example, Example]], predictions: Sequence[Row]
) -> Report:
    label_counts = Counter(example.label_key for example in examples)
    first_texts = {example.label_key: example.text for example in reversed(examples)}
    prediction_rows = [
        (
            str(row["text"]),
            format_cell(row["best"]),
            f"{row['confidence']:.0%}",
            "refused" if row["label"] is None else "",
        )
        for row in predictions
    ]
    tables = [
        Table("Commands matched", "The first few.", ["command", "best", "confidence", ""], prediction_rows),
        Table(
            "Collisions",
            "A command near these could mean either label. Reword one, or merge the labels.",
            ["label", "sentence", "other label", "its sentence"],
            [
                (first.label_key, first.text, second.label_key, second.text)
                for first, second in collisions[:MAX_TABLE_ROWS]
            ],
        ),
        Table(
            "Labels",
            f"{min(MAX_TABLE_ROWS, len(label_counts)):,} of {len(label_counts):,}, "
            "those with the most sentences first.",
            ["label", "sentences", "such as"],
            [
                (key, f"{count:,}", first_texts[key])
                for key, count in label_counts.most_common(MAX_TABLE_ROWS)
            ],
        ),
    ]
    notes = []
    if collisions:
        pairs = truncate_repr([(first.label_key, second.label_key) for first, second in collisions], 200)
        notes.append(f"Some labels have sentences that collide: {pairs}.")
    if len(label_counts) == 1:
        notes.append("There is only one label, so a command either matches it or is refused.")
    sections: list[Section] = [table for table in tables if table.rows]
    metrics = {"labels": len(label_counts), "sentences": len(examples), "collisions": len(collisions)}
    return Report("Matcher", {**metrics}, notes, sections)
