"""Rank translations in one direction: utterances of the other language, or attribute predicates."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from groundling.data.array_types import BoolArray, Float32Array, IntArray
from groundling.translate.belief_scores import PUBLISHED_METHODS, Beliefs, sigmoid
from groundling.translate.dual_encoder import apply_softmax_in_place
from groundling.translate.logs import UtteranceLog, take_cells, to_list
from groundling.translate.overlap import compute_coverage_mask, compute_squared_distances
from groundling.translate.phrase_encoder import PhraseEncoder
from groundling.translate.situation_encoder import SituationEncoder
from groundling.translate.speaker_model import SituationPairs, SpeakerModel, build_situation_pairs, sample_log

MAX_PROBES = 2048
MAX_DISTRACTORS = 16
BLOCK_SIZE = 128  # rows in every matrix product, so that rounding does not depend on the batch size
SHRINKAGE_COUNT = 0.4  # pseudo-count, in occurrences of a phrase
INVERSE_TEMPERATURE = 2.0  # a listener chooses the more probable situation, which sharpens its belief
MIN_SUCCESS_RATE = 0.58
MIN_COVERAGE = 0.2
MIN_PREDICATE_PROBABILITY = 0.6
MIN_LIFT = 0.3
MAX_PREDICATES = 4
MIN_TOTAL_DIVERGENCE = 3.0  # nats that a predicate needs, summed over the effective number of situations
MAX_DIVERGENCE_THRESHOLD = 0.6  # upper bound on the nats required per situation


class RankedCandidates(NamedTuple):
    """The best candidates for each utterance, and whether the utterance can be translated at all."""

    candidate_indices: IntArray  # (utterances, top_count), best first
    confidences: Float32Array  # (utterances, top_count)
    is_explained: BoolArray


class SituationPosterior:
    """The posterior over situations given an utterance, as weights over probes.

    The probes are situations sampled from `log`, each paired with a distractor.
    """

    def __init__(
        self, speaker: SpeakerModel, log: UtteranceLog, situation_encoder: SituationEncoder, seed: int
    ) -> None:
        rng = np.random.default_rng([seed, 2])
        self.speaker = speaker
        self.situation_encoder = situation_encoder
        self.candidates, self.candidate_counts = speaker.list_candidates(log, rng)
        self.sample = sample_log(log, MAX_PROBES, rng)
        # In a small log, each situation is paired with several distractors.
        self.repeat_count = min(MAX_DISTRACTORS, MAX_PROBES // self.sample.row_count)
        self.probes = build_situation_pairs(self.sample, situation_encoder, rng, self.repeat_count)
        self._probe_embeddings = speaker.embed_situations(*self.probes)

    def iterate_distractor_pairs(self) -> Iterator[SituationPairs]:
        """Pair each probe with the distractors of its nearest probes in the embedding space.

        A success rate from only the probe's own distractor would have high variance.
        """
        distances = compute_squared_distances(self._probe_embeddings, self._probe_embeddings)
        distances += 1e-3 * np.random.default_rng(0).random(distances.shape, np.float32)
        for neighbor_indices in _select_top_indices(-distances, MAX_DISTRACTORS).T:
            yield SituationPairs(self.probes.situations, self.probes.distractors[neighbor_indices])

    def iterate_blocks(self, features: Any) -> Iterator[tuple[Float32Array, Float32Array, BoolArray]]:
        """Yield the utterance embeddings, probe weights and informativeness flags of each block.

        Every block has `BLOCK_SIZE` rows of `features`; the last is padded.
        """
        for start in range(0, features.shape[0], BLOCK_SIZE):
            block = features[np.arange(start, start + BLOCK_SIZE).clip(max=features.shape[0] - 1)]
            embeddings = self.speaker.embed_utterances(block)
            yield (
                embeddings,
                apply_softmax_in_place(embeddings @ self._probe_embeddings.T),
                self.speaker.is_informative(block),
            )

    def tile_over_probes(self, values: Any) -> Float32Array:
        """Repeat `values`, which have one row per sampled situation, to give one row per probe."""
        return np.concatenate([values] * self.repeat_count).astype(np.float32)


def _concatenate_blocks(blocks: list[RankedCandidates], row_count: int) -> RankedCandidates:
    """Concatenate `blocks` and remove the padding after `row_count` rows."""
    return RankedCandidates(*(np.concatenate(parts)[:row_count] for parts in zip(*blocks, strict=True)))


def _select_top_indices(scores: Float32Array, top_count: int) -> IntArray:
    """Return the column indices of the `top_count` highest scores in each row, best first."""
    if top_count == 1:
        return scores.argmax(1, keepdims=True)
    top_indices = np.sort(
        np.argpartition(-scores, min(top_count, scores.shape[1]) - 1, axis=1)[:, :top_count], axis=1
    )
    return np.take_along_axis(
        top_indices, np.argsort(-np.take_along_axis(scores, top_indices, 1), 1, kind="stable"), 1
    )


class CandidateRanker:
    """Ranks the utterances of the `target` language as translations of `source` utterances.

    The `belief` score is the probability that a listener who receives the candidate chooses the source's
    situation over a distractor.
    """

    def __init__(self, source: SituationPosterior, target: SituationPosterior) -> None:
        self.source = source
        self.target = target
        self.candidates = target.candidates
        source_situations = source.probes.situations[: source.sample.row_count]
        target_situations = target.probes.situations[: target.sample.row_count]
        self.probe_coverage = source.tile_over_probes(
            compute_coverage_mask(source_situations, target_situations)
        )

    @cached_property
    def _candidate_embeddings(self) -> Float32Array:
        return self.target.speaker.embed_utterances(
            self.target.speaker.encoder.compute_features(self.candidates)
        )

    @cached_property
    def _success_rates(self) -> Float32Array:
        """The probability that a candidate identifies a probe's situation, as (probes, candidates)."""
        speaker = self.target.speaker
        counts = self.target.candidate_counts
        log_odds = (
            speaker.embed_contrasts(pairs) @ self._candidate_embeddings.T
            for pairs in self.source.iterate_distractor_pairs()
        )
        success_rates = sum(
            sigmoid(INVERSE_TEMPERATURE * round_log_odds) for round_log_odds in log_odds
        ) / min(MAX_DISTRACTORS, len(self.probe_coverage))
        # Shrink the rates of rare phrases towards 0.5, more strongly if texts carry little information.
        pseudo_count = SHRINKAGE_COUNT / np.clip(speaker.information or 1, 0.2, 1) ** 2
        shrinkage_weights = counts / (counts + pseudo_count * isinstance(speaker.encoder, PhraseEncoder))
        return np.asarray(0.5 + shrinkage_weights * (success_rates - 0.5), np.float32)

    @cached_property
    def _published_score_inputs(self) -> tuple[Float32Array, Beliefs]:
        """The source model's contrast embeddings of the probes, and the candidates' beliefs."""
        probes = self.source.probes
        speaker = self.target.speaker
        counts = self.target.candidate_counts
        weights = apply_softmax_in_place(self._candidate_embeddings @ speaker.embed_situations(*probes).T)
        log_odds = self._candidate_embeddings @ speaker.embed_contrasts(probes).T
        return self.source.speaker.embed_contrasts(probes), Beliefs(
            weights, log_odds, counts[:, None] / counts.sum()
        )

    def select_candidates(self, features: Any, top_count: int, method: str) -> RankedCandidates:
        blocks = []
        for embeddings, weights, is_informative in self.source.iterate_blocks(features):
            scores = success_rates = np.matmul(weights, self._success_rates)
            if method in PUBLISHED_METHODS:
                contrasts, candidates = self._published_score_inputs
                priors = np.full((BLOCK_SIZE, 1), 1 / max(len(self.source.candidate_counts), 1), np.float32)
                scores = PUBLISHED_METHODS[method](
                    Beliefs(weights, embeddings @ contrasts.T, priors), candidates
                )
            indices = _select_top_indices(scores, top_count)
            is_explained = (
                is_informative
                & (success_rates.max(1) > MIN_SUCCESS_RATE)
                & (weights @ self.probe_coverage > MIN_COVERAGE)
            )
            blocks.append(
                RankedCandidates(indices, np.take_along_axis(success_rates, indices, 1), is_explained)
            )
        return _concatenate_blocks(blocks, features.shape[0])

    def rank_translations(self, features: Any, top_count: int, method: str) -> list[list[tuple[Any, float]]]:
        """Return up to `top_count` (translation, confidence) pairs per row; none if it is unexplained."""
        if not len(self.candidates) or self.target.speaker.information == 0:
            return [[] for _ in range(features.shape[0])]
        candidate_indices, confidences, is_explained = self.select_candidates(features, top_count, method)
        candidates = to_list(self.candidates)
        rows = zip(
            candidate_indices.tolist(), confidences.astype(float).round(3).tolist(), is_explained, strict=True
        )
        return [
            [
                (candidates[index], confidence)
                for index, confidence in zip(indices, row_confidences, strict=True)
            ]
            if has_translation
            else []
            for indices, row_confidences, has_translation in rows
        ]


