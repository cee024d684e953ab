"""Alignment of untimed plans with their episodes from a flat start, by annealed expectation-maximization
(EM).

Soft alignments and an initially small model keep early errors from reinforcing themselves.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from groundling.core.metrics import softmax
from groundling.data.array_types import Float64Array, IntArray
from groundling.runtime.parallel import parallel_map
from groundling.runtime.progress import Deadline
from groundling.segment.features import numeric_features
from groundling.segment.features.featurizer import EpisodeFeatures, Featurizer
from groundling.segment.hsmm import graphs, markov_emissions
from groundling.segment.hsmm.graphs import SkillCandidates
from groundling.segment.hsmm.lattice import DurationModel, SegmentScores, compute_posterior, find_best_path
from groundling.segment.hsmm.model import check_lattice_size
from groundling.segment.hsmm.state_paths import Parse, StateMarginals
from groundling.segment.labels.label_templates import TemplateLexicon
from groundling.segment.training.boundary_hints import group_heads

LOG_DURATION_STD = 0.5
GROUP_BOUNDARY_BONUS = 10.0  # nats for a boundary between two groups of heads
HEAD_CHANGE_BONUS = 1.5  # nats for a boundary between any two different heads
ANNEALING_SCHEDULE = [0.5, 0.7, *[1.0] * 6]
MAX_COMPONENTS = 48
MAX_RESTART_FRAMES = 20_000  # with more frames, one initialization is enough


class AnnotatedEpisode(NamedTuple):
    encoded: EpisodeFeatures
    template_ids: IntArray
    span_parse: Parse | None  # the boundaries of the annotated spans, if any


class Alignment(NamedTuple):
    log_likelihood: float
    lexicon: TemplateLexicon
    parses: list[Parse]


class _AnnealingStage(NamedTuple):
    phase_count: int
    shrinkage: float
    emission_weights: Sequence[float]  # one for each EM iteration


def get_skill_candidates(lexicon: TemplateLexicon, template_ids: IntArray) -> SkillCandidates:
    return SkillCandidates(
        lexicon.candidates.skills[template_ids], lexicon.candidates.log_weights[template_ids]
    )


def build_parse_from_labels(episode: AnnotatedEpisode, lexicon: TemplateLexicon) -> Parse:
    """Assign each annotated span the best candidate skill of its sentence."""
    assert episode.span_parse
    return Parse(get_skill_candidates(lexicon, episode.template_ids).skills[:, 0], episode.span_parse.bounds)


# Maps each episode's marginals, the stage and the emission weight to new scores and durations.
MaximizationStep = Callable[
    [Sequence[StateMarginals], _AnnealingStage, float], tuple[list[SegmentScores], DurationModel]
]


def _update_symbolic_scores(
    encoded_episodes: Sequence[EpisodeFeatures],
    head_groups: IntArray,
    marginals: Sequence[StateMarginals],
    stage: _AnnealingStage,
    weight: float,
) -> tuple[list[SegmentScores], DurationModel]:
    model = markov_emissions.fit_markov_emissions(
        [encoded.symbols for encoded in encoded_episodes], marginals, len(head_groups)
    )
    scores = []
    for encoded in encoded_episodes:
        inside, opening, closing = (weight * part for part in model.compute_scores(encoded.symbols))
        is_group_boundary = np.diff(head_groups[encoded.symbols.heads], prepend=-1) != 0
        bonus = np.maximum(
            GROUP_BOUNDARY_BONUS * is_group_boundary,
            HEAD_CHANGE_BONUS * (encoded.symbols.heads != encoded.symbols.previous_heads),
        )
        scores.append(SegmentScores(inside, opening + bonus[:, None], closing))
    return scores, graphs.build_uniform_durations(model.start_log_probs.shape[1])


def _update_numeric_scores(
    points: Sequence[Float64Array], marginals: Sequence[StateMarginals], stage: _AnnealingStage, weight: float
) -> tuple[list[SegmentScores], DurationModel]:
    """Fit Gaussians with a tied covariance. With over two episodes, each is scored by the others' means."""
    counts = np.array([m.occupancy.sum(axis=0) for m in marginals])
    sums = np.array([m.occupancy.T @ x for m, x in zip(marginals, points, strict=True)])
    total_count = counts.sum(axis=0)
    total_sum = sums.sum(axis=0)
    segment_counts = sum(m.start_probs.sum(axis=0) for m in marginals)
    mean_duration = total_count.sum() / np.sum(segment_counts)
    dimension = total_sum.shape[1]
    within_covariance = (
        sum(x.T @ x for x in points) - (total_sum.T / (total_count + 1e-9)) @ total_sum
    ) / counts.sum()
    precision = np.linalg.inv((1 - stage.shrinkage) * within_covariance + stage.shrinkage * np.eye(dimension))
    scores = []
    for x, episode_count, episode_sum in zip(points, counts, sums, strict=True):
        held_out_weight = 1.0 if len(points) > 2 else 0.0
        means = (total_sum - held_out_weight * episode_sum) / (
            total_count - held_out_weight * episode_count + mean_duration / 2
        )[:, None]
        coefficients = precision @ means.T
        scores.append(
            SegmentScores.from_frame_scores(
                weight / np.sqrt(dimension) * (x @ coefficients - (means.T * coefficients).sum(axis=0) / 2)
            )
        )
    log_means = np.log((total_count + mean_duration) / (segment_counts + 1)) - LOG_DURATION_STD**2 / 2
    return scores, graphs.build_log_normal_durations(log_means, np.full(len(log_means), LOG_DURATION_STD))


