"""The `rules` method: a transition model, a model per speaker, and a language model shared by all."""

import json
from copy import deepcopy
from dataclasses import dataclass, field
from random import Random
from typing import Any

import numpy as np

from groundling.data.serialization import serializable
from groundling.follow.examples import Prediction, TransitionExample
from groundling.follow.grounding.candidate_expansion import find_extra_candidates
from groundling.follow.grounding.language_model import LanguageModel, TrainingUpdate
from groundling.follow.grounding.rule_posterior import RulePosterior
from groundling.follow.grounding.rule_scorer import TrainingConfig, TrainingExample
from groundling.follow.grounding.speaker_model import SpeakerModel
from groundling.follow.rules.induction import Transition
from groundling.follow.scoring.candidate_set import CandidateSet
from groundling.follow.scoring.features import hash_value, list_rule_values
from groundling.follow.scoring.transition_model import TransitionModel
from groundling.follow.state.views import ViewCache

SPEAKER_CONFIG = TrainingConfig(
    replay_size=400,
    steps_per_example=12,
    learning_rate=0.15,
    text_inverse_l2=1.0,
    pointer_inverse_l2=1.7,
    label_noise=0.01,
)
SHARED_CONFIG = TrainingConfig(
    replay_size=4000,
    steps_per_example=24,
    learning_rate=0.1,
    text_inverse_l2=0.8,
    pointer_inverse_l2=0.6,
    label_noise=0.02,
)
REPLAY_EPOCHS = 4
MAX_POSITIVES = 16  # correct candidates per `TrainingExample`
MAX_NEGATIVES = 48  # incorrect candidates per `TrainingExample`
# A speaker whose online accuracy is below this fraction of the mean does not train the shared model.
MIN_RELATIVE_ACCURACY = 0.6
ACCURACY_PSEUDO_COUNT = 3  # examples


