"""The Rescorer's evaluation metrics, notes, and report of its prior and changed labels."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from groundling.core.metrics import compute_calibration_error, summarize_accuracy
from groundling.data.array_types import BoolArray, Float32Array
from groundling.data.prior_table import ProbabilityTable, normalize_name
from groundling.data.schema import Row, truncate_repr
from groundling.errors import InputError
from groundling.reporting.report import Report
from groundling.reporting.sections import Heatmap, Section, Table
from groundling.rescore.bayes import MIN_LABELED_ROWS, FusionWeights, ScoreBatch, compute_marginal
from groundling.rescore.score_table import ScoreTable
from groundling.rescore.score_types import convert_to_logits
from groundling.rescore.training_sample import TrainingSample, build_score_batch

MAX_TABLE_ROWS = 40
MAX_LISTED_LABELS = 5
MIN_NOTED_WEIGHT = 0.25


class TestResults(NamedTuple):
    """The per-row results of rescoring labelled rows, beside the classifier's own choice."""

    labels: Any
    baseline_is_correct: Any
    is_correct: Any
    confidences: Float32Array
    losses: Float32Array  # (rows, 2): negative log-likelihood before and after rescoring
    seen_in_training: int

    @staticmethod
    def from_batch(
        labels: list[str], batch: ScoreBatch, posteriors: Float32Array, is_independent: bool
    ) -> TestResults:
        """Evaluate the rows that have a true label. A prediction is correct if it is any true label."""
        rows = batch.targets.any(1)
        if not rows.any():
            raise InputError("no test row has both scores and a label; add labelled rows")
        targets = batch.targets[rows]
        baseline_probabilities = np.exp(batch.scores[rows])
        rescored_probabilities = posteriors[rows]

        def check_predictions(probabilities: Float32Array) -> Any:
            return targets[np.arange(len(targets)), probabilities.argmax(1)] & probabilities.any(1)

        def compute_losses(probabilities: Float32Array) -> Any:
            likelihoods = np.where(targets, probabilities, 1 - probabilities if is_independent else 1)
            return -np.log(likelihoods.clip(1e-12)).sum(1)

        return TestResults(
            np.array(labels, object)[targets.argmax(1)],
            check_predictions(baseline_probabilities),
            check_predictions(rescored_probabilities),
            rescored_probabilities.max(1),
            np.column_stack([compute_losses(baseline_probabilities), compute_losses(rescored_probabilities)]),
            0,
        )

    @staticmethod
    def from_table(
        score_table: ScoreTable, posteriors: Float32Array, sample: TrainingSample, is_independent: bool
    ) -> TestResults:
        def list_keys(labels: list[str], batch: ScoreBatch) -> list[tuple[frozenset[str], bytes]]:
            rows = batch.select_rows(batch.targets.any(1))
            return [
                (
                    frozenset(labels[index] for index in np.flatnonzero(targets)),
                    np.sort(scores).round(4).tobytes(),
                )
                for scores, targets in zip(rows.scores, rows.targets, strict=True)
            ]

        batch = build_score_batch(score_table, [])
        training_keys = {*list_keys(sample.labels, sample.batch)}
        overlap_count = sum(key in training_keys for key in list_keys(score_table.labels, batch))
        return TestResults.from_batch(score_table.labels, batch, posteriors, is_independent)._replace(
            seen_in_training=overlap_count
        )