def _project_features(
    encoded_episodes: Sequence[EpisodeFeatures], featurizer: Featurizer, level_block: int
) -> list[Float64Array]:
    points = [
        numeric_features.select_blocks(
            s.features,
            featurizer.signal_count,
            level_block,
            numeric_features.FRAME_VARIANCE,
            numeric_features.WINDOW_VARIANCE,
        )
        for s in encoded_episodes
    ]
    components = np.linalg.eigh(sum(x.T @ x for x in points))[1][:, -MAX_COMPONENTS:]
    return [x @ components for x in points]


def _resplit_phases(parse: Parse, phase_count: int) -> Parse:
    return Parse.from_spans(parse.skills, parse.starts, parse.ends, phase_count)


def _compute_flat_start(
    episode: AnnotatedEpisode, lexicon: TemplateLexicon, phase_count: int
) -> StateMarginals:
    """Return the state marginals under the duration prior alone, ignoring the signals."""
    plan = get_skill_candidates(lexicon, episode.template_ids)
    state_count = lexicon.skill_counts.shape[1] * phase_count
    graph = graphs.build_plan_graph(SkillCandidates(plan.skills[:, :1], plan.log_weights[:, :1]), phase_count)
    check_lattice_size(episode.encoded, graphs.build_plan_graph(plan, phase_count))
    log_mean = np.log(episode.encoded.frame_count / len(graph.states)) - LOG_DURATION_STD**2 / 2
    durations = graphs.build_log_normal_durations(
        np.full(state_count, log_mean), np.full(state_count, LOG_DURATION_STD)
    )
    scores = SegmentScores.from_frame_scores(np.zeros((episode.encoded.frame_count, state_count)))
    return StateMarginals.from_posterior(compute_posterior(scores, durations, graph), graph, state_count)


def compute_span_posteriors(
    scores: SegmentScores, span_parse: Parse, plan: SkillCandidates, phase_count: int
) -> Float64Array:
    """Return spans x candidates: the probability of each skill of `plan` for each span of `span_parse`."""
    cumulative_scores = np.vstack([np.zeros_like(scores.inside[:1]), scores.inside.cumsum(axis=0)])
    weights = plan.log_weights
    bounds = _resplit_phases(span_parse, phase_count).bounds[:, :, None]
    for phase in range(phase_count):
        start, end, states = bounds[:, phase], bounds[:, phase + 1], plan.skills * phase_count + phase
        boundary_scores = (
            scores.opening[np.minimum(start, len(cumulative_scores) - 2), states]
            + scores.closing[end - 1, states]
        )
        weights = (
            weights + cumulative_scores[end, states] - cumulative_scores[start, states] + boundary_scores
        )
    return np.asarray(softmax(weights))


