"""The logs and speaker models of both languages, and checks that the two logs are comparable."""

from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from groundling.data.schema import truncate_repr
from groundling.data.serialization import serializable
from groundling.errors import InputError
from groundling.runtime.parallel import parallel_map
from groundling.runtime.progress import show_progress
from groundling.runtime.thread_pools import limit_blas_threads
from groundling.translate.candidate_ranker import AttributeGlosser, CandidateRanker, SituationPosterior
from groundling.translate.column_types import detect_message_format
from groundling.translate.logs import LANGUAGES, Cells, UtteranceLog, compute_cell_keys, concatenate_cells
from groundling.translate.message_encoders import SymbolEncoder, encode_first_messages
from groundling.translate.overlap import MAX_OVERLAP_SAMPLE_SIZE, compute_coverage_mask
from groundling.translate.situation_encoder import SituationEncoder
from groundling.translate.speaker_model import SpeakerModel, TrainingConfig, sample_log, train_speaker_models

OTHER_LANGUAGE = {"message": "text", "text": "message"}
MIN_OVERLAP = 0.2
MAX_SAMPLE_SIZE = 20_000
ROWS_PER_TASK = 2048


class ConstantColumnError(InputError):
    """A column has one value in all rows, which is common for messages early in training."""


def _has_variation(cells: Cells) -> bool:
    return (
        len({*compute_cell_keys(cells)}) > 1 if isinstance(cells, list) else bool((cells != cells[0]).any())
    )


def check_not_constant(name: str, utterances: Cells, situations: Cells | None) -> None:
    if not _has_variation(utterances):
        raise ConstantColumnError(
            f"the {name} is constant in all rows; check that the correct column was logged"
        )
    if situations is not None and not _has_variation(situations):
        raise InputError(f"every {name} has the same situation; add rows with other situations")


def _check_fields(samples: dict[str, UtteranceLog]) -> None:
    records = {
        name: [*log.situations] for name, log in samples.items() if isinstance(log.situations[0], dict)
    }
    if len(records) != 2:
        return
    for language, situations in records.items():
        other_language = OTHER_LANGUAGE[language]
        required_fields = set.intersection(
            *({key for key, value in record.items() if value is not None} for record in situations)
        )
        other_fields = {key for record in records[other_language] for key in record}
        if missing_fields := sorted(required_fields - other_fields):
            raise InputError(
                f"the situations with a {language} have {truncate_repr(missing_fields)}, and those with a "
                f"{other_language} do not; give both logs' situations the same fields"
            )


def _check_overlap(samples: dict[str, UtteranceLog], situation_encoder: SituationEncoder) -> None:
    points = [
        situation_encoder.compute_features(log.situations[:MAX_OVERLAP_SAMPLE_SIZE])
        for log in samples.values()
    ]
    if len(points) != 2:
        return
    overlap = max(compute_coverage_mask(*points).mean(), compute_coverage_mask(*points[::-1]).mean())
    if overlap < MIN_OVERLAP:
        raise InputError(
            f"the two logs' situations barely overlap: at most {overlap:.0%} of either's are near the "
            "other's; check that both use the same units and order, or collect text where the agents speak"
        )


@serializable(
    "translate.model",
    {"logs": "logs", "situation_encoder": "attributes", "speakers": "speakers", "seed": "seed"},
)
@dataclass
class TranslationModel:
    """The fitted state of a Translator. Every dict is keyed by language: `message` or `text`."""

    logs: dict[str, UtteranceLog]
    situation_encoder: SituationEncoder
    speakers: dict[str, SpeakerModel]
    seed: int
    _posteriors: dict[str, SituationPosterior] = field(default_factory=dict)
    _rankers: dict[str, CandidateRanker | AttributeGlosser] = field(default_factory=dict)

    @staticmethod
    def fit(logs: dict[str, UtteranceLog], config: TrainingConfig) -> TranslationModel:
        if "message" not in logs:
            raise InputError(
                "only one language is present: no row has a situation and a message; add the agents' log"
            )
        rng = np.random.default_rng(config.seed)
        samples = {language: sample_log(log, MAX_SAMPLE_SIZE, rng) for language, log in logs.items()}
        for language, log in logs.items():
            check_not_constant(language, log.utterances, log.situations)
        _check_fields(samples)
        message_type = detect_message_format(logs["message"].utterances, config.message_type).type
        config = config._replace(message_type=message_type)
        situation_encoder = SituationEncoder.fit(
            concatenate_cells(
                [
                    cells
                    for language in LANGUAGES
                    if language in samples
                    for cells in (samples[language].situations, samples[language].distractors)
                ]
            ),
            config.situation_type,
            encode_first_messages(samples["message"].utterances, message_type),
        )
        _check_overlap(samples, situation_encoder)
        return TranslationModel(
            logs, situation_encoder, train_speaker_models(logs, situation_encoder, config), config.seed
        )

    @property
    def uses_glosses(self) -> bool:
        """Whether messages are described by attribute predicates, because there is no text log."""
        return "text" not in self.logs

    @property
    def message_type(self) -> str | None:
        """The message type that was resolved in training, or None before training."""
        if "message" not in self.speakers:
            return None
        encoder = self.speakers["message"].encoder
        return encoder.message_format.type if isinstance(encoder, SymbolEncoder) else "vector"

    @property
    def lexicon(self) -> list[str]:
        return [] if self.uses_glosses else list(self.get_posterior("text").candidates)

    def get_posterior(self, language: str) -> SituationPosterior:
        if language not in self._posteriors:
            self._posteriors[language] = SituationPosterior(
                self.speakers[language], self.logs[language], self.situation_encoder, self.seed
            )
        return self._posteriors[language]

    def get_ranker(self, language: str) -> CandidateRanker | AttributeGlosser:
        if language not in self._rankers:
            source = self.get_posterior(language)
            self._rankers[language] = (
                AttributeGlosser(source)
                if self.uses_glosses
                else CandidateRanker(source, self.get_posterior(OTHER_LANGUAGE[language]))
            )
        return self._rankers[language]

    def rank_translations(
        self, language: str, utterances: Cells, top_count: int, method: str, workers: int | None = 1
    ) -> list[list[tuple[Any, float]]]:
        """Return up to `top_count` (translation, confidence) pairs for each utterance of `language`."""
        if language not in self.logs:
            return [[] for _ in utterances]
        features = self.speakers[language].encoder.compute_features(utterances)
        batches = {
            f"{language}s from {start}": features[start : start + ROWS_PER_TASK]
            for start in range(0, len(utterances), ROWS_PER_TASK)
        }
        with limit_blas_threads(), show_progress(None):
            rank_batch = partial(
                self.get_ranker(language).rank_translations, top_count=top_count, method=method
            )
            return [
                *chain.from_iterable(
                    parallel_map(rank_batch, batches, workers, "Translating", threads=True, local=True)
                )
            ]
