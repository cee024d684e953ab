"""Grouping of skills with similar segments, and merging of free-text clusters that are one skill.

Similar segments never merge two labels: "lift" and "lower" can have the same signals.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from groundling.data.array_types import Float64Array, IntArray
from groundling.segment.features import numeric_features
from groundling.segment.features.featurizer import Featurizer
from groundling.segment.hsmm.model import ParsedEpisode, compute_state_statistics
from groundling.segment.hsmm.state_paths import Parse
from groundling.segment.training.tuning import is_piecewise_constant

COMPONENT_COUNT = 10
MAX_WARD_DISTANCE = 2.5  # two samples of one skill have a normalized Ward distance of about 1
MAX_HEAD_DISTANCE = 0.12  # squared distance between symbolic segment embeddings, which have unit norm
MAX_GROUPS = 48
MIN_EXPLAINED_VARIANCE = 0.6
MIN_WORD_SIMILARITY = 0.7  # cosine
MIN_HEAD_SIMILARITY = 0.2  # cosine
MIN_GROUP_FRACTION = 0.005  # of the segments


def compute_phase_means(frames: NDArray[np.floating], parse: Parse) -> Float64Array:
    """Return segments x phases x columns. An empty phase takes the nearest frame."""
    starts = np.minimum(parse.bounds[:, :-1], len(frames) - 1)
    ends = np.maximum(parse.bounds[:, 1:], starts + 1)
    cumulative_sums = np.vstack([np.zeros(frames.shape[1]), frames.cumsum(axis=0, dtype=np.float64)])
    return np.asarray((cumulative_sums[ends] - cumulative_sums[starts]) / (ends - starts)[:, :, None])


def embed_segments(
    examples: Sequence[ParsedEpisode], featurizer: Featurizer, skill_count: int
) -> Float64Array:
    """Return a vector for each segment: the square roots of its head frequencies, or the principal components
    of its whitened features.
    """
    if featurizer.is_symbolic:
        one_hot = np.eye(len(featurizer.vocabulary.heads) + 1)
        return np.sqrt(
            np.vstack([compute_phase_means(one_hot[s.symbols.heads], p)[:, 0] for s, p in examples])
        )
    blocks = range(
        numeric_features.CENTERED_LEVEL if len(examples) > 1 else numeric_features.LEVEL,
        numeric_features.SKEW,
    )
    if np.median([len(parse.skills) for _, parse in examples]) < 8:  # the episode mean is uninformative
        blocks = range(numeric_features.LEVEL, numeric_features.SKEW)
    if is_piecewise_constant(examples, featurizer.signal_count):
        blocks = range(numeric_features.LEVEL, numeric_features.CENTERED_LEVEL)
    examples = [
        ParsedEpisode(
            s._replace(
                features=numeric_features.select_blocks(s.features, featurizer.signal_count, *blocks).astype(
                    np.float32
                )
            ),
            p,
        )
        for s, p in examples
    ]
    pooled_covariance = compute_state_statistics(
        examples, skill_count * featurizer.phase_count
    ).pooled_covariance
    whitening_matrix = np.linalg.inv(
        np.linalg.cholesky(0.8 * pooled_covariance + 0.2 * np.eye(len(pooled_covariance)))
    ).T
    points = (
        np.vstack([compute_phase_means(encoded.features, parse) for encoded, parse in examples])
        @ whitening_matrix
    )
    points = (points - points.mean(axis=0)).reshape(len(points), -1)
    components = np.linalg.svd(points[:: -(-len(points) // 1000)], full_matrices=False)[2][:COMPONENT_COUNT]
    return np.asarray(points @ components.T)


def compute_squared_distances(points: Float64Array, other_points: Float64Array) -> Float64Array:
    squared_distances = (
        (points**2).sum(axis=1)[:, None] + (other_points**2).sum(axis=1) - 2 * points @ other_points.T
    )
    return np.asarray(np.maximum(squared_distances, 0))


def _estimate_within_variance(points: Float64Array, skills: IntArray, scatter: Float64Array) -> float:
    """Return the mean squared distance of a segment from its skill's centroid."""
    degrees_of_freedom = len(points) - len(np.unique(skills))
    if degrees_of_freedom >= 4:
        return float(scatter.sum() / degrees_of_freedom)
    neighbor_distances = (
        compute_squared_distances(points, points) + np.diag(np.full(len(points), np.inf))
    ).min(axis=1)
    return float(min(np.median(neighbor_distances) / 2, points.var(axis=0).sum() / 50))


