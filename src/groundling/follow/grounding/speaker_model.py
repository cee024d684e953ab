"""One speaker's model: the posterior over rules given a command, and the calibration of confidences."""

import json
import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from groundling.core.metrics import softmax
from groundling.data.array_types import Float64Array
from groundling.data.serialization import serializable
from groundling.follow.examples import TransitionExample
from groundling.follow.grounding import candidate_generation
from groundling.follow.grounding.language_model import LanguageModel
from groundling.follow.grounding.online_softmax import OnlineSoftmax
from groundling.follow.grounding.rule_posterior import RulePosterior
from groundling.follow.grounding.utterance import Words, tokenize_command
from groundling.follow.scoring.candidate_set import CandidateSet
from groundling.follow.scoring.transition_model import TransitionModel
from groundling.follow.state.views import ViewCache

# (means, standard deviations) of the weights of the four component scores: the rule prior, the
# speaker's language model, the shared language model, and the bias of non-candidate rules.
SINGLE_SPEAKER_PRIOR = (1.0, 1.0, 0.0, 0.0), (0.2, 0.2, 0.15, 1.0)
MULTI_SPEAKER_PRIOR = (1.2, 0.5, 0.6, 0.0), (0.3, 0.3, 0.3, 1.0)
# The same for the calibrator, in log-odds: offset, slope, and slope above `CALIBRATION_KNOT`.
CALIBRATION_PRIOR = (-0.15, 1.0, 0.7), (0.6, 0.25, 0.6)
CALIBRATION_KNOT = 1.5  # label noise bounds the accuracy of even the most confident predictions
# Pseudo-counts of repeated commands that meant (the same rule, a different rule).
SINGLE_SPEAKER_REPEAT_PRIOR = (3.0, 1.0)
MULTI_SPEAKER_REPEAT_PRIOR = (1.0, 2.0)
REPEAT_PRIOR_WEIGHT = 1.2  # gives the prior full weight among rules that explain the same past uses
LABEL_NOISE = 0.003


@serializable(
    "follow.speaker_model",
    {
        "score_combiner": "trust",
        "repeat_counts": "repeats",
        "calibrator": "calibration",
        "language_model": "voice",
        "correct_history": "history",
    },
)
@dataclass
class SpeakerModel:
    score_combiner: OnlineSoftmax
    repeat_counts: tuple[float, float]
    calibrator: OnlineSoftmax = field(default_factory=lambda: OnlineSoftmax.from_prior(*CALIBRATION_PRIOR))
    language_model: LanguageModel = field(default_factory=LanguageModel)
    correct_history: list[bool] = field(default_factory=list)  # whether each online prediction was correct

    @staticmethod
    def create_untrained(has_shared_model: bool) -> SpeakerModel:
        if has_shared_model:
            return SpeakerModel(OnlineSoftmax.from_prior(*MULTI_SPEAKER_PRIOR), MULTI_SPEAKER_REPEAT_PRIOR)
        return SpeakerModel(OnlineSoftmax.from_prior(*SINGLE_SPEAKER_PRIOR), SINGLE_SPEAKER_REPEAT_PRIOR)

    def compute_posterior(
        self,
        transition_model: TransitionModel,
        shared_model: LanguageModel | None,
        example: TransitionExample,
    ) -> RulePosterior:
        words = tokenize_command(example.text)
        views = ViewCache(json.loads(example.before))
        language_models = (
            [self.language_model] if shared_model is None else [self.language_model, shared_model]
        )
        exact_records = [
            model.command_history.records[words]
            for model in language_models
            if words in model.command_history.records
        ]
        similar_records = [
            record
            for model in language_models
            for record in model.command_history.find_similar(
                words, candidate_generation.SIMILAR_COMMAND_COUNT
            )
        ]
        mentioned, confident_symbols = candidate_generation.find_mentioned_values(
            example.text,
            [model.scorer.lexicon for model in language_models],
            transition_model,
            example.before,
        )
        candidate_set = CandidateSet(
            views,
            candidate_generation.generate_candidates(
                transition_model, exact_records, similar_records, mentioned
            ),
        )
        component_scores = self.compute_component_scores(transition_model, shared_model, words, candidate_set)
        probabilities = first_use_probs = self.score_combiner.predict_proba(component_scores)
        repeat_probs = None
        if record := self.language_model.command_history.records.get(words):
            log_likelihoods = record.compute_log_likelihoods(candidate_set.candidates, views.state)
            history_scores = REPEAT_PRIOR_WEIGHT * component_scores[:, 0] + log_likelihoods
            repeat_probs = softmax(np.log(first_use_probs + 1e-300) + history_scores)
            same_count, different_count = self.repeat_counts
            probabilities = (same_count * repeat_probs + different_count * first_use_probs) / sum(
                self.repeat_counts
            )
        return RulePosterior(
            words,
            confident_symbols,
            candidate_set,
            component_scores,
            probabilities,
            first_use_probs,
            repeat_probs,
        )

    def compute_component_scores(
        self,
        transition_model: TransitionModel,
        shared_model: LanguageModel | None,
        words: Words,
        candidate_set: CandidateSet,
    ) -> Float64Array:
        """Return shape (candidates + 1, 4): the prior, speaker and shared scores, and a last-row flag."""
        matrix = candidate_set.build_matrix()
        component_scores = np.zeros((len(candidate_set.candidates) + 1, 4))
        component_scores[:, 0] = transition_model.compute_prior_scores(candidate_set)
        component_scores[:, 1] = self.language_model.score_candidates(words, matrix)
        if shared_model is not None:
            component_scores[:, 2] = shared_model.score_candidates(words, matrix)
        component_scores[-1, 3] = 1
        return component_scores

    def calibrate_confidence(self, probability: float) -> float:
        """Return the calibrated probability that a prediction with the posterior `probability` is correct."""
        return float(self.calibrator.predict_proba(_build_calibration_features(probability))[0])

    def update_from_prediction(self, posterior: RulePosterior, correct_mask: NDArray[np.bool_]) -> None:
        """Update the calibrator, score weights and repeat counts. `posterior` must predate the outcome."""
        correct_mask = np.append(correct_mask, not correct_mask.any())
        was_correct = bool(correct_mask[posterior.best_outcome.candidate_index])
        self.correct_history.append(was_correct)
        self.calibrator.update_posterior(
            _build_calibration_features(posterior.best_outcome.probability),
            np.array([was_correct, not was_correct]),
        )
        self.score_combiner.update_posterior(posterior.component_scores, correct_mask, LABEL_NOISE)
        if posterior.repeat_probs is not None:
            same_count, different_count = self.repeat_counts
            same_mass = same_count * (posterior.repeat_probs @ correct_mask) + 1e-12
            different_mass = different_count * (posterior.first_use_probs @ correct_mask + LABEL_NOISE)
            same_prob = float(same_mass / (same_mass + different_mass))
            self.repeat_counts = same_count + same_prob, different_count + 1 - same_prob


def _build_calibration_features(probability: float) -> Float64Array:
    probability = min(max(probability, 1e-3), 1 - 1e-3)
    log_odds = math.log(probability / (1 - probability))
    return np.array(
        [[1.0, min(log_odds, CALIBRATION_KNOT), max(log_odds - CALIBRATION_KNOT, 0)], [0.0, 0.0, 0.0]]
    )