@serializable(
    "follow.rule_learner",
    {
        "transition_model": "world",
        "seed": "seed",
        "examples": "examples",
        "speakers": "speakers",
        "shared_model": "crowd",
        "correct_count": "foreseen",
    },
)
@dataclass
class RuleLearner:
    transition_model: TransitionModel
    seed: int
    examples: list[TransitionExample] = field(default_factory=list)
    speakers: dict[str, SpeakerModel] = field(default_factory=dict)
    shared_model: LanguageModel | None = None  # exists once there are two speakers
    correct_count: int = 0  # examples that were predicted correctly before they were learned
    # A command is usually taught right after it is predicted, so its posterior is cached.
    _last_posterior: tuple[TransitionExample, RulePosterior] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last_posterior": None}

    def _get_models(self, speaker_name: str) -> tuple[SpeakerModel, LanguageModel | None]:
        """Return the speaker's model and the shared model. For the second speaker, the first's is shared."""
        if speaker_name in self.speakers:
            return self.speakers[speaker_name], self.shared_model
        shared_model = self.shared_model or next(
            (speaker_model.language_model for speaker_model in self.speakers.values()), None
        )
        return SpeakerModel.create_untrained(has_shared_model=shared_model is not None), shared_model

    def _get_posterior(
        self, speaker_model: SpeakerModel, shared_model: LanguageModel | None, example: TransitionExample
    ) -> RulePosterior:
        cached = self._last_posterior
        if cached is None or cached[0] != example._replace(after=""):
            posterior = speaker_model.compute_posterior(self.transition_model, shared_model, example)
            cached = self._last_posterior = example._replace(after=""), posterior
        return cached[1]

    def predict_outcomes(self, example: TransitionExample, count: int = 1) -> list[Prediction]:
        """Return the `count` most probable next states, best first."""
        speaker_model, shared_model = self._get_models(example.speaker)
        posterior = self._get_posterior(speaker_model, shared_model, example)
        best = posterior.best_outcome
        views = posterior.candidate_set.views
        confidence = speaker_model.calibrate_confidence(best.probability)
        predictions = [Prediction(best.rule.compute_next_state(views), str(best.rule), confidence)]
        for _, rule, probability in posterior.list_alternatives(count - 1):
            relative_prob = probability / max(1 - best.probability, probability, 1e-12)
            rule_confidence = min(relative_prob * (1 - confidence), confidence)
            predictions.append(Prediction(rule.compute_next_state(views), str(rule), rule_confidence))
        return predictions

    def learn_example(self, example: TransitionExample) -> None:
        speaker_model, shared_model = self._get_models(example.speaker)
        posterior = self._get_posterior(speaker_model, shared_model, example)
        self._last_posterior = None
        if shared_model is not self.shared_model:
            shared_model = self.shared_model = deepcopy(shared_model)
        self.speakers[example.speaker] = speaker_model
        transition = Transition(posterior.candidate_set.views, ViewCache(json.loads(example.after)))
        speaker_model.update_from_prediction(
            posterior, posterior.candidate_set.compute_correct_mask(transition)
        )
        self.examples.append(example)
        self.correct_count += speaker_model.correct_history[-1]

        update = self._build_update(speaker_model, posterior, transition, example)
        rng = self._create_rng()
        speaker_model.language_model.apply_update(update, SPEAKER_CONFIG, rng)
        if shared_model is not None and self._is_reliable(speaker_model):
            shared_model.apply_update(update, SHARED_CONFIG, rng)

    def replay_examples(self) -> None:
        """Retrain on each speaker's replay buffer, so that early examples benefit from later ones."""
        rng = self._create_rng()
        for speaker_model in self.speakers.values():
            speaker_model.language_model.scorer.replay_examples(REPLAY_EPOCHS, SPEAKER_CONFIG, rng)
        self._last_posterior = None

    def _create_rng(self) -> Random:
        return Random(self.seed << 32 | len(self.examples))

    def _is_reliable(self, speaker_model: SpeakerModel) -> bool:
        mean_accuracy = self.correct_count / len(self.examples)
        speaker_accuracy = (sum(speaker_model.correct_history) + ACCURACY_PSEUDO_COUNT * mean_accuracy) / (
            len(speaker_model.correct_history) + ACCURACY_PSEUDO_COUNT
        )
        return speaker_accuracy >= MIN_RELATIVE_ACCURACY * mean_accuracy

    def _build_update(
        self,
        speaker_model: SpeakerModel,
        posterior: RulePosterior,
        transition: Transition,
        example: TransitionExample,
    ) -> TrainingUpdate:
        candidate_set = posterior.candidate_set
        component_scores = posterior.component_scores
        record = speaker_model.language_model.command_history.records.get(posterior.words)
        candidate_set.add_candidates(
            find_extra_candidates(self.transition_model, posterior, transition, record)
        )
        if len(candidate_set.candidates) >= len(component_scores):
            added_scores = speaker_model.compute_component_scores(
                self.transition_model,
                self.shared_model,
                posterior.words,
                candidate_set.slice_from(len(component_scores) - 1),
            )
            component_scores = np.vstack([component_scores[:-1], added_scores[1:]])
        correct_mask = candidate_set.compute_correct_mask(transition)
        ranked_rows = np.argsort(
            -(component_scores @ speaker_model.score_combiner.weights)[:-1], kind="stable"
        )
        positive_rows, negative_rows = (
            ranked_rows[correct_mask[ranked_rows]].tolist(),
            ranked_rows[~correct_mask[ranked_rows]].tolist(),
        )
        selected_rows = [*positive_rows[:MAX_POSITIVES], *negative_rows[:MAX_NEGATIVES]]
        prior_scores = component_scores[[*selected_rows, -1], 0]
        selected_correct_mask = np.append(correct_mask[selected_rows], False)
        correct_candidates = sorted(
            (candidate_set.candidates[row] for row in positive_rows), key=posterior.count_missing_mentions
        )
        return TrainingUpdate(
            example,
            TrainingExample.from_candidates(
                posterior.words,
                candidate_set.build_matrix(selected_rows),
                prior_scores,
                selected_correct_mask,
                transition.is_unchanged,
            ),
            dict(
                zip(
                    (candidate.rule for candidate in candidate_set.candidates),
                    correct_mask.tolist(),
                    strict=True,
                )
            ),
            [candidate.rule for candidate in correct_candidates],
            _collect_nameable_values(candidate_set, positive_rows[:MAX_POSITIVES]),
        )


def _collect_nameable_values(candidate_set: CandidateSet, rows: list[int]) -> dict[int, str]:
    """Return the values in the candidates at `rows` and in their effects, keyed by `hash_value`."""
    values = [value for row in rows for value in list_rule_values(candidate_set.candidates[row].rule)]
    for outcome_index in dict.fromkeys(candidate_set.outcome_indices[row] for row in rows):
        candidate, active_sites, _, _ = candidate_set.outcomes[outcome_index]
        if active_sites:
            values += candidate_set.get_featurizer(candidate.rule.level).list_affected_values(active_sites)
    return {hash_value(value): value for value in reversed(values)}
