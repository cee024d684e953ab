"""Build the Translator's dictionary, notes and report."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from copy import deepcopy
from itertools import islice
from typing import Any

import numpy as np

from groundling.data.array_types import Float32Array
from groundling.data.column_table import format_cell
from groundling.data.schema import Row
from groundling.reporting.report import Report
from groundling.reporting.sections import ScatterPlot, Section, StateDiagram, Table, TableCell
from groundling.translate.candidate_ranker import AttributeGlosser, CandidateRanker
from groundling.translate.column_types import describe_types
from groundling.translate.logs import compute_cell_keys, take_cells, to_list
from groundling.translate.speaker_model import MAX_TRAINING_ROWS
from groundling.translate.translation_model import OTHER_LANGUAGE, TranslationModel

MAX_DISPLAYED_ENTRIES = 40
EXAMPLE_SITUATION_COUNT = 3
DEFAULT_ALTERNATIVE_COUNT = 4
MAX_PLOTTED_POINTS = 600
MAX_COLORS = 10
MIN_GOOD_COVERAGE = 0.8


def _build_entries(model: TranslationModel, language: str, method: str, top: int) -> list[Row]:
    """Return the dictionary entries for the utterances of `language`, most frequent first."""
    posterior = model.get_posterior(language)
    if not len(posterior.candidates):
        return []
    ranked = model.rank_translations(language, posterior.candidates, top or DEFAULT_ALTERNATIVE_COUNT, method)
    frequencies = posterior.candidate_counts / posterior.candidate_counts.sum()
    groups: dict[object, list[int]] = defaultdict(list)
    # If messages do not recur, group them by translation; the one of median confidence represents each group.
    keeps_all_candidates = (
        language == "text" or posterior.candidate_counts.mean() > 1.5 or len(ranked) <= MAX_DISPLAYED_ENTRIES
    )
    for index, translations in enumerate(ranked):
        top_translation = translations[0][0] if translations else None
        groups[index if keeps_all_candidates else top_translation].append(index)
    representatives = [
        sorted(indices, key=lambda index: ranked[index][0][1] if ranked[index] else 0)[len(indices) // 2]
        for indices in groups.values()
    ]
    utterances = take_cells(posterior.candidates, np.array(representatives))
    target_language = OTHER_LANGUAGE[language]
    features = posterior.speaker.encoder.compute_features(utterances)
    weights = np.concatenate([weights for _, weights, _ in posterior.iterate_blocks(features)])
    glosses = AttributeGlosser(posterior).rank_translations(features, 1)
    rows = []
    for index, indices, utterance, gloss, probe_weights in zip(
        representatives, groups.values(), to_list(utterances), glosses, weights, strict=False
    ):
        top_indices = np.argsort(-probe_weights, kind="stable")[:100] % posterior.sample.row_count
        top_indices = top_indices[: max(1, int((probe_weights > probe_weights.max() / 4).sum()))]
        situations = take_cells(posterior.sample.situations, top_indices)
        example_situations = [
            *dict(zip(compute_cell_keys(situations), to_list(situations), strict=True)).values()
        ]
        best_translation, confidence = ranked[index][0] if ranked[index] else (None, None)
        row = dict.fromkeys(OTHER_LANGUAGE) | {
            language: utterance,
            target_language: best_translation,
            "translated": target_language if ranked[index] else None,
        }
        row |= {
            "unexplained": not ranked[index],
            "confidence": confidence,
            "alternatives": [
                {target_language: translation, "confidence": score} for translation, score in ranked[index]
            ]
            or None,
            "share": round(float(frequencies[indices].sum()), 4),
            "facts": gloss[0][0] if gloss and ranked[index] else None,
            "evokes": example_situations[:EXAMPLE_SITUATION_COUNT] if ranked[index] else None,
            "filled": bool(ranked[index]),
        }
        rows.append(row)
    return sorted(deepcopy(rows), key=lambda row: -row["share"])


def build_dictionary(model: TranslationModel, method: str, top: int) -> list[Row]:
    return [row for language in model.logs for row in _build_entries(model, language, method, top)]


def abbreviate_value(value: Any) -> str:
    if isinstance(value, list) and value and isinstance(value[0], float):
        numbers = ", ".join(f"{number:.2g}" for number in value[:5])
        return f"[{numbers}, …]" if len(value) > 5 else f"[{numbers}]"
    return text if len(text := format_cell(value)) <= 60 else f"{text[:60]}…"


def _render_situation(situation: Any) -> TableCell:
    is_small = isinstance(situation, dict) and len(situation) <= 8
    return (
        StateDiagram({key: abbreviate_value(value) for key, value in situation.items()})
        if is_small
        else abbreviate_value(situation)
    )


def _build_dictionary_table(language: str, entries: Sequence[Row]) -> Table:
    target_language = OTHER_LANGUAGE[language]
    has_alternatives = target_language == "text"
    rows = []
    for entry in entries[:MAX_DISPLAYED_ENTRIES]:
        cells: list[TableCell] = [
            abbreviate_value(entry[language]),
            f"{entry['share']:.1%}",
            "(unexplained)" if entry["unexplained"] else abbreviate_value(entry[target_language]),
            "" if entry["unexplained"] else f"{entry['confidence']:.0%}",
        ]
        if has_alternatives:
            alternatives = (entry["alternatives"] or [])[1:]
            cells.append(
                "; ".join(abbreviate_value(alternative[target_language]) for alternative in alternatives)
            )
        examples = [*map(_render_situation, entry["evokes"] or [])]
        padding = [""] * (EXAMPLE_SITUATION_COUNT - len(examples))
        rows.append([*cells, entry["facts"] or "", *examples, *padding])
    columns = [language, "share", target_language, "confidence"]
    if has_alternatives:
        columns.append("runners-up")
    columns += ["facts", "evokes", "", ""]
    caption = f"The commonest {len(rows):,} of {len(entries):,} entries, with situations that each evokes."
    return Table(f"From {language} to {target_language}", caption, columns, rows)


def project_to_2d(points: Float32Array) -> Float32Array:
    """Project `points` onto their first two principal components."""
    centered = np.pad(points - points.mean(0), ((0, 0), (0, 2)))
    return centered @ np.linalg.svd(centered, full_matrices=False)[2][:2].T  # type: ignore[no-any-return]


def _build_scatter_plot(model: TranslationModel, method: str, entries: Sequence[Row]) -> list[Section]:
    sample = model.get_posterior("message").sample
    frequent_texts = [*dict.fromkeys(row["text"] for row in entries if row["filled"])][:MAX_COLORS]
    texts = [
        ranked[0][0] if ranked else None
        for ranked in model.rank_translations("message", sample.utterances[:MAX_PLOTTED_POINTS], 1, method)
    ]
    plotted_rows = np.flatnonzero([text in frequent_texts for text in texts])
    if len(plotted_rows) < 3:
        return []
    points = project_to_2d(
        model.situation_encoder.compute_features(take_cells(sample.situations, plotted_rows))
    )
    text_ids = np.array([frequent_texts.index(texts[index]) for index in plotted_rows])
    labels = [""] * len(plotted_rows)
    for text_id in np.unique(text_ids):
        members = np.flatnonzero(text_ids == text_id)
        labels[members[((points[members] - np.median(points[members], 0)) ** 2).sum(1).argmin()]] = (
            frequent_texts[text_id]
        )
    caption = "Logged situations on their two principal components, coloured by their message's translation."
    return [
        ScatterPlot(
            "Where the commonest are said",
            caption,
            labels,
            [False] * len(plotted_rows),
            points,
            text_ids.tolist(),
        )
    ]


def build_notes(model: TranslationModel) -> list[str]:
    notes = []
    if model.uses_glosses:
        notes.append("There is no human text, so messages are glossed by the situation's attributes.")
    for language, speaker in model.speakers.items():
        row_count = model.logs[language].row_count
        ranker = model.get_ranker(language)
        coverage = ranker.probe_coverage.mean() if isinstance(ranker, CandidateRanker) else 1
        if speaker.information == 0:
            notes.append(
                f"Beyond chance, the {language} carries nothing about the situation, so all is left "
                f"unexplained. If it should, give more than {row_count:,} rows."
            )
        if speaker.information is None:
            notes.append(
                f"{row_count:,} texts are too few to hold out, so a phrase that occurs once is not tested."
            )
        if coverage < MIN_GOOD_COVERAGE:
            notes.append(
                f"Only {coverage:.0%} of the situations with a {language} are like one with a "
                f"{OTHER_LANGUAGE[language]}. What is said of the others is left unexplained."
            )
        if row_count > MAX_TRAINING_ROWS:
            notes.append(f"The model of {language}s learned from a sample of {MAX_TRAINING_ROWS:,}.")
    if model.message_type:
        notes.append(describe_types(model.message_type, model.situation_encoder.types))
    return notes


def build_model_report(model: TranslationModel, method: str, predictions: Iterable[Row]) -> Report:
    if not model.logs:
        return Report("Translator", {"messages": 0})
    entries = {language: _build_entries(model, language, method, 0) for language in model.logs}
    metrics: dict[str, float] = {f"{language}s": log.row_count for language, log in model.logs.items()}
    for language, speaker in model.speakers.items():
        if speaker.information is not None:
            metrics[f"bits_in_a_{language}"] = speaker.information / np.log(2)
    metrics["unexplained_messages"] = float(
        sum(row["share"] for row in entries["message"] if row["unexplained"])
    )
    prediction_rows = [
        [
            abbreviate_value(row["message"]),
            abbreviate_value(row["text"]),
            row["translated"],
            f"{row['confidence']:.0%}",
        ]
        for row in islice(
            (row for row in islice(predictions, 100 * MAX_DISPLAYED_ENTRIES) if row["filled"]),
            MAX_DISPLAYED_ENTRIES // 4,
        )
    ]
    tables = [
        *(_build_dictionary_table(language, rows) for language, rows in entries.items()),
        Table(
            "Rows translated",
            "The first few.",
            ["message", "text", "filled in", "confidence"],
            prediction_rows,
        ),
    ]
    sections = [
        *_build_scatter_plot(model, method, entries["message"]),
        *(table for table in tables if table.rows),
    ]
    return Report("Translator", metrics, build_notes(model), sections)
