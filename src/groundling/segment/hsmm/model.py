"""The hidden semi-Markov model (HSMM) of skills: fitting, decoding and calibration."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from groundling.data.array_types import Float64Array
from groundling.data.serialization import serializable
from groundling.segment.features.featurizer import EpisodeFeatures
from groundling.segment.hsmm import graphs, markov_emissions
from groundling.segment.hsmm.gaussian_emissions import GaussianEmissions, StateStatistics
from groundling.segment.hsmm.graphs import SkillCandidates
from groundling.segment.hsmm.lattice import (
    DurationModel,
    SegmentScores,
    StateGraph,
    compute_posterior,
    find_best_path,
)
from groundling.segment.hsmm.markov_emissions import MarkovEmissions
from groundling.segment.hsmm.skill_ngram import SkillNgram, fit_skill_ngram
from groundling.segment.hsmm.state_paths import Parse

MAX_LATTICE_CELLS = 100_000_000  # frames x nodes in one episode's lattice
OUTLIER_DISTANCE = 2.0  # the mean squared distance per component that halves confidence; 1 is typical
SHRINKAGE = 0.25
MIN_FRAME_SCORE = -12.0  # so that no single frame excludes a state
DURATION_WEIGHT = 0.5  # for symbolic input, whose Markov chains already model stopping


class ParsedEpisode(NamedTuple):
    encoded: EpisodeFeatures
    parse: Parse


class EmissionScores(NamedTuple):
    encoded: EpisodeFeatures
    scores: SegmentScores
    log_densities: Float64Array  # unscaled, frames x states; no columns for symbolic input


class FeatureConfig(NamedTuple):
    feature_count: int  # the number of leading feature columns that are used
    emission_weight: float  # scales each frame's log-likelihood, as adjacent frames are correlated


@serializable(
    "segment.hsmm",
    {
        "emissions": "emissions",
        "emission_weight": "weight",
        "durations": "lengths",
        "ngram": "order",
        "reliability": "trust",
        "confusion": "confusion",
    },
)
@dataclass(frozen=True)
class Hsmm:
    emissions: GaussianEmissions | MarkovEmissions
    emission_weight: float
    durations: DurationModel
    ngram: SkillNgram
    reliability: Float64Array | float = 1.0  # a confidence factor for each skill
    confusion: Float64Array | None = None  # parsed x annotated skill; positive only between similar skills

    @property
    def skill_count(self) -> int:
        return int(self.ngram.successors.shape[1])

    @property
    def phase_count(self) -> int:
        return len(self.durations.tail_decay) // self.skill_count

    @cached_property
    def graph(self) -> StateGraph:
        return graphs.build_ngram_graph(self.ngram, self.phase_count)

    @cached_property
    def mid_episode_graph(self) -> StateGraph:
        return graphs.build_ngram_graph(self.ngram, self.phase_count, is_mid_episode=True)

    def compute_scores(self, encoded: EpisodeFeatures) -> SegmentScores:
        return self.compute_emissions(encoded).scores

    def compute_emissions(self, encoded: EpisodeFeatures) -> EmissionScores:
        if isinstance(self.emissions, MarkovEmissions):
            return EmissionScores(
                encoded, self.emissions.compute_scores(encoded.symbols), np.zeros((encoded.frame_count, 0))
            )
        log_densities = self.emissions.compute_log_densities(encoded.features)
        return EmissionScores(
            encoded, scale_log_densities(log_densities, self.emission_weight), log_densities
        )

    def parse_episode(self, encoded: EpisodeFeatures, plan: SkillCandidates | None = None) -> Parse:
        graph = graphs.build_plan_graph(plan, self.phase_count) if plan else self.graph
        check_lattice_size(encoded, graph)
        return self.decode_scores(
            self.compute_scores(encoded), graph, len(plan.skills) if plan else 1, with_probabilities=False
        )[0]

    def decode_scores(
        self, scores: SegmentScores, graph: StateGraph, min_segments: int, with_probabilities: bool
    ) -> tuple[Parse, Float64Array]:
        """Return the best parse, and segments x skills: the expected fraction of its frames in each skill.

        The fractions have no columns unless `with_probabilities`. If there are too few frames for the
        phases of `min_segments` segments, each frame is repeated.
        """
        repeats = -(-min_segments * self.phase_count // len(scores.inside))
        if repeats > 1:
            scores = SegmentScores(*(np.repeat(part / repeats, repeats, axis=0) for part in scores))
        parse = Parse.from_path(find_best_path(scores, self.durations, graph), graph, self.phase_count)
        skill_fractions = np.zeros((len(parse.skills), 0))
        if with_probabilities:
            if isinstance(self.emissions, GaussianEmissions):
                tempering = self.emission_weight**0.5  # the untempered posterior is overconfident
                scores = SegmentScores.from_frame_scores(tempering * scores.inside)
                graph = graph._replace(edge_weights=tempering**0.5 * graph.edge_weights)
            posteriors = compute_skill_posteriors(scores, self.durations, graph, self.phase_count)
            skill_fractions = np.add.reduceat(posteriors, parse.starts) / (parse.ends - parse.starts)[:, None]
        return Parse(parse.skills, (parse.bounds + repeats // 2) // repeats), skill_fractions

    def calibrate_probabilities(
        self, emissions: EmissionScores, start: int, end: int, probabilities: Float64Array, is_planned: bool
    ) -> Float64Array:
        """Discount the skill `probabilities` of the frames `[start, end)` by frame-level disagreement and
        novelty.

        Similar skills are scored as one group, whose result `confusion` divides among them. If
        `is_planned`, the plan has selected among them, so each gets the group's full result.
        """
        confusion = np.eye(self.skill_count) if self.confusion is None else self.confusion
        is_similar = confusion > 0
        group_probs = probabilities @ is_similar
        within_group_probs = (
            1.0 if is_planned else probabilities @ confusion / np.maximum(group_probs, np.finfo(float).tiny)
        )
        if isinstance(self.emissions, MarkovEmissions):
            known_fraction = np.mean(
                emissions.encoded.symbols.heads[start:end] < len(self.emissions.start_log_probs) - 1
            )
            return np.asarray(self.reliability * within_group_probs * group_probs * known_fraction)
        votes, distances = self.emissions.compute_votes_and_distances(
            emissions.log_densities[start:end], self.emission_weight
        )
        agreement = np.sqrt(group_probs * (votes @ is_similar))
        return np.asarray(
            self.reliability * within_group_probs * agreement / (1 + (distances / OUTLIER_DISTANCE) ** 3)
        )


def check_lattice_size(encoded: EpisodeFeatures, graph: StateGraph) -> None:
    if encoded.frame_count * len(graph.states) > MAX_LATTICE_CELLS:
        raise encoded.episode.build_error(
            f"with {len(encoded.episode):,} steps it is too long to segment; split it into shorter episodes"
        )


def scale_log_densities(log_densities: Float64Array, weight: float) -> SegmentScores:
    relative = log_densities - log_densities.max(axis=1, keepdims=True)
    return SegmentScores.from_frame_scores(np.maximum(weight * relative, MIN_FRAME_SCORE))


def compute_skill_posteriors(
    scores: SegmentScores, durations: DurationModel, graph: StateGraph, phase_count: int
) -> Float64Array:
    """Return the posterior probabilities, frames x skills."""
    node_to_skill = np.eye(len(durations.tail_decay) // phase_count)[graph.states // phase_count]
    return compute_posterior(scores, durations, graph).occupancy @ node_to_skill


def compute_state_statistics(
    examples: Sequence[ParsedEpisode], state_count: int, feature_count: int | None = None
) -> StateStatistics:
    """Pool the first `feature_count` features of `examples`, omitting the frames between segments."""
    frame_states = [parse.to_frame_states(encoded.frame_count) for encoded, parse in examples]
    features = np.vstack(
        [
            encoded.features[s >= 0, :feature_count]
            for (encoded, _), s in zip(examples, frame_states, strict=True)
        ]
    )
    return StateStatistics.from_features(
        features, np.concatenate([s[s >= 0] for s in frame_states]), state_count
    )


def fit_durations_and_ngram(
    examples: Sequence[ParsedEpisode], skill_count: int
) -> tuple[DurationModel, SkillNgram]:
    parses = [parse for _, parse in examples]
    ngram = fit_skill_ngram(
        [parse.to_skill_sequence(encoded.frame_count) for encoded, parse in examples], skill_count
    )
    return graphs.fit_durations(parses, skill_count * parses[0].phase_count), ngram


def fit_numeric_hsmm(
    examples: Sequence[ParsedEpisode],
    augmented: Sequence[ParsedEpisode],
    skill_count: int,
    config: FeatureConfig,
) -> Hsmm:
    """Fit an HSMM with Gaussian emissions. The `augmented` examples train only the emissions."""
    phase_count = examples[0].parse.phase_count
    emissions = compute_state_statistics(
        [*examples, *augmented], skill_count * phase_count, config.feature_count
    ).fit_emissions(phase_count, SHRINKAGE)
    return Hsmm(emissions, config.emission_weight, *fit_durations_and_ngram(examples, skill_count))


def fit_symbolic_hsmm(examples: Sequence[ParsedEpisode], skill_count: int, head_count: int) -> Hsmm:
    marginals = [parse.to_marginals(encoded.frame_count, skill_count) for encoded, parse in examples]
    emissions = markov_emissions.fit_markov_emissions(
        [encoded.symbols for encoded, _ in examples],
        marginals,
        head_count + 1,
        markov_emissions.MAX_BIGRAM_CONTEXTS,
    )
    durations, ngram = fit_durations_and_ngram(examples, skill_count)
    relative = durations.probabilities / durations.probabilities.max(axis=1, keepdims=True)
    return Hsmm(
        emissions, 1.0, DurationModel(relative**DURATION_WEIGHT, durations.tail_decay**DURATION_WEIGHT), ngram
    )
