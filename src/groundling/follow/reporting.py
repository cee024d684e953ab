"""Evaluation reports and model reports for the Follower."""

import json
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from groundling.core.metrics import compute_calibration_error, summarize_accuracy
from groundling.errors import is_torch_installed
from groundling.follow.examples import Prediction, TransitionExample
from groundling.follow.grounding.rule_learner import RuleLearner
from groundling.follow.grounding.utterance import Words, tokenize_command
from groundling.follow.method_selector import MethodSelector
from groundling.follow.state.values import format_value, is_position, to_symbol
from groundling.reporting.report import Report
from groundling.reporting.sections import LineChart, StateDiagram, Table
from groundling.text.tokenization import tokenize

MAX_REPORTED_COMMANDS = 24
MAX_REPORTED_SPEAKERS = 6
MAX_REPORTED_WORDS = 15
MAX_REPORTED_RULES = 12


class EvaluationResult(NamedTuple):
    example: TransitionExample
    prediction: Prediction
    is_correct: bool
    is_baseline_correct: bool
    is_in_training: bool


def _canonicalize_state(state: str) -> str:
    return to_symbol(json.loads(state))


def evaluate_predictions(
    selector: MethodSelector, test_examples: Sequence[TransitionExample], predictions: Sequence[Prediction]
) -> list[EvaluationResult]:
    """Score `predictions` and a memorization baseline on `test_examples`.

    The baseline predicts the last training outcome of the same command and state, or else no change.
    """
    test_commands = {tokenize_command(example.text) for example in test_examples}
    outcomes_by_input: dict[tuple[Words, str], list[str]] = {}
    for example in selector.examples:
        if (words := tokenize_command(example.text)) in test_commands:
            outcomes_by_input.setdefault((words, _canonicalize_state(example.before)), []).append(
                _canonicalize_state(example.after)
            )
    results = []
    for example, prediction in zip(test_examples, predictions, strict=True):
        before, after = _canonicalize_state(example.before), _canonicalize_state(example.after)
        training_outcomes = outcomes_by_input.get((tokenize_command(example.text), before), [])
        baseline = training_outcomes[-1] if training_outcomes else before
        is_correct = selector.is_correct(example, prediction.after)
        is_baseline_correct = selector.is_correct(example, json.loads(baseline))
        results.append(
            EvaluationResult(example, prediction, is_correct, is_baseline_correct, after in training_outcomes)
        )
    return results


def build_evaluation_report(
    selector: MethodSelector, results: Sequence[EvaluationResult], title: str
) -> Report:
    correct_flags = [result.is_correct for result in results]
    confidences = [result.prediction.confidence for result in results]
    overlap_count = sum(result.is_in_training for result in results)
    metrics = {
        **summarize_accuracy(correct_flags),
        "baseline": fmean(result.is_baseline_correct for result in results),
        "confidence": fmean(confidences),
        "calibration_error": compute_calibration_error(confidences, correct_flags),
        "rows": len(results),
        "seen_in_training": overlap_count,
    }
    notes = []
    if overlap_count:
        notes.append(f"{overlap_count:,} of the {len(results):,} test rows were also in the training data.")
    sections: list[Table | LineChart] = []
    for table_title, is_correct in (("Followed rightly", True), ("Followed wrongly", False)):
        displayed = [result for result in results if result.is_correct == is_correct][
            : MAX_REPORTED_COMMANDS // 2
        ]
        examples = [
            result.example._replace(after="") if is_correct else result.example for result in displayed
        ]
        sections += _build_prediction_tables(
            table_title, examples, [result.prediction for result in displayed]
        )
    return Report(
        title,
        metrics,
        notes + list(_iter_warnings(selector)),
        sections + list(_build_model_sections(selector)),
    )


