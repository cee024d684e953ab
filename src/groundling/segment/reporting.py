"""A Segmenter's reports: metrics, timelines, the table of skills and the least confident episodes."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from groundling.data.episodes.episode import Episode, EpisodePrediction, Span
from groundling.reporting.report import Report
from groundling.reporting.sections import Table, Timeline, TimelineGroup, TimelineSpan
from groundling.segment.features.numeric_features import compute_moving_average
from groundling.segment.labels.label_templates import split_words
from groundling.segment.metrics import compute_span_metrics, split_evenly
from groundling.segment.skill_model import SkillModel

MAX_TIMELINES = 6
MAX_UNCERTAIN_EPISODES = 10
EXAMPLES_PER_SKILL = 3
MAX_PLOTTED_CHANNELS = 6
PLOT_POINT_COUNT = 500
MAX_TIMELINE_SPANS = 400
LOW_CONFIDENCE = 0.6


class EpisodeResult(NamedTuple):
    """An annotated test episode, and the prediction made without its annotations."""

    episode: Episode
    prediction: EpisodePrediction
    expected_skills: list[int]  # the skill of each annotated sentence; -1 if it has no known word
    predicted_skills: list[int]
    baseline_plan: Sequence[str]
    is_in_training: bool


def _to_labeled_spans(
    spans: Sequence[Span], labels: Sequence[Hashable] | None = None
) -> list[tuple[int, int, Hashable]]:
    span_labels = [split_words(span.text) for span in spans] if labels is None else labels
    return [(span.start, span.end, label) for span, label in zip(spans, span_labels, strict=True)]


def _compute_metrics(results: Sequence[EpisodeResult]) -> dict[str, float]:
    metrics: dict[str, float] = {"episodes": len(results)}
    if with_spans := [result for result in results if result.episode.spans]:
        expected_spans = [_to_labeled_spans(result.episode.spans) for result in with_spans]
        baseline_spans = [
            split_evenly([*map(split_words, r.baseline_plan or [""])], len(r.episode)) for r in with_spans
        ]
        baseline = compute_span_metrics([*zip(expected_spans, baseline_spans, strict=True)])
        metrics |= compute_span_metrics(
            [
                (expected, _to_labeled_spans(r.prediction.spans))
                for expected, r in zip(expected_spans, with_spans, strict=True)
            ]
        )
        by_skill = compute_span_metrics(
            [
                (
                    _to_labeled_spans(r.episode.spans, r.expected_skills),
                    _to_labeled_spans(r.prediction.spans, r.predicted_skills),
                )
                for r in with_spans
            ]
        )
        metrics |= {"skill_accuracy": by_skill["accuracy"], "skill_f1": by_skill["f1"]}
        metrics |= {"baseline": baseline["accuracy"], "baseline_boundary_f1": baseline["boundary_f1"]}
    if with_plans := [result for result in results if not result.episode.spans]:

        def compute_plan_accuracy(get_plan: Callable[[EpisodeResult], Sequence[str]]) -> float:
            return fmean(
                [*map(split_words, get_plan(r))] == [*map(split_words, r.episode.plan)] for r in with_plans
            )

        metrics["plan_accuracy"] = compute_plan_accuracy(
            lambda r: r.prediction.plan or [span.text for span in r.prediction.spans]
        )
        metrics["plan_skill_accuracy"] = fmean(
            bool(r.predicted_skills) and r.expected_skills == r.predicted_skills for r in with_plans
        )
        metrics["plan_baseline"] = compute_plan_accuracy(lambda result: result.baseline_plan)
    metrics["confidence"] = fmean(result.prediction.confidence or 0 for result in results)
    return metrics | {"seen_in_training": sum(result.is_in_training for result in results)}


def compute_signal_preview(skill_model: SkillModel, episode: Episode) -> list[list[float]]:
    """Return the channels whose moving averages vary most, or the action heads, scaled to [0, 1]."""
    if skill_model.featurizer.is_symbolic:
        values = np.array(
            [[action.head] for action in skill_model.featurizer.extract_actions(episode)], np.float32
        )
        values = values[np.arange(PLOT_POINT_COUNT) * len(values) // PLOT_POINT_COUNT]
    else:
        values = skill_model.featurizer.extract_signals(episode)
        smoothed_std = compute_moving_average(values.astype(float), len(values) // 20 | 1).std(axis=0)
        sampled_steps = np.linspace(0, len(values) - 1, PLOT_POINT_COUNT).astype(int)
        values = values[sampled_steps][:, np.argsort(-smoothed_std)[:MAX_PLOTTED_CHANNELS]]
    lines: list[list[float]] = ((values - values.min()) / (np.ptp(values) + 1e-9)).T.tolist()
    return lines


def _build_timelines(
    skill_model: SkillModel, predictions: Sequence[tuple[Episode, EpisodePrediction]], with_annotations: bool
) -> TimelineGroup:
    def build_timeline_spans(
        episode: Episode, spans: Sequence[Span], confidences: Sequence[float]
    ) -> list[TimelineSpan]:
        span_skills = skill_model.classify_sentences(episode, [span.text for span in spans])
        return [
            TimelineSpan(*span, skill, confidence)
            for span, skill, confidence in zip(
                spans[:MAX_TIMELINE_SPANS], span_skills, confidences, strict=False
            )
        ]

    timelines = []
    for episode, prediction in predictions:
        rows = {"found": build_timeline_spans(episode, prediction.spans, prediction.confidences)}
        if with_annotations:
            rows = {"given": build_timeline_spans(episode, episode.spans, [1.0] * len(episode.spans))} | rows
        title = f"Episode {episode.name}: {episode.goal}" if episode.goal else f"Episode {episode.name}"
        timelines.append(Timeline(title, len(episode), rows, compute_signal_preview(skill_model, episode)))
    caption = (
        "Each colour is a skill, with the signal beneath. The line under a span is as long as its confidence."
    )
    return TimelineGroup("Timelines", f"{caption} The least certain come last.", timelines)


def _build_skill_table(
    skill_model: SkillModel, predictions: Sequence[tuple[Episode, EpisodePrediction]]
) -> Table:
    spans_by_skill: dict[int, list[tuple[float, Episode, Span]]] = {}
    for episode, prediction in predictions:
        span_skills = skill_model.classify_sentences(episode, [span.text for span in prediction.spans])
        for skill, span, confidence in zip(
            span_skills, prediction.spans, prediction.confidences, strict=True
        ):
            spans_by_skill.setdefault(skill, []).append((confidence, episode, span))
    rows = []
    for skill, sentences in sorted(skill_model.label_generator.sentences_by_skill.items()):
        name, *paraphrases = skill_model.label_generator.list_paraphrases(skill)
        occurrences = sorted(
            spans_by_skill.get(skill, []), key=lambda occurrence: (occurrence[0] == 1, -occurrence[0])
        )
        median_length = (
            f"{median(span.end - span.start for *_, span in occurrences):,.0f}" if occurrences else ""
        )
        examples = "; ".join(
            f"episode {e.name}, {span.start:,} to {span.end:,}"
            for _, e, span in occurrences[:EXAMPLES_PER_SKILL]
        )
        rows.append(
            [
                name,
                "; ".join(paraphrases[:EXAMPLES_PER_SKILL]),
                f"{len(sentences):,}",
                f"{len(occurrences):,}",
                median_length,
                examples,
            ]
        )
    columns = ["skill", "also worded", "sentences", "spans", "usual steps", "clearest examples"]
    return Table("Skills", "Each label is a skill. Free text is clustered into skills.", columns, rows)


def _build_uncertainty_table(predictions: Sequence[tuple[Episode, EpisodePrediction]]) -> Table:
    rows = []
    for episode, prediction in predictions[:MAX_UNCERTAIN_EPISODES]:
        confidence, (start, end, text) = min(zip(prediction.confidences, prediction.spans, strict=True))
        rows.append(
            [episode.name, f"{prediction.confidence:.0%}", f"{text}, {start:,} to {end:,} ({confidence:.0%})"]
        )
    return Table(
        "Least certain episodes", "Check these first.", ["episode", "confidence", "weakest span"], rows
    )


def _build_sections(
    skill_model: SkillModel | None,
    predictions: Sequence[tuple[Episode, EpisodePrediction]],
    with_annotations: bool,
) -> list[Table | TimelineGroup]:
    sections: list[Table | TimelineGroup] = []
    segmented = [(episode, prediction) for episode, prediction in predictions if prediction.spans]
    by_confidence = sorted(
        (pair for pair in segmented if pair[1].confidence is not None),
        key=lambda pair: pair[1].confidence or 0,
    )
    if skill_model:
        ranked = by_confidence or segmented
        indices = np.unique(np.linspace(0, len(ranked) - 1, min(MAX_TIMELINES, len(ranked))).astype(int))[
            ::-1
        ]
        if segmented:
            sections.append(
                _build_timelines(skill_model, [ranked[index] for index in indices], with_annotations)
            )
        sections.append(_build_skill_table(skill_model, segmented))
        if by_confidence:
            sections.append(_build_uncertainty_table(by_confidence))
    if plans := [(e.goal, "; ".join(p.plan), f"{p.confidence:.0%}") for e, p in predictions if p.plan]:
        sections.append(
            Table(
                "Plans",
                "From the goal alone.",
                ["goal", "plan", "confidence"],
                plans[: 2 * MAX_UNCERTAIN_EPISODES],
            )
        )
    return sections


def build_evaluation_report(
    skill_model: SkillModel | None, results: Sequence[EpisodeResult], title: str
) -> Report:
    metrics = _compute_metrics(results)
    notes = []
    if "baseline" in metrics:
        notes.append("The baseline cuts a usual annotated plan into equal lengths.")
    if skill_model and skill_model.lexicon.is_free_text:
        notes.append(
            "These sentences are free text, which seldom matches word for word. Go by the skill figures."
        )
    if metrics["seen_in_training"]:
        notes.append(f"{metrics['seen_in_training']:,} test episodes were also annotated in training.")
    return Report(
        title,
        metrics,
        notes,
        [*_build_sections(skill_model, [(r.episode, r.prediction) for r in results], True)],
    )


def build_model_report(
    skill_model: SkillModel | None,
    training_episodes: Sequence[Episode],
    predictions: Sequence[tuple[Episode, EpisodePrediction]],
) -> Report:
    counts = Counter("spans" if e.spans else "plan" if e.plan else "unannotated" for e in training_episodes)
    metrics: dict[str, float] = {
        "skills": len(skill_model.label_generator.sentences_by_skill) if skill_model else 0,
        "episodes_with_spans": counts["spans"],
        "episodes_with_plans": counts["plan"],
        "episodes_without": counts["unannotated"],
    }
    notes = list(skill_model.featurizer.notes) if skill_model else []
    if training_episodes and counts["unannotated"] == len(training_episodes):
        notes.append(
            "No episode is annotated, so the skills are unnamed. Name them with --name, or annotate a few."
        )
    if confidences := [
        prediction.confidence for _, prediction in predictions if prediction.confidence is not None
    ]:
        metrics["confidence"] = fmean(confidences)
        if metrics["confidence"] < LOW_CONFIDENCE:
            notes.append("Confidence is low. `groundling suggest` names episodes to annotate.")
    return Report("Segmenter", metrics, notes, [*_build_sections(skill_model, predictions, False)])
