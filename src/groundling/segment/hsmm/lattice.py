"""The semi-Markov lattice: all segmentations of a sequence along a graph of states.

A segment [a, b) in state s scores

    opening[a, s] + inside[a, s] + ... + inside[b - 1, s] + closing[b - 1, s] + log p(length = b - a | s)

and a path adds the graph's weights. That is symmetric in time, so one kernel computes both passes.
"""

import math
from typing import NamedTuple

import numpy as np

from groundling.data.array_types import Float64Array, IntArray
from groundling.data.serialization import serializable
from groundling.runtime.jit import jit, jit_fastmath

RESCALE_THRESHOLD = 150.0  # nats by which a node's stored weights may drift from its log-scale
MIN_LOG_WEIGHT = -300.0


class SegmentScores(NamedTuple):
    """Log-scores, each of shape (frames, states)."""

    inside: Float64Array
    opening: Float64Array
    closing: Float64Array

    @staticmethod
    def from_frame_scores(inside: Float64Array) -> SegmentScores:
        return SegmentScores(inside, np.zeros_like(inside), np.zeros_like(inside))


@serializable("segment.duration_model", {"probabilities": "chances", "tail_decay": "tail"})
class DurationModel(NamedTuple):
    """`probabilities[s, d - 1]` is the positive probability of duration d in state s.

    Each frame beyond the table multiplies the last entry by `tail_decay[s]`.
    """

    probabilities: Float64Array
    tail_decay: Float64Array


class StateGraph(NamedTuple):
    """Nodes, each in some state, with log-weights for starting, ending and following an edge."""

    states: IntArray
    initial_weights: Float64Array
    final_weights: Float64Array
    sources: IntArray
    targets: IntArray
    edge_weights: Float64Array

    def reverse_edges(self) -> StateGraph:
        return StateGraph(
            self.states,
            self.final_weights,
            self.initial_weights,
            self.targets,
            self.sources,
            self.edge_weights,
        )


class ViterbiPath(NamedTuple):
    score: float
    nodes: IntArray
    boundaries: IntArray  # segment i covers the frames `boundaries[i]:boundaries[i + 1]`


class NodePosterior(NamedTuple):
    """The log partition function, and boundary probabilities of shape (frames, nodes)."""

    log_partition: float
    start_probs: Float64Array
    end_probs: Float64Array

    @property
    def occupancy(self) -> Float64Array:
        return np.clip(np.cumsum(self.start_probs - self.end_probs, axis=0) + self.end_probs, 0, 1)


def find_best_path(scores: SegmentScores, durations: DurationModel, graph: StateGraph) -> ViterbiPath:
    """Run the Viterbi algorithm."""
    entering, leaving = _run_forward_pass(*scores, *durations, *graph, True)
    final_scores = leaving[-1] + graph.final_weights
    nodes, boundaries = _backtrack_path(
        *scores, *durations, *graph, entering, leaving, int(final_scores.argmax())
    )
    return ViterbiPath(float(final_scores.max()), nodes, boundaries)


def compute_posterior(scores: SegmentScores, durations: DurationModel, graph: StateGraph) -> NodePosterior:
    """Run the forward-backward algorithm."""
    entering, leaving = _run_forward_pass(*scores, *durations, *graph, False)
    reversed_scores = (np.ascontiguousarray(s[::-1]) for s in (scores.inside, scores.closing, scores.opening))
    backward_entering, backward_leaving = _run_forward_pass(
        *reversed_scores, *durations, *graph.reverse_edges(), False
    )
    log_partition = float(np.logaddexp.reduce(leaving[-1] + graph.final_weights))
    log_starts = entering + backward_leaving[::-1] - log_partition
    log_ends = leaving + backward_entering[::-1] - log_partition
    return NodePosterior(
        log_partition, np.exp(np.maximum(log_starts, -60)), np.exp(np.maximum(log_ends, -60))
    )


@jit_fastmath
def _reduce_products(weights: Float64Array, probabilities: Float64Array, use_max: bool) -> float:
    """Return the sum of `weights * probabilities`, or their maximum if `use_max`."""
    total = 0.0
    if use_max:
        for age in range(len(weights)):
            total = max(total, weights[age] * probabilities[age])
    else:
        for age in range(len(weights)):
            total += weights[age] * probabilities[age]
    return total


@jit
def _follow_edges(
    leaving: Float64Array,
    sources: IntArray,
    targets: IntArray,
    weights: Float64Array,
    use_max: bool,
    entering: Float64Array,
    sums: Float64Array,
) -> None:
    """Fill `entering` with the log-sum-exp, or the maximum, over each node's incoming edges. `sums` is
    scratch space.
    """
    entering[:] = -np.inf
    for edge in range(len(sources)):
        entering[targets[edge]] = max(entering[targets[edge]], leaving[sources[edge]] + weights[edge])
    if use_max:
        return
    sums[:] = 0.0
    for edge in range(len(sources)):
        log_ratio = leaving[sources[edge]] + weights[edge] - entering[targets[edge]]
        if log_ratio > -25:
            sums[targets[edge]] += math.exp(log_ratio) if log_ratio else 1.0
    for node in range(len(sums)):
        if sums[node] > 1:
            entering[node] += math.log(sums[node])


