"""Belief accuracy on test rows, measured by speaker models that are independent of the Translator's."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from statistics import fmean
from typing import Any

import numpy as np

from groundling.core.metrics import compute_calibration_error, summarize_accuracy
from groundling.data.array_types import BoolArray
from groundling.errors import InputError
from groundling.reporting.report import Report
from groundling.translate.logs import (
    Cells,
    UtteranceLog,
    compute_cell_keys,
    concatenate_logs,
    take_cells,
    to_list,
)
from groundling.translate.speaker_model import (
    SituationPairs,
    SpeakerModel,
    TrainingConfig,
    build_situation_pairs,
    sample_log,
    train_speaker_models,
)
from groundling.translate.translation_model import OTHER_LANGUAGE, TranslationModel

SPEAKER_NAMES = {"message": "agent", "text": "human"}
MIN_EVALUATOR_ROWS = 50
MAX_TEST_ROWS = 20_000


@dataclass
class FoldResult:
    """The evaluation of one test set. `outcomes` maps each metric key to its value for each row."""

    outcomes: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    training_overlap_count: int = 0
    notes: list[str] = field(default_factory=list)


def _prefers_true_situation(evaluator: SpeakerModel, utterances: Cells, pairs: SituationPairs) -> BoolArray:
    """Return whether `evaluator` ranks each utterance's situation above its distractor."""
    embeddings = evaluator.embed_utterances(evaluator.encoder.compute_features(utterances))
    return np.vecdot(embeddings, evaluator.embed_contrasts(pairs)) > 0  # type: ignore[no-any-return]


def _count_training_overlap(model: TranslationModel, test_logs: dict[str, UtteranceLog]) -> int:
    """Count the test rows that also occur in the training log, and return the maximum over languages."""
    counts = []
    for language, log in test_logs.items():
        combined_log = concatenate_logs([log, model.logs[language]])
        keys = [
            *zip(
                compute_cell_keys(combined_log.utterances),
                compute_cell_keys(combined_log.situations),
                strict=True,
            )
        ]
        counts.append(sum(map({*keys[log.row_count :]}.__contains__, keys[: log.row_count])))
    return max(counts)


def _predict_top_translations(
    model: TranslationModel, language: str, log: UtteranceLog, method: str
) -> tuple[list[Any], list[float]]:
    top_pairs = [
        ranked[0] if ranked else (None, 0.0)
        for ranked in model.rank_translations(language, log.utterances, 1, method)
    ]
    return [translation for translation, _ in top_pairs], [confidence for _, confidence in top_pairs]


def _evaluate_glosses(
    result: FoldResult, model: TranslationModel, log: UtteranceLog, glosses: list[str | None]
) -> None:
    names, truth_table = model.situation_encoder.evaluate_predicates(log.situations)
    true_predicates = [{*" and ".join(compress(names, row)).split(" and ")} for row in truth_table.tolist()]
    for key, predictions in (("accuracy", glosses), ("baseline", glosses[1:] + glosses[:1])):
        result.outcomes[key] += [
            bool(gloss) and {*str(gloss).split(" and ")} <= row_predicates
            for gloss, row_predicates in zip(predictions, true_predicates, strict=True)
        ]
    result.notes.append("A gloss is right if all its facts hold. The baseline is another row's gloss.")


def _evaluate_utterances(evaluator: SpeakerModel, utterances: list[Any], pairs: SituationPairs) -> list[bool]:
    """Return whether each utterance identifies its situation. An abstention (None) is incorrect."""
    is_correct = np.zeros(len(utterances), bool)
    answered_rows = np.flatnonzero([value is not None for value in utterances])
    if len(answered_rows):
        is_correct[answered_rows] = _prefers_true_situation(
            evaluator,
            take_cells(utterances, answered_rows),
            SituationPairs(*(value[answered_rows] for value in pairs)),
        )
    return [*map(bool, is_correct)]


def evaluate_fold(
    model: TranslationModel, logs: dict[str, UtteranceLog], method: str, config: TrainingConfig
) -> FoldResult:
    rng = np.random.default_rng(config.seed)
    test_logs = {
        language: sample_log(logs[language], MAX_TEST_ROWS, rng)
        for language in model.logs
        if logs[language].row_count
    }
    if not test_logs:
        raise InputError(
            "no test row has a situation with a message or text of a trained language; add such rows"
        )
    result = FoldResult(training_overlap_count=_count_training_overlap(model, test_logs))
    evaluator_logs = {
        language: log
        for language, log in test_logs.items()
        if log.row_count >= MIN_EVALUATOR_ROWS and not model.uses_glosses
    }
    evaluators = train_speaker_models(
        evaluator_logs,
        model.situation_encoder,
        config._replace(phrases=model.lexicon, message_type=model.message_type or "auto"),
    )
    for language, log in test_logs.items():
        pairs = build_situation_pairs(log, model.situation_encoder, rng)
        target_language = OTHER_LANGUAGE[language]
        outcomes = result.outcomes
        translations, confidences = _predict_top_translations(model, language, log, method)
        outcomes[f"{SPEAKER_NAMES[language]}_to_{SPEAKER_NAMES[language]}"] += _evaluate_utterances(
            model.speakers[language], to_list(log.utterances), pairs
        )
        outcomes["confidence"] += confidences
        outcomes["unexplained"] += [translation is None for translation in translations]
        if model.uses_glosses:
            _evaluate_glosses(result, model, log, translations)
            continue
        evaluator = evaluators.get(target_language, model.speakers[target_language])
        for key in ("accuracy", f"{SPEAKER_NAMES[language]}_to_{SPEAKER_NAMES[target_language]}"):
            outcomes[key] += _evaluate_utterances(evaluator, translations, pairs)
        outcomes["direct"] += _evaluate_utterances(
            evaluator, _predict_top_translations(model, language, log, "direct")[0], pairs
        )
        outcomes["baseline"] += [0.5] * log.row_count
        if target_language not in evaluators:
            result.notes.append(
                f"Under {MIN_EVALUATOR_ROWS} test rows have a {target_language}, so the Translator's "
                f"own model judged translations into {target_language}s, which flatters them."
            )
    return result


def build_evaluation_report(folds: Sequence[FoldResult], title: str, model_report: Report) -> Report:
    outcomes = {
        key: [value for fold in folds for value in fold.outcomes[key]] for key in sorted(folds[0].outcomes)
    }
    is_correct = [*map(bool, outcomes.pop("accuracy"))]
    overlap_count = sum(fold.training_overlap_count for fold in folds)
    metrics = {
        **summarize_accuracy(is_correct),
        **{key: fmean(values) for key, values in outcomes.items() if values},
        "calibration_error": compute_calibration_error(outcomes["confidence"], is_correct),
        "translations": len(is_correct),
        "seen_in_training": overlap_count,
    }
    notes = [f"{overlap_count:,} test rows were also in the training data."] if overlap_count else []
    notes += dict.fromkeys(note for fold in folds for note in fold.notes)
    return Report(title, metrics, notes + model_report.notes, model_report.sections)