def _run_annealed_em(
    episodes: Sequence[AnnotatedEpisode],
    lexicon: TemplateLexicon,
    deadline: Deadline,
    schedule: Sequence[tuple[MaximizationStep, _AnnealingStage]],
) -> Alignment:
    parses = [build_parse_from_labels(e, lexicon) if e.span_parse else None for e in episodes]
    log_likelihood = 0.0
    for m_step, stage in schedule:
        phase_count = stage.phase_count
        state_count = lexicon.skill_counts.shape[1] * phase_count
        marginals = [
            _resplit_phases(parse, phase_count).to_marginals(e.encoded.frame_count, state_count)
            if parse
            else _compute_flat_start(e, lexicon, phase_count)
            for e, parse in zip(episodes, parses, strict=True)
        ]
        for iteration, weight in enumerate(stage.emission_weights, 1):
            is_last = iteration == len(stage.emission_weights) or deadline.is_expired
            scores, durations = m_step(marginals, stage, weight)
            skill_counts = np.zeros_like(lexicon.skill_counts)
            log_likelihood = 0.0
            for index, (episode, episode_scores) in enumerate(zip(episodes, scores, strict=True)):
                plan = get_skill_candidates(lexicon, episode.template_ids)
                if episode.span_parse:
                    probabilities = compute_span_posteriors(
                        episode_scores, episode.span_parse, plan, phase_count
                    )
                    skills = plan.skills[np.arange(len(probabilities)), probabilities.argmax(axis=1)]
                    parses[index] = span_parse = _resplit_phases(
                        Parse(skills, episode.span_parse.bounds), phase_count
                    )
                    marginals[index] = span_parse.to_marginals(episode.encoded.frame_count, state_count)
                else:
                    graph = graphs.build_plan_graph(plan, phase_count)
                    posterior = compute_posterior(episode_scores, durations, graph)
                    marginals[index] = StateMarginals.from_posterior(posterior, graph, state_count)
                    log_likelihood += posterior.log_partition
                    probabilities = (
                        posterior.start_probs[:, ::phase_count].sum(axis=0).reshape(plan.skills.shape)
                    )
                    if is_last:
                        parses[index] = Parse.from_path(
                            find_best_path(episode_scores, durations, graph), graph, phase_count
                        )
                np.add.at(skill_counts, (episode.template_ids[:, None], plan.skills), probabilities)
            if lexicon.is_free_text:
                lexicon = lexicon.with_skill_counts(
                    np.where(skill_counts.any(axis=1, keepdims=True), skill_counts, lexicon.skill_counts)
                )
            if is_last:
                break
    return Alignment(log_likelihood, lexicon, [parse for parse in parses if parse])


def align_plans(
    episodes: Sequence[AnnotatedEpisode],
    lexicon: TemplateLexicon,
    featurizer: Featurizer,
    deadline: Deadline,
    workers: int | None,
) -> Alignment:
    """Return the alignment with the highest likelihood among several initializations.

    Every episode with a plan must have at least `featurizer.phase_count` frames for each sentence.
    """
    encoded_episodes = [episode.encoded for episode in episodes]
    phase_count = featurizer.phase_count
    schedules: list[list[tuple[MaximizationStep, _AnnealingStage]]]
    if featurizer.is_symbolic:
        plans = [episode for episode in episodes if not episode.span_parse]
        heads = [e.encoded.symbols.heads for e in plans]
        sentence_counts = [len(e.template_ids) for e in plans]
        takes_arguments = np.array(
            [
                *(
                    featurizer.vocabulary.get_arity(head) > 0
                    for head in range(len(featurizer.vocabulary.heads))
                ),
                0,
            ]
        )
        m_step = partial(
            _update_symbolic_scores, encoded_episodes, group_heads(heads, sentence_counts, takes_arguments)
        )
        schedules = [[(m_step, _AnnealingStage(1, 0, ANNEALING_SCHEDULE))]]
    else:
        centered_step, uncentered_step = (
            partial(_update_numeric_scores, _project_features(encoded_episodes, featurizer, block))
            for block in (numeric_features.CENTERED_LEVEL, numeric_features.LEVEL)
        )
        annealed_weights = np.geomspace(0.03, 1, 12).tolist()
        final_stages: list[tuple[Any, _AnnealingStage]] = [
            (centered_step, _AnnealingStage(phase_count, 0.4, [0.7, 1, 1]))
        ]
        initializations = [
            (centered_step, 1, 0.8),
            (centered_step, phase_count, 0.3),
            (uncentered_step, 1, 0.4),
            (centered_step, phase_count, 0.8),
        ]
        schedules = [
            [(m_step, _AnnealingStage(initial_phase_count, shrinkage, annealed_weights)), *final_stages]
            for m_step, initial_phase_count, shrinkage in initializations
        ]
        if all(episode.span_parse for episode in episodes):
            schedules = [final_stages]
        elif sum(encoded.frame_count for encoded in encoded_episodes) > MAX_RESTART_FRAMES:
            del schedules[1:]
    tasks = {f"start {number}": schedule for number, schedule in enumerate(schedules, 1)}
    run_em = partial(_run_annealed_em, episodes, lexicon, deadline)
    return max(
        parallel_map(run_em, tasks, workers, "Aligning", threads=True, local=True),
        key=lambda alignment: alignment.log_likelihood,
    )