@jit
def _run_forward_pass(
    inside: Float64Array,
    opening: Float64Array,
    closing: Float64Array,
    probabilities: Float64Array,
    tail_decay: Float64Array,
    states: IntArray,
    initial_weights: Float64Array,
    final_weights: Float64Array,
    sources: IntArray,
    targets: IntArray,
    weights: Float64Array,
    use_max: bool,
) -> tuple[Float64Array, Float64Array]:
    """Return the log-scores of all paths (the best, if `use_max`) that enter and leave each node at each
    frame.

    Each node holds the weights of its open segments in a ring buffer, by age, relative to its own
    log-scale. They all gain the same `inside` score, which is added to that scale, so a frame costs one
    dot product.
    """
    frame_count = len(inside)
    node_count = len(states)
    table_size = probabilities.shape[1]
    entering, leaving = np.empty((frame_count, node_count)), np.full((frame_count, node_count), -np.inf)
    ring_buffers = np.zeros((node_count, 2 * table_size))  # stored twice, so that every window is contiguous
    tail_weights = np.zeros(node_count)  # the weight of open segments that are longer than the duration table
    log_scales = np.full(node_count, -np.inf)
    sums = np.zeros(node_count)
    entering[0] = initial_weights
    for frame in range(frame_count):
        if frame:
            _follow_edges(leaving[frame - 1], sources, targets, weights, use_max, entering[frame], sums)
        ring_start = -frame % table_size
        for node in range(node_count):
            state = states[node]
            newest = entering[frame, node] + opening[frame, state]
            if newest == -np.inf and log_scales[node] == -np.inf:
                continue
            oldest = ring_buffers[node, ring_start] * probabilities[state, table_size - 1]
            tail_weights[node] = (
                max(tail_weights[node], oldest) if use_max else tail_weights[node] + oldest
            ) * tail_decay[state]
            if newest > log_scales[node] + RESCALE_THRESHOLD:
                _rescale_node(ring_buffers, tail_weights, node, log_scales[node] - newest)
                log_scales[node] = newest
            log_ratio = newest - log_scales[node]
            ring_buffers[node, ring_start] = ring_buffers[node, ring_start + table_size] = (
                math.exp(log_ratio) if log_ratio > MIN_LOG_WEIGHT else 0.0
            )
            log_scales[node] += inside[frame, state]
            total = _reduce_products(
                ring_buffers[node, ring_start : ring_start + table_size], probabilities[state], use_max
            )
            log_total = math.log(max(total, tail_weights[node]) if use_max else total + tail_weights[node])
            leaving[frame, node] = log_total + log_scales[node] + closing[frame, state]
            if log_total < -RESCALE_THRESHOLD:
                _rescale_node(ring_buffers, tail_weights, node, RESCALE_THRESHOLD)
                log_scales[node] -= RESCALE_THRESHOLD
    return entering, leaving


@jit
def _rescale_node(
    ring_buffers: Float64Array, tail_weights: Float64Array, node: int, log_factor: float
) -> None:
    factor = math.exp(log_factor) if log_factor > 2 * MIN_LOG_WEIGHT else 0.0
    tail_weights[node] *= factor
    for age in range(ring_buffers.shape[1]):
        weight = ring_buffers[node, age] * factor
        ring_buffers[node, age] = weight if weight > 1e-200 else 0.0


@jit
def _backtrack_path(
    inside: Float64Array,
    opening: Float64Array,
    closing: Float64Array,
    probabilities: Float64Array,
    tail_decay: Float64Array,
    states: IntArray,
    initial_weights: Float64Array,
    final_weights: Float64Array,
    sources: IntArray,
    targets: IntArray,
    weights: Float64Array,
    entering: Float64Array,
    leaving: Float64Array,
    node: int,
) -> tuple[IntArray, IntArray]:
    """Return the nodes and boundaries of the best path that ends in `node`, recomputing each argmax."""
    end = len(inside)
    table_size = probabilities.shape[1]
    nodes, boundaries = [node], [end]
    while True:
        state = states[node]
        target_score = leaving[end - 1, node]
        score = closing[end - 1, state]
        best_score, best_start = -np.inf, 0
        for start in range(end - 1, -1, -1):
            length = end - start
            score += inside[start, state] + (math.log(tail_decay[state]) if length > table_size else 0.0)
            path_score = score + entering[start, node] + opening[start, state]
            path_score += math.log(probabilities[state, min(length, table_size) - 1])
            if path_score > best_score:
                best_score, best_start = path_score, start
            if best_score >= target_score - 1e-6:
                break
        end = best_start
        boundaries.append(end)
        if end == 0:
            return np.array(nodes[::-1]), np.array(boundaries[::-1])
        best_score, source = -np.inf, 0
        for edge in range(len(sources)):
            if targets[edge] == node and leaving[end - 1, sources[edge]] + weights[edge] > best_score:
                best_score, source = leaving[end - 1, sources[edge]] + weights[edge], sources[edge]
        node = source
        nodes.append(node)
