"""The Translator, which translates between agents' messages and human text."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from groundling.core.cross_validation import format_title, split_folds
from groundling.core.job import Job
from groundling.core.model_store import SavedModel
from groundling.data.array_types import BoolArray
from groundling.data.corrections import record_prediction
from groundling.data.reading import Data, to_rows
from groundling.data.rows import RowSource
from groundling.data.schema import Row
from groundling.errors import InputError, NotFittedError
from groundling.reporting.report import Report
from groundling.runtime.progress import Deadline, track_progress
from groundling.translate import evaluation, reporting
from groundling.translate.belief_scores import PUBLISHED_METHODS
from groundling.translate.column_types import SituationType, check_types
from groundling.translate.log_validation import locate_message_errors, read_logs
from groundling.translate.logs import LANGUAGES, ColumnReader, UtteranceLog, concatenate_logs
from groundling.translate.migration import migrate_state
from groundling.translate.situation_encoder import SituationEncoder
from groundling.translate.speaker_model import TrainingConfig
from groundling.translate.translation_model import OTHER_LANGUAGE, TranslationModel

CHUNK_SIZE = 16_384  # rows translated at once


@dataclass(kw_only=True, eq=False)
class Translator(Job):
    """Translates between agents' messages and human text, without paired examples.

    It is fitted on rows that have a `situation` and either a `message` or a `text`, and optionally a
    `distractor`. Two utterances are translations of each other if they induce the same belief about the
    situation in a listener (Andreas, Dragan and Klein, 2017).

    Args:
        method: The score that ranks translations. `belief` is the probability that a listener chooses the
            true situation over a distractor. `paper` and `released` are the scores of the paper and of its
            released code, and `direct` is co-occurrence. It can be changed after fitting.
        phrases: The phrases to translate into. By default, they are extracted from the texts.
        message_type: `characters`, `tokens` or `vector`. `auto` detects it from the whole column.
        situation_type: `categories` or `numbers`, or a mapping from attribute names to those. `auto`
            detects the type of each attribute.
        seed: The random seed.
        top: The number of ranked `alternatives` in each prediction, or 0 for none.
        minutes: The time limit of each call that trains, or None for no limit.
        workers: The number of threads, or None for one per core.
    """

    name: ClassVar[str] = "translate"
    methods: ClassVar[tuple[str, ...]] = ("belief", *PUBLISHED_METHODS)
    explanations: ClassVar[tuple[str, ...]] = ("translated", "unexplained")
    adjustable: ClassVar[tuple[str, ...]] = ("method",)

    method: str = "belief"
    phrases: Sequence[str] = ()
    message_type: str = "auto"
    situation_type: SituationType = "auto"

    def __post_init__(self) -> None:
        if isinstance(self.phrases, str):
            raise InputError(f"phrases must be a list of strings, got the string {self.phrases!r}")
        self.phrases = list(self.phrases)
        check_types(self.message_type, self.situation_type)
        super().__post_init__()

    def _reset_state(self) -> None:
        self._model = TranslationModel({}, SituationEncoder([], []), {}, self.seed)
        self._training_row_count = 0

    def _build_training_config(self) -> TrainingConfig:
        return TrainingConfig(
            self.seed,
            Deadline.from_minutes(self.minutes),
            self.workers,
            self.phrases,
            self.message_type,
            self.situation_type,
        )

    def _read_logs(self, rows: Data) -> tuple[dict[str, UtteranceLog], int]:
        reference_situations = next((log.situations for log in self._model.logs.values()), [])
        return read_logs(
            to_rows(rows, self.name), reference_situations, self._model.message_type or self.message_type
        )

    def _fit(self, rows: Data) -> None:
        self.teach(rows)

    def teach(self, rows: Data) -> Self:
        """Add `rows` to the logs, and refit the model on all of them.

        Args:
            rows: Rows with a `situation` and a `message` or `text`. Other rows are ignored.

        Returns:
            This Translator.

        Raises:
            InputError: If a row is invalid, or the logs are not comparable. The model is then unchanged.
        """
        new_logs, row_count = self._read_logs(rows)
        old_logs = self._model.logs
        logs = {
            language: concatenate_logs(
                [
                    logs_by_language[language]
                    for logs_by_language in (old_logs, new_logs)
                    if language in logs_by_language
                ]
            )
            for language in LANGUAGES
        }
        if row_count:
            self._model = TranslationModel.fit(
                {language: log for language, log in logs.items() if log.row_count},
                self._build_training_config(),
            )
            self._training_row_count += row_count
        return self

    @property
    def learned(self) -> int:
        return self._training_row_count

    @property
    def lexicon(self) -> list[str]:
        """The phrases that messages are translated into."""
        return self._model.lexicon

    @property
    def resolved_message_type(self) -> str | None:
        """The `message_type` with which every message is read; None before training."""
        return self._model.message_type

    @property
    def resolved_situation_types(self) -> dict[str, str]:
        """The type of each attribute, by name: `categories` or `numbers`."""
        return self._model.situation_encoder.types

    @property
    def notes(self) -> list[str]:
        return reporting.build_notes(self._model)

    def fill(self, rows: Data) -> Iterator[Row]:
        for source in to_rows(rows, self.name).sources:
            translations = self._translate_source(source)
            for row, location in source.stream_rows():
                self.check_clash(row, location)
                yield record_prediction(row, self._build_output_row(row, *next(translations)), self.name)

    def _translate_source(self, source: RowSource) -> Iterator[tuple[str | None, list[tuple[Any, float]]]]:
        """Yield each row's missing column, or None, and the ranked translations for that column."""
        reader = ColumnReader(source, LANGUAGES, self._model.message_type or self.message_type)
        row_masks = {
            language: reader.has_value(language) & ~reader.has_value(OTHER_LANGUAGE[language])
            for language in LANGUAGES
        }
        ranked = {
            language: self._translate_column(reader, language, row_masks[language]) for language in LANGUAGES
        }
        for is_message, is_text in zip(
            *(row_masks[language].tolist() for language in LANGUAGES), strict=True
        ):
            if is_message:
                yield "text", next(ranked["message"])
            elif is_text:
                yield "message", next(ranked["text"])
            else:
                yield None, []

    def _translate_column(
        self, reader: ColumnReader, language: str, row_mask: BoolArray
    ) -> Iterator[list[tuple[Any, float]]]:
        utterances = reader.read_cells(language, row_mask)
        for start in track_progress(range(0, len(utterances), CHUNK_SIZE), "Batches of rows"):
            with locate_message_errors(reader, row_mask, start):
                yield from self._model.rank_translations(
                    language, utterances[start : start + CHUNK_SIZE], self.top or 1, self.method, self.workers
                )

    def _build_output_row(self, row: Row, missing_column: str | None, ranked: list[tuple[Any, float]]) -> Row:
        if missing_column == "message":
            ranked = deepcopy(ranked)
        best_translation, confidence = ranked[0] if ranked else (None, None)
        added_cells: Row = (
            {missing_column: best_translation}
            if missing_column and (ranked or row.get("filled") is True)
            else {}
        )
        added_cells |= {
            "translated": missing_column if ranked else None,
            "unexplained": missing_column is not None and not ranked,
            "confidence": confidence,
        }
        if self.top or (row.get("filled") is True and "alternatives" in row):
            added_cells["alternatives"] = [
                {missing_column: translation, "confidence": score}
                for translation, score in ranked[: self.top]
            ] or None
        return {
            **row,
            **({missing_column: None} if missing_column and missing_column not in row else {}),
            **added_cells,
            "filled": bool(ranked),
        }

    def dictionary(self) -> list[Row]:
        """Return the dictionary in both directions.

        Returns:
            A row for each representative message, followed by a row for each phrase. Besides the columns
                of a prediction, a row has its frequency in the log (`share`), the predicates that it makes
                probable (`facts`), and example situations (`evokes`).
        """
        return reporting.build_dictionary(self._model, self.method, self.top)

    def evaluate(self, rows: Data) -> Report:
        """Measure belief accuracy: how often a translation ranks the true situation above its distractor.

        Args:
            rows: Test rows, with the same columns as the training rows. The evaluating speaker model of a
                language is fitted on them if there are at least 50.

        Returns:
            A report with `accuracy`, its confidence interval and baselines. An abstention is incorrect.

        Raises:
            InputError: If the Translator is not fitted, or no test row is usable.
        """
        if not self.learned:
            raise NotFittedError("Translator is not fitted; call fit() with rows that have a 'situation'")
        result = evaluation.evaluate_fold(
            self._model, self._read_logs(rows)[0], self.method, self._build_training_config()
        )
        return evaluation.build_evaluation_report([result], "Translator: test", self.report())

    def cross_validate(self, rows: Data, folds: int) -> Report:
        """Measure belief accuracy by cross-validation, without changing this Translator.

        Args:
            rows: Rows with the columns that `fit` takes. The log of each language is split separately.
            folds: The number of folds, from 2 to the number of rows in the smaller log.

        Returns:
            A report with the metrics of `evaluate`, pooled over the folds.
        """
        logs, _ = read_logs(to_rows(rows, self.name), [], self.message_type)
        logs = {language: log for language, log in logs.items() if log.row_count} or logs
        masks = {
            language: split_folds(log.row_count, folds, self.seed, "rows in a log")
            for language, log in logs.items()
        }
        results = []
        for fold in range(folds):
            train_logs, test_logs = (
                {
                    language: log.select_rows(np.flatnonzero(masks[language][fold] == is_test))
                    for language, log in logs.items()
                }
                for is_test in (False, True)
            )
            config = self._build_training_config()
            model = TranslationModel.fit(train_logs, config)
            results.append(evaluation.evaluate_fold(model, test_logs, self.method, config))
        return evaluation.build_evaluation_report(results, format_title(self, folds), self.report())

    def report(self, rows: Data = ()) -> Report:
        return reporting.build_model_report(self._model, self.method, self.fill(rows))

    def _get_state(self) -> dict[str, Any]:
        return {"model": self._model, "row_count": self._training_row_count}

    def _set_state(self, state: dict[str, Any]) -> None:
        self._model = state["model"]
        self._training_row_count = state["row_count"]

    def _migrate_state(self, model: SavedModel) -> dict[str, Any]:
        return migrate_state(model)
