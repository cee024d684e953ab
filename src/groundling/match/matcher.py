"""The Matcher, a few-shot sentence classifier that rejects sentences which match no label."""

from collections import Counter
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import batched, islice
from random import Random
from typing import Any, ClassVar, Self

import numpy as np

from groundling.core.cross_validation import format_title, partition, split_folds
from groundling.core.job import Job, interleave_groups
from groundling.core.model_store import SavedModel
from groundling.data.array_types import Float32Array
from groundling.data.corrections import record_prediction
from groundling.data.reading import Data, stream_rows
from groundling.data.schema import Row
from groundling.errors import InputError, NotFittedError
from groundling.match import reporting
from groundling.match.examples import Example, is_labeled, iter_examples, parse_text
from groundling.match.migration import migrate_state
from groundling.match.reporting import EvaluationResult
from groundling.reporting.report import Report
from groundling.runtime.progress import Deadline, track_progress
from groundling.text.embedding_cache import EmbeddingCache
from groundling.text.sentence_classifier import BATCH_SIZE, SentenceClassifier
from groundling.text.sentence_encoder import BAG_OF_WORDS, DEFAULT_ENCODER

MAX_SENTENCES = 100_000
ENCODING_BATCH_SIZE = 64
# Bounds on the number of sentences held out to calibrate the confidences.
MIN_VALIDATION_SIZE = 8
MAX_VALIDATION_SIZE = 200