def build_model_report(
    selector: MethodSelector, queries: Sequence[TransitionExample], predictions: Sequence[Prediction]
) -> Report:
    coverage = selector.rule_learner.transition_model.coverage
    examples = selector.examples
    neural_learner = selector.neural_learner
    metrics: dict[str, float] = {
        "commands": len(examples),
        "speakers": len({example.speaker for example in examples}),
        "words": len({word for example in examples for word in tokenize(example.text.casefold())}),
    }
    if coverage.change_count:
        metrics |= {"transitions_sampled": coverage.sample_count, "explained": coverage.explained_fraction}
    if neural_learner:
        metrics |= {
            "codes": len(neural_learner.clusters.counts),
            "explained_by_codes": neural_learner.stats.explained_fraction,
        }
    if online_results := [
        is_correct for history in _get_correct_histories(selector) for is_correct in history
    ]:
        metrics["online_accuracy"] = fmean(online_results)
    sections = [
        *_build_prediction_tables("Commands followed", queries, predictions),
        *_build_training_tables(examples),
        *_build_model_sections(selector),
    ]
    return Report("Follower", metrics, list(_iter_warnings(selector)), sections)


def _get_correct_histories(selector: MethodSelector) -> list[list[bool]]:
    if selector.neural_learner and selector.selected_method == "neural":
        return [selector.neural_learner.stats.correct_history]
    return [speaker.correct_history for speaker in selector.rule_learner.speakers.values()]


def _iter_warnings(selector: MethodSelector) -> Iterator[str]:
    coverage = selector.rule_learner.transition_model.coverage
    if coverage.has_low_coverage and selector.selected_method == "rules":
        yield (
            f"This world is beyond the rules: no rule explains {coverage.unexplained_count:,} of its "
            f"{coverage.change_count:,} sampled changes, so commands for such changes will be followed "
            "wrongly."
        )
        if not is_torch_installed():
            yield "Neural codes may do better; they need the extra torch: pip install 'groundling[torch]'."
    yield from selector.iter_selection_notes()
    if selector.neural_learner:
        from groundling.follow.neural import reporting

        yield from reporting.iter_warnings(selector.neural_learner)
    if (coverage.sample_count or selector.neural_learner) and not selector.examples:
        yield "No command has been taught, so answers rest on experience alone."


def _build_prediction_tables(
    title: str, examples: Sequence[TransitionExample], predictions: Sequence[Prediction]
) -> Iterator[Table]:
    rows: list[list[str | StateDiagram]] = []
    for example, prediction in zip(examples, predictions, strict=True):
        before = json.loads(example.before)
        expected = [StateDiagram(json.loads(example.after), before)] if example.after else []
        predicted = StateDiagram(prediction.after, before)
        rows.append(
            [
                StateDiagram(before),
                _format_command(example),
                predicted,
                *expected,
                f"{prediction.confidence:.0%}",
                prediction.rule,
            ]
        )
    if rows:
        expected_columns = ["expected"] if examples[0].after else []
        columns = ["before", "command", "answer", *expected_columns, "confidence", "rule"]
        yield Table(title, f"The first {len(rows)}. Changed cells are marked.", columns, rows)


def _format_command(example: TransitionExample) -> str:
    return f"{example.speaker}: {example.text}" if example.speaker else example.text