class AttributeGlosser:
    """Describes an utterance by the predicates that it makes probable and raises above their prior."""

    def __init__(self, source: SituationPosterior) -> None:
        self.source = source
        self.predicate_names, truth_table = source.situation_encoder.evaluate_predicates(
            source.sample.situations
        )
        self._truth_table = source.tile_over_probes(truth_table)

    def rank_translations(
        self, features: Any, top_count: int, method: str = ""
    ) -> list[list[tuple[Any, float]]]:
        """Return up to `top_count` (gloss, probability) pairs for each row of `features`.

        The first gloss is the conjunction of the selected predicates, and the rest are single predicates.
        `method` is unused; it matches the signature of `CandidateRanker`.
        """
        translations: list[list[tuple[Any, float]]] = []
        priors = self._truth_table.mean(0)
        for _, weights, is_informative in self.source.iterate_blocks(features):
            probabilities = weights @ self._truth_table
            lifts = (probabilities - priors) / (1 - priors).clip(0.1)
            top_indices = _select_top_indices(lifts, max(top_count, MAX_PREDICATES))
            top_posteriors = np.take_along_axis(probabilities, top_indices, 1)
            top_priors = priors[top_indices]
            # A predicate may hold by chance if few situations have weight, so require a minimum divergence.
            divergences = sum(
                p * np.log(p.clip(1e-9) / q.clip(1e-9))
                for p, q in ((top_posteriors, top_priors), (1 - top_posteriors, 1 - top_priors))
            )
            thresholds = (MIN_TOTAL_DIVERGENCE * self.source.repeat_count * np.vecdot(weights, weights)).clip(
                max=MAX_DIVERGENCE_THRESHOLD
            )
            is_selected = np.take_along_axis(lifts, top_indices, 1) > MIN_LIFT
            is_selected[:, 1:] &= (
                (top_posteriors > MIN_PREDICATE_PROBABILITY) & (divergences > thresholds[:, None])
            )[:, 1:]
            for row in range(min(BLOCK_SIZE, features.shape[0] - len(translations))):
                predicate_indices = np.sort(
                    top_indices[row, :MAX_PREDICATES][is_selected[row, :MAX_PREDICATES]]
                )
                joint_probability = float(weights[row] @ self._truth_table[:, predicate_indices].all(1))
                single_predicates = {
                    self.predicate_names[index]: round(float(probabilities[row, index]), 3)
                    for index in top_indices[row]
                }
                glosses = {
                    " and ".join(take_cells(self.predicate_names, predicate_indices)): round(
                        joint_probability, 3
                    )
                } | single_predicates
                translations.append(
                    [*glosses.items()][:top_count] if is_informative[row] and len(predicate_indices) else []
                )
        return translations