# Maps each pair's squared distance and normalized Ward distance to a cost. Pairs below 1 are merged.
MergeCost = Callable[[Float64Array, Float64Array], Float64Array]


def _agglomerate_skills(
    points: Float64Array, examples: Sequence[ParsedEpisode], skill_count: int, compute_cost: MergeCost
) -> IntArray:
    """Return each skill's group, or -1 if it has no segment. `points` has a row for each segment."""
    skills = np.concatenate([parse.skills for _, parse in examples])
    sizes = np.bincount(skills, minlength=skill_count).astype(float)
    means = np.eye(skill_count)[skills].T @ points / np.maximum(sizes, 1)[:, None]
    scatter = np.bincount(skills, ((points - means[skills]) ** 2).sum(axis=1), skill_count).astype(float)
    within_variance = _estimate_within_variance(points, skills, scatter) + 1e-9
    groups = np.arange(skill_count)
    is_active = sizes > 0
    while True:
        merged_sizes = sizes[:, None] + sizes
        squared_distances = compute_squared_distances(means, means)
        scatter_increase = squared_distances * sizes[:, None] * sizes / np.maximum(merged_sizes, 1)
        costs = compute_cost(
            squared_distances,
            scatter_increase * (merged_sizes + 2) / (scatter[:, None] + scatter + 4 * within_variance),
        )
        costs[~(is_active[:, None] & is_active) | np.tri(skill_count, dtype=bool)] = np.inf
        target, source = np.unravel_index(costs.argmin(), costs.shape)
        if not costs[target, source] < 1:
            return np.where(is_active[groups], np.cumsum(is_active)[groups] - 1, -1)
        means[target] = (sizes[target] * means[target] + sizes[source] * means[source]) / merged_sizes[
            target, source
        ]
        scatter[target] += scatter[source] + scatter_increase[target, source]
        sizes[target] = merged_sizes[target, source]
        is_active[source] = False
        groups[groups == source] = target


def _append_neighbors(points: Float64Array, examples: Sequence[ParsedEpisode]) -> Float64Array:
    """Append to each segment's row those of the previous and next segments, or zeros at an episode's ends."""
    boundaries = np.cumsum([len(parse.skills) for _, parse in examples])[:-1]
    padded = [np.pad(rows, ((1, 1), (0, 0))) for rows in np.split(points, boundaries)]
    return np.vstack([np.hstack([rows[1:-1], rows[:-2], rows[2:]]) for rows in padded])


def merge_clusters(examples: Sequence[ParsedEpisode], featurizer: Featurizer, cluster_count: int) -> IntArray:
    """Return the new skill of each free-text cluster, or -1 if it has no segment.

    Different skills can have the same numeric signals, so their neighboring segments must be similar too.
    """
    points = embed_segments(examples, featurizer, cluster_count)
    if featurizer.is_symbolic:
        return _agglomerate_skills(
            points,
            examples,
            cluster_count,
            lambda squared_distances, _: squared_distances / MAX_HEAD_DISTANCE,
        )
    groups = group_similar_skills(examples, featurizer, cluster_count)
    penalty = np.where(groups[:, None] == groups, 0, np.inf)
    points = _append_neighbors(points, examples)
    return _agglomerate_skills(
        points,
        examples,
        cluster_count,
        lambda _, ward_distances: ward_distances / MAX_WARD_DISTANCE + penalty,
    )


def are_clusters_supported(
    examples: Sequence[ParsedEpisode],
    template_ids: Sequence[IntArray],
    featurizer: Featurizer,
    cluster_count: int,
) -> bool:
    """Return whether the `cluster_count` clusters of free text that label `examples` are skills.

    Annotators seldom put a boundary between two segments of one skill. Clusters that join such segments
    nearly as often as chance does must explain the signals, and none may join most of them.
    """
    are_joined = np.concatenate(
        [
            (np.diff(parse.skills) == 0)[np.diff(indices) != 0]
            for (_, parse), indices in zip(examples, template_ids, strict=True)
        ]
    )
    joined_fraction = are_joined.sum() / max(len(are_joined), 1)
    skills = np.concatenate([parse.skills for _, parse in examples])
    sizes = np.bincount(skills, minlength=cluster_count)
    if joined_fraction <= np.sum((sizes / len(skills)) ** 2) / 2:
        return True
    points = embed_segments(examples, featurizer, cluster_count)
    means = np.eye(cluster_count)[skills].T @ points / np.maximum(sizes, 1)[:, None]
    is_explained = means[skills].var(axis=0).sum() > MIN_EXPLAINED_VARIANCE * points.var(axis=0).sum()
    return bool(joined_fraction <= 0.5 and is_explained)