def _build_training_tables(examples: Sequence[TransitionExample]) -> Iterator[Table]:
    rows = []
    for example in examples[: MAX_REPORTED_COMMANDS // 4]:
        before, after = json.loads(example.before), json.loads(example.after)
        rows.append((StateDiagram(before), _format_command(example), StateDiagram(after, before)))
    if rows:
        yield Table("Commands taught", f"The first {len(rows)}.", ["before", "command", "after"], rows)


def _build_model_sections(selector: MethodSelector) -> Iterator[Table | LineChart]:
    if any(histories := _get_correct_histories(selector)):
        yield _build_learning_curve(histories)
    if selector.neural_learner and selector.selected_method == "neural":
        from groundling.follow.neural import reporting

        yield from reporting.build_code_tables(selector.neural_learner)
    else:
        yield from _build_rule_tables(selector.rule_learner)


def _build_rule_tables(learner: RuleLearner) -> Iterator[Table]:
    transition_model = learner.transition_model
    if transition_model.templates:
        rules = [(f"{frequency:.1%}", str(rule)) for rule, frequency in transition_model.templates.items()][
            :MAX_REPORTED_RULES
        ]
        caption = "The commonest kinds of change, each shown by its commonest instance."
        yield Table("Rules found", caption, ["share", "rule"], rules)
    speakers_by_count = sorted(learner.speakers.items(), key=lambda item: -len(item[1].correct_history))
    word_rows = [
        row for name, _ in speakers_by_count[:MAX_REPORTED_SPEAKERS] for row in _iter_word_rows(learner, name)
    ]
    if word_rows:
        caption = "What the commonest words name, with the chance that they do."
        first_column = 1 if list(learner.speakers) == [""] else 0  # omit an unnamed single speaker
        columns = ["speaker", "word", "uses", "meaning"]
        yield Table("Words", caption, columns[first_column:], [row[first_column:] for row in word_rows])
    coverage = transition_model.coverage
    if coverage.unexplained_examples:
        caption = (
            f"{coverage.unexplained_count:,} of {coverage.change_count:,} sampled changes. Here are some."
        )
        diagrams = [
            (StateDiagram(before), StateDiagram(after, before))
            for before, after in coverage.unexplained_examples
        ]
        yield Table("Transitions that no rule explains", caption, ["before", "after"], diagrams)


def _build_learning_curve(histories: list[list[bool]]) -> LineChart:
    max_length = max(map(len, histories))
    bins = np.array_split(np.arange(max_length), min(max(max_length // 8, 1), 15))
    accuracies = [
        fmean(is_correct for history in histories for is_correct in history[indices[0] : indices[-1] + 1])
        for indices in bins
    ]
    caption = "Each command was answered before it was learned from."
    bin_ends = [int(indices[-1]) + 1 for indices in bins]
    return LineChart(
        "Learning curve", caption, "commands taught by a speaker", bin_ends, {"followed rightly": accuracies}
    )


def _iter_word_rows(learner: RuleLearner, speaker: str) -> Iterator[tuple[str, ...]]:
    vocabulary = build_vocabulary(learner, speaker)
    counts = learner.speakers[speaker].language_model.command_history.word_counts
    for word in sorted(vocabulary, key=lambda word: -counts[word])[:MAX_REPORTED_WORDS]:
        meanings = [f"{meaning} ({probability:.0%})" for meaning, probability in vocabulary[word].items()]
        yield speaker, word, f"{counts[word]:,}", ", ".join(meanings) or "nothing on its own"


def build_vocabulary(learner: RuleLearner, speaker: str | None = None) -> dict[str, dict[str, float]]:
    """Return each word's meanings with their probabilities, averaged over the speakers who use the word."""
    entries_by_word: dict[str, list[dict[str, float]]] = {}
    commands = {
        (example.speaker, example.text) for example in learner.examples if speaker in (None, example.speaker)
    }
    for name, word in sorted(
        {(name, token.casefold()) for name, text in commands for token in tokenize(text)}
    ):
        entries_by_word.setdefault(word, []).append(
            learner.speakers[name].language_model.scorer.lexicon.get(word, {})
        )
    vocabulary = {}
    for word in sorted(entries_by_word):
        values = dict.fromkeys(value for meanings in entries_by_word[word] for value in meanings)
        probabilities = {
            _describe_value(value): fmean(meanings.get(value, 0) for meanings in entries_by_word[word])
            for value in values
        }
        vocabulary[word] = dict(sorted(probabilities.items(), key=lambda item: -item[1]))
    return vocabulary


_REWRITE_TAG_NAMES = {
    "": "delete",
    "_": "replace",
    "@_": "insert after",
    "_@": "insert before",
    "_@_": "surround",
    "@@": "repeat",
    "ba": "swap",
    "a": "delete the second",
    "b": "delete the first",
    "a_": "replace the second",
    "_b": "replace the first",
}


def _describe_value(value: str) -> str:
    """Return the display text of a lexicon value: a tag, a position or a symbol."""
    if value[0] == "~":
        operator, _, tag = value[1:].partition(" ")
        if operator == "rewrite":
            return _REWRITE_TAG_NAMES.get(tag, tag)
        return tag if operator in ("reorder", "travel", "convert") else value[1:]
    if is_position(value):
        position, _, attribute = value.partition(" ")
        return f"{format_value(position)} {attribute}" if attribute else f"number {format_value(position)}"
    return value
