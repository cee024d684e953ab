"""Segment boundaries inferred from the lengths of plans.

Likelihood alone lets a short skill absorb the steps that tend to surround it. But if the action heads can
be grouped so that most episodes have one run of a group for each sentence, and almost none has more, then
a change of group is a boundary.
"""

from collections.abc import Sequence

import numpy as np

from groundling.data.array_types import Float64Array, IntArray

GROUP_COUNT = 3
RESTART_COUNT = 12
MAX_EPISODES = 400
MIN_EXACT_FRACTION = 0.5  # of episodes with as many runs as sentences
MAX_EXCESS_FRACTION = 0.05  # of episodes with more runs than sentences
MIN_DISTINCT_PLAN_LENGTHS = 3  # with fewer distinct lengths, a grouping could match by chance
# A move must reduce the cost by both of these margins together.
MIN_ABSOLUTE_GAIN = 2.0
MIN_RELATIVE_GAIN = 0.05
EXCESS_RUN_PENALTY = 4  # the cost of one excess run, relative to one missing run


def _compute_cost(excess: Float64Array) -> Float64Array:
    return np.asarray(np.log1p(np.where(excess > 0, EXCESS_RUN_PENALTY * excess, -excess)).sum(axis=0))


def _add_margin(cost: Float64Array) -> Float64Array:
    return (1 + MIN_RELATIVE_GAIN) * cost + MIN_ABSOLUTE_GAIN


def _run_hill_climbing(
    groups: IntArray, transition_counts: Float64Array, boundary_counts: Float64Array
) -> tuple[Float64Array, IntArray]:
    """Greedily move one head to another group while that reduces the cost.

    Return each episode's number of runs minus its number of sentences, and each head's group.
    """
    excess = (transition_counts * (groups[:, None] != groups)).sum(axis=(1, 2)) / 2 - boundary_counts
    while True:
        changes = transition_counts @ (groups[:, None] != np.arange(GROUP_COUNT))
        candidate_excess = (
            excess[:, None, None] + changes - np.take_along_axis(changes, groups[None, :, None], axis=2)
        )
        head, group = np.unravel_index(_compute_cost(candidate_excess).argmin(), candidate_excess.shape[1:])
        if _add_margin(_compute_cost(candidate_excess[:, head, group])) >= _compute_cost(excess):
            return excess, groups
        excess = candidate_excess[:, head, group]
        groups[head] = group


def group_heads(
    episodes: Sequence[IntArray], sentence_counts: Sequence[int], takes_arguments: IntArray
) -> IntArray:
    """Return each head's group, or all zeros if no grouping matches `sentence_counts`.

    `episodes` holds sequences of heads. Ties favor the grouping that starts from `takes_arguments`.
    """
    head_count = len(takes_arguments)
    stride = len(episodes) // MAX_EPISODES + 1  # files are often sorted by task
    episodes = episodes[::stride]
    boundary_counts = np.array(sentence_counts[::stride], np.float64) - 1
    if len(set(boundary_counts)) < MIN_DISTINCT_PLAN_LENGTHS:
        return np.zeros(head_count, np.int64)
    transition_counts = np.zeros((len(episodes), head_count, head_count))
    for episode_counts, steps in zip(transition_counts, episodes, strict=True):
        np.add.at(episode_counts, (steps[:-1], steps[1:]), steps[:-1] != steps[1:])
    transition_counts = transition_counts + transition_counts.transpose(0, 2, 1)
    rng = np.random.default_rng(0)
    initializations = [takes_arguments.copy(), *rng.integers(2, size=(RESTART_COUNT, head_count))]
    results = [
        _run_hill_climbing(initial_groups, transition_counts, boundary_counts)
        for initial_groups in initializations
    ]
    costs = [_compute_cost(results[0][0]), *(_add_margin(_compute_cost(excess)) for excess, _ in results[1:])]
    excess, groups = results[int(np.argmin(costs))]
    if np.mean(excess == 0) >= MIN_EXACT_FRACTION and np.mean(excess > 0) <= MAX_EXCESS_FRACTION:
        return groups
    return np.zeros_like(groups)