def build_evaluation_report(results: Sequence[TestResults], title: str, model_report: Report) -> Report:
    labels, baseline_is_correct, is_correct, confidences, losses = (
        np.concatenate([result[field_index] for result in results]) for field_index in range(5)
    )
    overlap_count = sum(result.seen_in_training for result in results)
    gains = is_correct.astype(float) - baseline_is_correct
    margin = 1.96 * gains.std() / len(gains) ** 0.5
    metrics = {
        **summarize_accuracy(is_correct.tolist()),
        "baseline": baseline_is_correct.mean(),
        "gain": gains.mean(),
        "gain_low": gains.mean() - margin,
        "gain_high": gains.mean() + margin,
        "loss": losses[:, 1].mean(),
        "baseline_loss": losses[:, 0].mean(),
        "confidence": confidences.mean(),
        "calibration_error": compute_calibration_error(confidences.tolist(), is_correct.tolist()),
    }
    counts, baseline_counts, correct_counts = (
        Counter(labels[rows]) for rows in (slice(None), baseline_is_correct, is_correct)
    )
    listed_labels = sorted(
        counts, key=lambda label: (-abs(correct_counts[label] - baseline_counts[label]), label)
    )[:MAX_TABLE_ROWS]
    rows = [
        (
            label,
            f"{counts[label]:,}",
            f"{baseline_counts[label] / counts[label]:.1%}",
            f"{correct_counts[label] / counts[label]:.1%}",
            f"{(correct_counts[label] - baseline_counts[label]) / counts[label]:+.1%}",
        )
        for label in listed_labels
    ]
    table = Table(
        "Gain or loss for each label",
        "Those with the most rows changed first.",
        ["label", "rows", "before", "after", "gain"],
        rows,
    )
    report_metrics = {key: float(value) for key, value in metrics.items()} | {
        "rows": len(labels),
        "seen_in_training": overlap_count,
    }
    notes = [f"{overlap_count:,} test rows were also in the training data."] if overlap_count else []
    return Report(
        title,
        report_metrics | model_report.metrics,
        notes + model_report.notes,
        [table, *model_report.sections],
    )


class LabelChanges(NamedTuple):
    examples: list[tuple[str, ...]]
    transition_counts: Counter[tuple[str, str]]


def find_label_changes(
    score_table: ScoreTable, posteriors: Float32Array, fusion_weights: FusionWeights, is_independent: bool
) -> LabelChanges:
    if not score_table.labels:
        return LabelChanges([], Counter())
    old_labels = score_table.scores.argmax(1)
    new_labels = posteriors.argmax(1)
    rows = np.flatnonzero(
        (old_labels != new_labels) & posteriors.any(1) & (score_table.true_labels.codes < 0)
    )
    examples: list[tuple[str, ...]] = []
    for row in rows[:MAX_TABLE_ROWS]:
        old_label = old_labels[row]
        new_label = new_labels[row]
        context_index = score_table.contexts.codes[row]
        scores = np.exp(score_table.scores[row])
        probabilities = posteriors[row].clip(1e-12)
        score_logits, posterior_logits = (
            convert_to_logits(values, is_independent)
            for values in (score_table.scores[row], np.log(probabilities))
        )
        shifts = posterior_logits - fusion_weights.inverse_temperature * score_logits
        examples.append(
            (
                f"{score_table.source.location_unit} {score_table.source.row_numbers[row]}",
                score_table.contexts.categories[context_index] if context_index >= 0 else "(inferred)",
                f"{score_table.labels[old_label]}, {scores[old_label]:.0%}",
                f"{score_table.labels[new_label]}, "
                f"from {scores[new_label]:.0%} to {probabilities[new_label]:.0%}",
                f"the prior favours it {np.exp(shifts[new_label] - shifts[old_label]):,.1f} to 1"
                if posteriors[row, old_label]
                else f"the prior excludes {score_table.labels[old_label]}",
            )
        )
    return LabelChanges(
        examples,
        Counter(
            (score_table.labels[old_label], score_table.labels[new_label])
            for old_label, new_label in zip(old_labels[rows], new_labels[rows], strict=True)
        ),
    )


def _list_missing_names(names: list[str], prior_rows: Sequence[Row], column: str) -> list[str]:
    prior_names = {normalize_name(row[column]) for row in prior_rows}
    return [name for name in names if normalize_name(name) not in prior_names]


