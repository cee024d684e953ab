"""The compiled lattice kernels against a brute-force enumeration of all paths."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp

from groundling.segment.hsmm.lattice import (
    DurationModel,
    SegmentScores,
    StateGraph,
    compute_posterior,
    find_best_path,
)


def compute_segment_score(scores, durations, state, start, end):
    table_size = durations.probabilities.shape[1]
    duration_score = math.log(durations.probabilities[state, min(end - start, table_size) - 1])
    duration_score += max(end - start - table_size, 0) * math.log(durations.tail_decay[state])
    inside = scores.inside[start:end, state].sum()
    return scores.opening[start, state] + inside + scores.closing[end - 1, state] + duration_score


def enumerate_paths(scores, durations, graph):
    """Yield each path's score and its segments, as (node, start, end)."""

    def enumerate_suffixes(node, start):
        for end in range(start + 1, len(scores.inside) + 1):
            segment_score = compute_segment_score(scores, durations, graph.states[node], start, end)
            if end == len(scores.inside):
                yield segment_score + graph.final_weights[node], [(node, start, end)]
                continue
            for source, target, weight in zip(graph.sources, graph.targets, graph.edge_weights, strict=True):
                for suffix_score, segments in enumerate_suffixes(target, end) if source == node else ():
                    yield segment_score + weight + suffix_score, [(node, start, end), *segments]

    for node, weight in enumerate(graph.initial_weights):
        yield from ((weight + score, segments) for score, segments in enumerate_suffixes(node, 0))


def generate_lattice(seed, frame_count, node_count, table_size, scale):
    rng = np.random.default_rng(seed)
    adjacency = rng.random((node_count, node_count)) < 0.6
    sources, targets = map(np.ascontiguousarray, np.nonzero(adjacency))
    initial_weights, final_weights = rng.normal(size=(2, node_count))
    initial_weights[1:][rng.random(node_count - 1) < 0.3] = -np.inf
    return (
        SegmentScores(*rng.normal(0, scale, (3, frame_count, 2))),
        DurationModel(rng.uniform(0.01, 1, (2, table_size)), rng.uniform(0.1, 1, 2)),
        StateGraph(
            rng.integers(2, size=node_count),
            initial_weights,
            final_weights,
            sources,
            targets,
            rng.normal(size=len(sources)),
        ),
    )


lattices = st.builds(
    generate_lattice,
    st.integers(0, 9999),
    st.integers(1, 6),
    st.integers(1, 3),
    st.integers(1, 4),
    st.sampled_from([1, 30]),
)


@given(lattices)
def test_find_best_path_matches_brute_force(problem):
    score, segments = max(enumerate_paths(*problem))
    path = find_best_path(*problem)
    assert path.score == pytest.approx(score)
    assert list(zip(path.nodes, path.boundaries, path.boundaries[1:], strict=False)) == segments


@given(lattices)
def test_compute_posterior_matches_brute_force(problem):
    paths = list(enumerate_paths(*problem))
    posterior = compute_posterior(*problem)
    total = logsumexp([score for score, _ in paths])
    start_probs, end_probs, occupancy = np.zeros((3, *posterior.start_probs.shape))
    for score, segments in paths:
        for node, start, end in segments:
            start_probs[start, node] += math.exp(score - total)
            end_probs[end - 1, node] += math.exp(score - total)
            occupancy[start:end, node] += math.exp(score - total)
    assert posterior.log_partition == pytest.approx(total)
    for actual, expected in (
        (posterior.start_probs, start_probs),
        (posterior.end_probs, end_probs),
        (posterior.occupancy, occupancy),
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-7)


def test_long_episode_neither_overflows_nor_underflows():
    problem = generate_lattice(3, 50_000, 3, 40, 12)
    posterior = compute_posterior(*problem)
    path = find_best_path(*problem)
    np.testing.assert_allclose(posterior.occupancy.sum(axis=1), 1, atol=1e-3)
    assert path.score < posterior.log_partition
