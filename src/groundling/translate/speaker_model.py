"""The speaker model of one language, with its held-out information about the situation."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from groundling.data.array_types import BoolArray, Float32Array, IntArray
from groundling.data.serialization import serializable
from groundling.runtime.parallel import parallel_map, resolve_worker_count
from groundling.runtime.progress import Deadline
from groundling.translate.column_types import SituationType
from groundling.translate.dual_encoder import (
    MAX_VALIDATION_ROWS,
    DualEncoder,
    TrainingData,
    compute_activations,
    train_dual_encoder,
)
from groundling.translate.informativeness_filter import InformativenessFilter
from groundling.translate.logs import Cells, UtteranceLog, compute_cell_keys, take_cells
from groundling.translate.message_encoders import PAD, SymbolEncoder, VectorEncoder, fit_message_encoder
from groundling.translate.permutation_check import are_texts_unrelated
from groundling.translate.phrase_encoder import PhraseEncoder
from groundling.translate.situation_encoder import SituationEncoder

type UtteranceEncoder = VectorEncoder | SymbolEncoder | PhraseEncoder

MAX_TRAINING_ROWS = 100_000
MAX_CANDIDATES = 1024
FOLD_COUNT = 4
MIN_SINGLE_SPLIT_ROWS = 8_000
MIN_TEXTS_FOR_VALIDATION = 40
MIN_TOTAL_GAIN = 6.0  # nats, summed over the held-out rows
MIN_MEAN_GAIN = 0.02  # nats per held-out row


class SituationPairs(NamedTuple):
    """The features of situations and of their distractors, in matching rows."""

    situations: Float32Array
    distractors: Float32Array


def build_situation_pairs(
    log: UtteranceLog, situation_encoder: SituationEncoder, rng: np.random.Generator, repeat_count: int = 1
) -> SituationPairs:
    """Encode the situations and distractors of `log`, tiled `repeat_count` times.

    A row without a distractor gets the situation of another row.
    """
    situation_features = situation_encoder.compute_features(log.situations)
    distractor_features = (
        situation_encoder.compute_features(log.distractors) if len(log.distractors) else situation_features
    )
    situations = np.tile(situation_features, (repeat_count, 1))
    distractors = np.tile(distractor_features, (repeat_count, 1))
    for _ in range(8):
        equal_rows = np.flatnonzero((situations == distractors).all(1))
        distractors[equal_rows] = situation_features[
            rng.integers(len(situation_features), size=len(equal_rows))
        ]
    return SituationPairs(situations, distractors)


def sample_log(log: UtteranceLog, max_rows: int, rng: np.random.Generator) -> UtteranceLog:
    return log.select_rows(rng.permutation(log.row_count)[:max_rows])


@serializable(
    "translate.speaker_model",
    {
        "encoder": "coding",
        "ensemble": "members",
        "uses_distractor": "sees_distractor",
        "information": "information",
        "informativeness_filter": "sense",
    },
)
@dataclass
class SpeakerModel:
    encoder: UtteranceEncoder
    ensemble: list[DualEncoder]  # one member per fold
    uses_distractor: bool
    information: float | None  # held-out nats per utterance; 0 if not significant, None if untested
    informativeness_filter: InformativenessFilter

    def is_informative(self, features: Any) -> BoolArray:
        return self.informativeness_filter.is_informative(features) & (self.information != 0)

    def embed_utterances(self, features: Any) -> Float32Array:
        return np.hstack(
            [
                compute_activations(member.utterance_tower, features)[-1] / len(self.ensemble)
                for member in self.ensemble
            ]
        )

    def embed_situations(self, situations: Float32Array, distractors: Float32Array) -> Float32Array:
        inputs = np.hstack([situations, distractors]) if self.uses_distractor else situations
        return np.hstack(
            [compute_activations(member.situation_tower, inputs)[-1] for member in self.ensemble]
        )

    def embed_contrasts(self, pairs: SituationPairs) -> Float32Array:
        """Return vectors whose product with an utterance embedding is the log-odds of the true situation."""
        return self.embed_situations(*pairs) - self.embed_situations(*pairs[::-1])

    def list_candidates(self, log: UtteranceLog, rng: np.random.Generator) -> tuple[Cells, Float32Array]:
        """Return the candidate translations in this language, most frequent first, and their counts."""
        utterances = sample_log(log, 20 * MAX_CANDIDATES, rng).utterances
        if isinstance(self.encoder, PhraseEncoder):
            phrase_ids = self.encoder.find_phrases(utterances)
            counts = np.bincount(phrase_ids[phrase_ids != PAD], minlength=len(self.encoder.phrases))
            candidate_ids = np.flatnonzero(
                (counts > 0)
                & self.is_informative(self.encoder.compute_features([*self.encoder.phrases, ""]))[:-1]
            )
            return take_cells(self.encoder.phrases, candidate_ids), counts[candidate_ids].astype("f")
        keys = compute_cell_keys(utterances)
        index_by_key = {key: index for index, key in enumerate(keys)}
        key_counts = Counter(keys).most_common(MAX_CANDIDATES)
        indices = np.array([index_by_key[key] for key, _ in key_counts])
        return take_cells(utterances, indices), np.array([count for _, count in key_counts], "f")


class TrainingConfig(NamedTuple):
    seed: int
    deadline: Deadline
    workers: int | None
    phrases: Sequence[str]
    message_type: str
    situation_type: SituationType


def _augment_with_phrases(
    encoder: PhraseEncoder, texts: Cells, rng: np.random.Generator
) -> tuple[Any, IntArray]:
    """Return the features of `texts` and of up to three phrases of each, and each row's text index.

    Single phrases are added because a translation is a single phrase.
    """
    phrase_ids = encoder.find_phrases(texts)
    sampled_columns = np.argsort(np.where(phrase_ids == PAD, 2, rng.random(phrase_ids.shape)), axis=1)[:, :3]
    sampled_ids = np.take_along_axis(phrase_ids, sampled_columns, 1)
    text_indices, columns = np.nonzero(sampled_ids != PAD)
    phrase_features = encoder.compute_features([*encoder.phrases, ""])[sampled_ids[text_indices, columns]]
    features = sparse.vstack([encoder.compute_features(texts), phrase_features], format="csr")
    return features, np.append(range(len(texts)), text_indices)


def _split_folds(row_count: int, min_row_count: int) -> list[IntArray]:
    """Return the validation rows of each ensemble member; none if `row_count` < `min_row_count`."""
    if row_count >= MIN_SINGLE_SPLIT_ROWS:
        return [np.arange(min(MAX_VALIDATION_ROWS, row_count // 8))]
    stop = row_count if row_count >= min_row_count else 0
    return [np.arange(fold, stop, FOLD_COUNT) for fold in range(FOLD_COUNT)]


def _estimate_information(gains: Float32Array, allows_untested: bool) -> float | None:
    """Return the mean held-out gain, 0 if it is not significant, or None if there are no `gains`.

    None requires `allows_untested`. Chance gains seldom sum to over a few nats, for any number of rows.
    """
    if allows_untested and not len(gains):
        return None
    return float(gains.mean()) if gains.sum() > max(MIN_TOTAL_GAIN, MIN_MEAN_GAIN * len(gains)) else 0.0


def train_speaker_model(
    language: str, full_log: UtteranceLog, situation_encoder: SituationEncoder, config: TrainingConfig
) -> SpeakerModel:
    """Train a speaker model. It uses the distractor only if that increases the held-out information."""
    rng = np.random.default_rng([config.seed, language == "text"])
    log = sample_log(full_log, MAX_TRAINING_ROWS, rng)
    encoder: UtteranceEncoder
    if language == "text":
        encoder = PhraseEncoder.fit(list(log.utterances), config.phrases)
        utterance_features, situation_indices = _augment_with_phrases(encoder, log.utterances, rng)
    else:
        encoder = fit_message_encoder(full_log.utterances, config.message_type)
        utterance_features = encoder.compute_features(log.utterances)
        situation_indices = np.arange(log.row_count)
    validation_splits = _split_folds(
        log.row_count, MIN_TEXTS_FOR_VALIDATION if language == "text" else FOLD_COUNT
    )
    input_variants = [situation_encoder.compute_features(log.situations)]
    if len(log.distractors):
        input_variants.append(np.hstack(build_situation_pairs(log, situation_encoder, rng)))
    speakers = []
    remaining_fit_count = len(input_variants) * len(validation_splits)
    for uses_distractor, inputs in enumerate(input_variants):
        folds = [np.flatnonzero(np.isin(situation_indices, split)) for split in validation_splits]
        results = []
        for validation_rows in folds:
            deadline = config.deadline.take_fraction(1 / remaining_fit_count)
            remaining_fit_count = remaining_fit_count - 1
            results.append(
                train_dual_encoder(
                    TrainingData(
                        utterance_features,
                        situation_indices,
                        inputs,
                        validation_rows,
                        int(rng.integers(2**63)),
                        deadline,
                    )
                )
            )
        ensemble = [member for member, _ in results]
        gains = np.concatenate([gains for _, gains in results])
        held_out_rows = np.concatenate(folds)
        information = _estimate_information(
            gains[held_out_rows < log.row_count], allows_untested=language == "text"
        )
        if information is None and are_texts_unrelated(
            list(log.utterances), inputs, np.random.default_rng(config.seed)
        ):
            information = 0.0
        speakers.append(
            SpeakerModel(
                encoder,
                ensemble,
                bool(uses_distractor),
                information,
                InformativenessFilter.fit(utterance_features[held_out_rows], gains),
            )
        )
    candidates = [speaker for speaker in speakers if speaker.information != 0] or speakers
    return max(
        candidates, key=lambda speaker: (speaker.information or 0) / (1.05 if speaker.uses_distractor else 1)
    )


def train_speaker_models(
    logs: dict[str, UtteranceLog], situation_encoder: SituationEncoder, config: TrainingConfig
) -> dict[str, SpeakerModel]:
    def train_language(language: str) -> SpeakerModel:
        time_fraction = (
            1 / len(logs)
            if resolve_worker_count(config.workers, local=True) == 1 and language == next(iter(logs))
            else 1
        )
        return train_speaker_model(
            language,
            logs[language],
            situation_encoder,
            config._replace(deadline=config.deadline.take_fraction(time_fraction)),
        )

    speakers = parallel_map(
        train_language,
        {language: language for language in logs},
        config.workers,
        "Speakers",
        threads=True,
        local=True,
    )
    return dict(zip(logs, speakers, strict=True))