def list_prior_warnings(
    sample: TrainingSample,
    contexts: list[str],
    table: ProbabilityTable,
    fusion_weights: FusionWeights,
    prior_rows: Sequence[Row] | None,
) -> list[str]:
    """Return notes about the prior. `prior_rows` is None if a language model produced `table`."""
    batch = sample.batch
    has_context = ((batch.contexts >= 0) | (batch.groups >= 0)).any() and contexts
    notes = []
    if not has_context:
        notes.append("No row has a context, given or to infer, so there is no prior to apply.")
    if prior_rows is None and len(table) > 1 and np.ptp(table, axis=0).max() < 1e-3 / table.shape[1]:
        notes.append("The language model's table is flat; try another --prompt or --lm.")
    if has_context and batch.is_labeled.sum() < MIN_LABELED_ROWS:
        notes.append(
            f"With under {MIN_LABELED_ROWS} labels, the prior's weight is a cautious guess: "
            f"{fusion_weights.prior_weight:.2f}."
        )
    elif has_context and not fusion_weights.prior_weight:
        notes.append("The prior did not help on the labelled rows, so its weight is zero.")
    if fusion_weights.included_weight > MIN_NOTED_WEIGHT:
        notes.append(
            f"The scores already include the prior at a weight of {fusion_weights.included_weight:.2f}, "
            "so only what they lack is added."
        )
    if prior_rows and (missing_labels := _list_missing_names(sample.labels, prior_rows, "label")):
        notes.append(
            f"The prior lacks the labels {truncate_repr(missing_labels)}, "
            "so it neither favours nor doubts them."
        )
    if prior_rows and (missing_contexts := _list_missing_names(contexts, prior_rows, "context")):
        notes.append(
            f"The prior lacks the contexts {truncate_repr(missing_contexts)}, so it says nothing in them."
        )
    return notes


def describe_exclusions(batch: ScoreBatch, is_excluded: BoolArray) -> list[str]:
    notes = []
    if is_excluded.any():
        notes.append("A label with probability 0 in the prior is never the answer in that context.")
    if conflict_count := int((batch.targets & is_excluded).any(1).sum()):
        notes.append(
            f"In {conflict_count:,} rows the given label has probability 0 in the prior. "
            "They keep it; raise that probability if they are right."
        )
    return notes


def _format_extreme_ratios(labels: list[str], ratios: ProbabilityTable, sign: int) -> str:
    """List the labels with the highest `ratios` above 1, or with `sign` -1 the lowest below 1."""
    indices = np.argsort(-sign * ratios)[:MAX_LISTED_LABELS]
    return ", ".join(
        f"{labels[index]} ×{ratios[index]:.2g}" for index in indices if sign * (ratios[index] - 1) > 0
    )


def build_model_report(
    sample: TrainingSample,
    contexts: list[str],
    table: ProbabilityTable,
    fusion_weights: FusionWeights,
    label_changes: Sequence[LabelChanges],
    notes: list[str],
) -> Report:
    metrics = {
        "labels": len(sample.labels),
        "contexts": len(contexts),
        "prior_weight": float(fusion_weights.prior_weight),
        "temperature": 1 / fusion_weights.inverse_temperature,
    }
    transition_counts = sum(
        (changes.transition_counts for changes in label_changes), Counter[tuple[str, str]]()
    )
    listed_contexts = contexts[:MAX_TABLE_ROWS]
    ratios = (table / compute_marginal(table))[:MAX_TABLE_ROWS] if table.size else table
    prior_rows = [
        (
            context,
            _format_extreme_ratios(sample.labels, row, 1),
            _format_extreme_ratios(sample.labels, row, -1),
        )
        for context, row in zip(listed_contexts, ratios, strict=True)
    ]
    tables = [
        Table(
            "What changed, and why",
            "The first few rows.",
            ["", "context", "was", "is", "why"],
            [example for changes in label_changes for example in changes.examples][:MAX_TABLE_ROWS],
        ),
        Table(
            "Changes",
            "The commonest first.",
            ["from", "to", "rows"],
            [
                (*transition, f"{count:,}")
                for transition, count in transition_counts.most_common(MAX_TABLE_ROWS)
            ],
        ),
        Table(
            "The prior",
            "Each label's chance in a context, against its usual one.",
            ["context", "favours", "doubts"],
            prior_rows,
        ),
    ]
    sections: list[Section] = [table for table in tables if table.rows]
    if prior_rows:
        caption = (
            f"A row for each label, and a column for each of: {', '.join(listed_contexts)}. Red is favoured."
        )
        listed_labels = sample.labels[: 4 * MAX_TABLE_ROWS]
        sections.append(
            Heatmap(
                "The whole table",
                caption,
                listed_labels,
                [False] * len(listed_labels),
                np.tanh(np.log(ratios.T[: len(listed_labels)])),
            )
        )
    return Report("Rescorer", metrics, notes, sections)