def group_similar_skills(
    examples: Sequence[ParsedEpisode], featurizer: Featurizer, skill_count: int
) -> IntArray:
    """Return a group for each skill, shared by those with similar segments, or -1 if it has no segment."""

    def compute_cost(squared_distances: Float64Array, ward_distances: Float64Array) -> Float64Array:
        return (
            np.maximum(squared_distances / MAX_HEAD_DISTANCE, ward_distances / 2 / MAX_WARD_DISTANCE)
            if featurizer.is_symbolic
            else ward_distances / MAX_WARD_DISTANCE
        )

    return _agglomerate_skills(
        embed_segments(examples, featurizer, skill_count), examples, skill_count, compute_cost
    )


def _cluster_by_heads(points: Float64Array) -> IntArray:
    """Assign each of `points` to the nearest of the most frequent, well-separated embeddings."""
    distinct, distinct_indices, counts = np.unique(
        points.round(1), axis=0, return_inverse=True, return_counts=True
    )
    centers: list[Float64Array] = []
    for index in np.argsort(-counts, kind="stable"):
        is_separated = (
            not centers
            or compute_squared_distances(distinct[[index]], np.array(centers)).min() > MAX_HEAD_DISTANCE
        )
        if is_separated and len(centers) < MAX_GROUPS:
            centers.append(distinct[index])
    squared_distances = compute_squared_distances(distinct, np.array(centers))[distinct_indices]
    sizes = np.bincount(squared_distances.argmin(axis=1), minlength=len(centers))
    return np.asarray(
        squared_distances[
            :, sizes >= np.minimum(max(MIN_GROUP_FRACTION * len(points), 2), sizes.max())
        ].argmin(axis=1)
    )


def recluster_segments(
    examples: Sequence[ParsedEpisode], featurizer: Featurizer, term_matrix: csr_array
) -> list[ParsedEpisode]:
    """Reassign the skills of symbolic segments, because free-text clusters mix rare skills.

    Segments are clustered by their heads. Clusters with common heads then merge if their rows of
    `term_matrix` are similar, unless both are fixed patterns of heads, which separate Markov chains model
    best.
    """
    points = embed_segments(examples, featurizer, 0)
    skills = _cluster_by_heads(points)
    pattern_ids = np.unique(points, axis=0, return_inverse=True)[1]
    weighted_terms = term_matrix * np.sqrt(np.log(1 + len(skills) / (term_matrix.sum(axis=0) + 1)))
    squared_norms = (weighted_terms * weighted_terms).sum(axis=1)
    while True:
        membership = np.eye(skills.max() + 1)[skills].T
        sizes = membership.sum(axis=1)
        term_sums = membership @ weighted_terms
        head_sums = membership @ points
        products = (term_sums @ term_sums.T - np.diag(membership @ squared_norms)) / np.maximum(
            np.outer(sizes, sizes) - np.diag(sizes), 1
        )
        self_similarity = np.maximum(products.diagonal(), np.median(products.diagonal()) / 2) + 1e-9
        head_sums /= np.linalg.norm(head_sums, axis=1, keepdims=True)
        is_fixed_pattern = np.array(
            [np.bincount(pattern_ids[skills == k]).max() > size / 2 for k, size in enumerate(sizes)]
        )
        can_merge = (head_sums @ head_sums.T > MIN_HEAD_SIMILARITY) & ~np.outer(
            is_fixed_pattern, is_fixed_pattern
        )
        similarity = np.triu(products / np.sqrt(np.outer(self_similarity, self_similarity)) * can_merge, 1)
        target, source = np.unravel_index(similarity.argmax(), similarity.shape)
        if similarity[target, source] < MIN_WORD_SIMILARITY:
            break
        skills = np.unique(np.where(skills == source, target, skills), return_inverse=True)[1]
    skills_by_episode = np.split(skills, np.cumsum([len(parse.skills) for _, parse in examples]))
    return [
        ParsedEpisode(encoded, Parse(episode_skills, parse.bounds))
        for (encoded, parse), episode_skills in zip(examples, skills_by_episode, strict=False)
    ]