@dataclass(kw_only=True, eq=False)
class Matcher(Job):
    """Maps any paraphrase to a known label, given rows of `text` and, for training, `label`.

    A label is any JSON value. The Matcher has the role of TALAR's translator (Pang et al., 2023), and
    needs as few as one sentence per label.

    Args:
        method: `"aligned"`, the only method.
        seed: The random seed, for the calibration sample and the cross-validation folds.
        top: The number of ranked `alternatives` to add to each prediction; 0 omits the column.
        minutes: The time limit of each call that learns, or None for no limit.
        workers: Accepted as in every job; the Matcher starts no worker processes.
        encoder: The sentence encoder: a Hugging Face model ID, a local directory, or `"words"` for
            bag-of-words features with no pretrained model.
        threshold: The predicted `label` is None unless the confidence exceeds this value, which is at
            least 0 and below 1.

    Raises:
        InputError: If a setting is out of range.
    """

    name: ClassVar[str] = "match"
    methods: ClassVar[tuple[str, ...]] = ("aligned",)
    explanations: ClassVar[tuple[str, ...]] = ("best",)
    adjustable: ClassVar[tuple[str, ...]] = ("threshold",)

    method: str = "aligned"
    encoder: str = DEFAULT_ENCODER
    threshold: float = 0.5

    def __post_init__(self) -> None:
        if not 0 <= self.threshold < 1:
            raise InputError(f"threshold must be at least 0 and below 1, got {self.threshold}")
        super().__post_init__()

    def _reset_state(self) -> None:
        self._set_examples([], EmbeddingCache(self.encoder))

    def _set_examples(
        self, examples: list[Example], embeddings: EmbeddingCache, confidence_scale: float | None = None
    ) -> None:
        self._examples = examples
        self._embeddings = embeddings
        self._labels_by_key = {example.label_key: example.label for example in reversed(examples)}
        self._label_keys = sorted(self._labels_by_key)
        self._classifier = self._build_classifier(examples) if examples else None
        self._confidence_scale = (
            self._estimate_confidence_scale() if confidence_scale is None else confidence_scale
        )

    def _build_classifier(self, examples: Sequence[Example]) -> SentenceClassifier:
        label_indices = {key: index for index, key in enumerate(self._label_keys)}
        return SentenceClassifier(
            [example.text for example in examples],
            [label_indices[example.label_key] for example in examples],
            self._embeddings,
        )

    def _estimate_confidence_scale(self) -> float:
        """Return accuracy divided by mean confidence on held-out sentences, smoothed and capped at 1.

        It is low if the labels are nearly independent of the texts. Each label keeps one training
        sentence.
        """
        examples = self._examples
        reserved_indices = {example.label_key: index for index, example in enumerate(examples)}.values()
        eligible_indices = sorted({*range(len(examples))} - {*reserved_indices})
        validation_indices = {
            *Random(self.seed).sample(eligible_indices, min(len(eligible_indices) // 4, MAX_VALIDATION_SIZE))
        }
        if len(validation_indices) < MIN_VALIDATION_SIZE:
            return 1.0
        classifier = self._build_classifier(
            [example for index, example in enumerate(examples) if index not in validation_indices]
        )
        probabilities = np.array(
            [*classifier.predict_proba([examples[index].text for index in sorted(validation_indices)])]
        )
        correct_count = sum(
            self._label_keys[label_index] == examples[index].label_key
            for index, label_index in zip(sorted(validation_indices), probabilities.argmax(1), strict=True)
        )
        return min(1.0, round((correct_count + 1) / (float(probabilities.max(1).sum()) + 1), 3))

    def _fit(self, rows: Data) -> None:
        self.teach(rows)

    def teach(self, rows: Data) -> Self:
        """Add labeled sentences to the model.

        Args:
            rows: Rows of `text` and `label`. Rows without a label are skipped.

        Returns:
            This Matcher.

        Raises:
            InputError: If a row is invalid, or the model would exceed 100,000 sentences.
        """
        deadline = Deadline.from_minutes(self.minutes)
        new_examples = interleave_groups(iter_examples(rows), lambda example: example.label_key)
        if len(self._examples) + len(new_examples) > MAX_SENTENCES:
            raise InputError(
                f"there are over {MAX_SENTENCES:,} labeled sentences; provide a sample for each label"
            )
        self._sync_encoder_name()
        batches = [*batched(new_examples, ENCODING_BATCH_SIZE, strict=False)]
        encoded_examples: list[Example] = []
        for batch in deadline.iter_until_expired(track_progress(batches, "Batches of sentences"), 1):
            self._embeddings.prefetch([example.text for example in batch], keep=True)
            encoded_examples += batch
        self._set_examples(
            sorted(self._examples + encoded_examples, key=lambda example: example[:2]), self._embeddings
        )
        return self

    def _sync_encoder_name(self) -> None:
        """Propagate `self.encoder`, which the user may set after loading to locate a local encoder."""
        self._embeddings.encoder.name = self.encoder

    @property
    def learned(self) -> int:
        """The number of labeled sentences in the model."""
        return len(self._examples)

    @property
    def labels(self) -> list[Any]:
        """The distinct labels, sorted by their text."""
        return [deepcopy(self._labels_by_key[key]) for key in self._label_keys]

    def _predict_proba(self, texts: Sequence[str]) -> Iterator[Float32Array]:
        """Yield each text's calibrated probabilities, in the order of `labels`."""
        if self._classifier is None:
            return iter([np.zeros(0, np.float32)] * len(texts))
        self._sync_encoder_name()
        return (
            (self._confidence_scale * probabilities.astype(float)).round(3)
            for probabilities in self._classifier.predict_proba(texts)
        )

    def fill(self, rows: Data) -> Iterator[Row]:
        """Predict lazily, as a stream of rows.

        Args:
            rows: Any rows. Those with `text` and no `label` receive a prediction.

        Yields:
            Each row, in order, with `label`, `best`, `confidence` and `filled`, and `alternatives` if
                `top` is set.
        """
        for batch in batched(
            track_progress(stream_rows(rows, self.name), "Matching"), BATCH_SIZE, strict=False
        ):
            for row, location in batch:
                self.check_clash(row, location)
            texts = ["" if is_labeled(row) else parse_text(row, location) for row, location in batch]
            probabilities = self._predict_proba([*filter(None, texts)])
            for (row, _), text in zip(batch, texts, strict=True):
                output_row = self._build_output_row(
                    row, next(probabilities) if text else np.zeros(0, np.float32)
                )
                yield record_prediction(row, output_row, self.name)

    def _build_output_row(self, row: Row, probabilities: Float32Array) -> Row:
        ranked = [
            {
                "label": deepcopy(self._labels_by_key[self._label_keys[index]]),
                "confidence": float(probabilities[index]),
            }
            for index in np.argsort(-probabilities, kind="stable")[: max(self.top, 1)]
        ]
        best_label, confidence = ranked[0].values() if ranked else (None, None)
        if is_labeled(row):
            label = row["label"]
        else:
            label = best_label if (confidence or 0) > self.threshold else None
        cleared_columns = dict.fromkeys(row.keys() & {"alternatives"}) if row.get("filled") is True else {}
        alternative_columns = {"alternatives": ranked or None} if self.top else cleared_columns
        return {
            **row,
            "label": label,
            "best": best_label,
            "confidence": confidence,
            **alternative_columns,
            "filled": bool(ranked),
        }

    def _evaluate_examples(self, test_examples: Sequence[Example]) -> list[EvaluationResult]:
        """Score `test_examples`. The baseline is an identical sentence's label, or the majority label."""
        if not self._examples:
            raise NotFittedError("Matcher is not fitted; call fit() with rows that have 'text' and 'label'")
        [(majority_key, _)] = Counter(example.label_key for example in self._examples).most_common(1)
        key_by_text = {example.text: example.label_key for example in self._examples}
        training_pairs = {example[:2] for example in self._examples}
        return [
            EvaluationResult(
                test_example,
                self._label_keys[probabilities.argmax()],
                float(probabilities.max()),
                bool(probabilities.max() > self.threshold),
                test_example.label_key in self._labels_by_key,
                key_by_text.get(test_example.text, majority_key),
                test_example[:2] in training_pairs,
            )
            for test_example, probabilities in zip(
                track_progress(test_examples, "Matching"),
                self._predict_proba([test_example.text for test_example in test_examples]),
                strict=True,
            )
        ]

    def evaluate(self, rows: Data) -> Report:
        """Score the predictions on test rows, without learning from them.

        Args:
            rows: Rows of `text` and `label`. A row with an unknown label counts as correct if it is
                rejected.

        Returns:
            A report of accuracy with its 95% interval, coverage, calibration error, and a baseline.

        Raises:
            InputError: If no row is labeled, or the Matcher is not fitted.
        """
        test_examples = [*iter_examples(rows)]
        if not test_examples:
            raise InputError("no test row has both 'text' and 'label'; provide labeled rows")
        return self._append_model_report(
            reporting.build_evaluation_report(self._evaluate_examples(test_examples), "Matcher: test")
        )

    def cross_validate(self, rows: Data, folds: int) -> Report:
        """Score new Matchers with these settings by stratified k-fold cross-validation.

        Args:
            rows: Rows of `text` and `label`.
            folds: The number of folds, from 2 to the number of labeled rows.

        Returns:
            The report of `evaluate`, pooled over the folds.
        """
        examples = [*iter_examples(rows)]
        labels = [example.label_key for example in examples]
        fold_matcher = type(self)(**self.settings)
        results = []
        for is_test in split_folds(len(examples), folds, self.seed, "labeled rows", labels):
            train_examples, test_examples = partition(examples, is_test)
            fold_matcher._set_examples(train_examples, fold_matcher._embeddings)
            results += fold_matcher._evaluate_examples(test_examples)
        return self._append_model_report(
            reporting.build_evaluation_report(results, format_title(self, folds))
        )

    def _append_model_report(self, evaluation: Report) -> Report:
        model_report = self.report()
        return replace(
            evaluation,
            notes=evaluation.notes + model_report.notes,
            sections=[*evaluation.sections, *model_report.sections],
        )

    def _find_colliding_examples(self) -> list[tuple[Example, Example]]:
        pairs = self._classifier.find_collisions() if self._classifier else []
        return [(self._examples[first], self._examples[second]) for first, second in pairs]

    def collisions(self) -> list[tuple[Any, Any]]:
        """Find labels that the Matcher cannot reliably distinguish.

        Returns:
            The pairs of labels that have nearly identical sentences.
        """
        return [(first.label, second.label) for first, second in self._find_colliding_examples()]

    def report(self, rows: Data = ()) -> Report:
        """Describe the labels and their collisions.

        Args:
            rows: Optional queries. The report displays the predictions for the first 40.

        Returns:
            The report.
        """
        queries = islice(
            (row for row, _ in stream_rows(rows, self.name) if not is_labeled(row)), reporting.MAX_TABLE_ROWS
        )
        report = reporting.build_model_report(
            self._examples,
            self._find_colliding_examples(),
            [row for row in self.fill(queries) if row["filled"]],
        )
        if self.encoder == BAG_OF_WORDS:
            report.notes.append("The encoder 'words' uses bag-of-words features, so synonyms do not match.")
        return report

    def _get_state(self) -> dict[str, Any]:
        return {
            "examples": self._examples,
            "embeddings": self._embeddings,
            "confidence_scale": self._confidence_scale,
        }

    def _set_state(self, state: dict[str, Any]) -> None:
        self.encoder = state["embeddings"].restore_encoder_name(self.encoder)
        self._set_examples(state["examples"], state["embeddings"], state["confidence_scale"])

    def _migrate_state(self, model: SavedModel) -> dict[str, Any]:
        return migrate_state(model)
