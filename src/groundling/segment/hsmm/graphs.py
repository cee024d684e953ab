"""State graphs for decoding with or without a plan, and duration models."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from groundling.data.array_types import Float64Array, IntArray
from groundling.segment.hsmm.lattice import DurationModel, StateGraph
from groundling.segment.hsmm.skill_ngram import SkillNgram
from groundling.segment.hsmm.state_paths import Parse

PRIOR_LOG_DURATION_STD = 0.5
PRIOR_DURATION_COUNT = 4
OUTLIER_FRACTION = 0.01  # the mixture weight of a broad exponential distribution of durations
MAX_DURATION_TABLE_SIZE = 128


class SkillCandidates(NamedTuple):
    """Sentences x candidates: the skills that each sentence may denote, best first, and their log-weights."""

    skills: IntArray
    log_weights: Float64Array


def _expand_phases(skill_graph: StateGraph, phase_count: int) -> StateGraph:
    """Replace each node of `skill_graph` with a chain of `phase_count` nodes."""
    node_count = len(skill_graph.states)
    initial_weights, final_weights = np.full((2, node_count, phase_count), -np.inf)
    initial_weights[:, 0], final_weights[:, -1] = skill_graph.initial_weights, skill_graph.final_weights
    inner_sources = np.arange(node_count * phase_count).reshape(node_count, phase_count)[:, :-1].ravel()
    return StateGraph(
        (skill_graph.states[:, None] * phase_count + np.arange(phase_count)).ravel(),
        initial_weights.ravel(),
        final_weights.ravel(),
        np.append(skill_graph.sources * phase_count + phase_count - 1, inner_sources),
        np.append(skill_graph.targets * phase_count, inner_sources + 1),
        np.append(skill_graph.edge_weights, np.zeros(len(inner_sources))),
    )


def build_ngram_graph(ngram: SkillNgram, phase_count: int, is_mid_episode: bool = False) -> StateGraph:
    """Return the graph of all skill sequences, weighted by `ngram`.

    If `is_mid_episode`, a path starts and ends with any skill at no cost.
    """
    weights = np.log(ngram.probabilities)
    nodes = ngram.successors - 1
    node_count, skill_count = len(nodes) - 1, nodes.shape[1]
    initial_weights = np.full(node_count, -np.inf)
    if is_mid_episode:
        initial_weights[:skill_count] = 0
        final_weights = np.zeros(node_count)
    else:
        initial_weights[nodes[0]] = weights[0, :-1]
        final_weights = weights[1:, -1]
    sources = np.repeat(np.arange(node_count), skill_count)
    graph = StateGraph(
        ngram.last_skills[1:],
        initial_weights,
        final_weights,
        sources,
        nodes[1:].ravel(),
        weights[1:, :-1].ravel(),
    )
    return _expand_phases(graph, phase_count)


def build_plan_graph(plan: SkillCandidates, phase_count: int) -> StateGraph:
    """Return the graph that visits the sentences of `plan` in order, each as one of its candidate skills."""
    skills, weights = plan
    nodes = np.arange(skills.size).reshape(skills.shape)
    sources, targets = (a.ravel() for a in np.broadcast_arrays(nodes[:-1, :, None], nodes[1:, None, :]))
    initial_weights, final_weights = np.full((2, *skills.shape), -np.inf)
    initial_weights[0], final_weights[-1] = weights[0], 0
    graph = StateGraph(
        skills.ravel(),
        initial_weights.ravel(),
        final_weights.ravel(),
        sources,
        targets,
        weights.ravel()[targets],
    )
    return _expand_phases(graph, phase_count)


def build_uniform_durations(state_count: int) -> DurationModel:
    """Return a model that gives every duration the same weight."""
    return DurationModel(np.ones((state_count, 1)), np.ones(state_count))


def build_log_normal_durations(log_means: Float64Array, log_stds: Float64Array) -> DurationModel:
    """Discretize a log-normal distribution for each state. The geometric tail preserves its mass and mean."""
    log_means, log_stds = log_means[:, None], log_stds[:, None]
    table_size = int(np.clip(4 * np.exp(np.median(log_means)), 4, MAX_DURATION_TABLE_SIZE))
    bin_edges = np.arange(table_size) + 0.5
    z_scores = (np.log(bin_edges) - log_means) / log_stds
    survival = (1 - OUTLIER_FRACTION) * _compute_normal_cdf(-z_scores) + OUTLIER_FRACTION * np.exp(
        -bin_edges / table_size
    )
    survival[:, 0] = 1
    tail_expectation = (
        (1 - OUTLIER_FRACTION)
        * np.exp(log_means + log_stds**2 / 2)
        * _compute_normal_cdf(log_stds - z_scores[:, -1:])
    )
    tail_expectation += OUTLIER_FRACTION * np.exp(-bin_edges[-1] / table_size) * (bin_edges[-1] + table_size)
    exit_probability = 1 / np.maximum(tail_expectation / survival[:, -1:] - bin_edges[-1], 2)
    return DurationModel(
        np.hstack([-np.diff(survival), survival[:, -1:] * exit_probability]), 1 - exit_probability[:, 0]
    )


def _compute_normal_cdf(z_scores: Float64Array) -> Float64Array:
    return np.asarray(np.vectorize(math.erfc, [float])(-z_scores / math.sqrt(2)) / 2)


def fit_durations(parses: Sequence[Parse], state_count: int) -> DurationModel:
    states, starts, ends = (
        np.concatenate(p) for p in zip(*(parse.get_phase_intervals() for parse in parses), strict=True)
    )
    log_durations, counts = np.log(ends - starts), np.bincount(states, minlength=state_count)
    log_means = (np.bincount(states, log_durations, state_count) + 0.01 * log_durations.mean()) / (
        counts + 0.01
    )
    squared_errors = np.bincount(states, (log_durations - log_means[states]) ** 2, state_count)
    return build_log_normal_durations(
        log_means,
        np.sqrt(
            (squared_errors + PRIOR_DURATION_COUNT * PRIOR_LOG_DURATION_STD**2)
            / (counts + PRIOR_DURATION_COUNT)
        ),
    )
