"""Selection of the episodes to annotate next: those most similar to the other episodes' uncertain frames.

The method is greedy facility location over a sample of frames.
"""

from collections.abc import Sequence

import numpy as np

from groundling.data.array_types import Float64Array
from groundling.data.episodes.episode import Episode
from groundling.runtime.progress import track_progress
from groundling.segment.features.featurizer import EpisodeFeatures, Featurizer
from groundling.segment.skill_model import SkillModel
from groundling.segment.training.discovery import compute_frame_embeddings
from groundling.segment.training.merging import compute_squared_distances

QUERY_FRAME_COUNT = 3000
FRAMES_PER_CANDIDATE = 400  # frames sampled from each candidate episode
SMOOTHING_FRAMES = 11  # smoothing window, so that distances compare motions and not single frames


def _compute_uncertainty(encoded: EpisodeFeatures, skill_model: SkillModel | None) -> Float64Array:
    """Return, for each frame, the probability that its predicted label is wrong."""
    if not skill_model:
        return np.ones(encoded.frame_count)
    prediction = skill_model.build_prediction(skill_model.segment_episode(encoded.episode), 0)
    span_indices = np.searchsorted(
        [span.end for span in prediction.spans], encoded.frame_edges[:-1], side="right"
    )
    return np.asarray(1 - np.array(prediction.confidences)[span_indices])


def rank_episodes(
    episodes: Sequence[Episode],
    annotated: Sequence[Episode],
    featurizer: Featurizer,
    skill_model: SkillModel | None,
    count: int,
    seed: int,
) -> list[tuple[int, float]]:
    """Return up to `count` indices into `episodes`, each with its relative reduction of the distance."""
    rng = np.random.default_rng(seed)
    window_size = 3 if featurizer.is_symbolic else SMOOTHING_FRAMES
    query_indices = rng.permutation(len(episodes))[: QUERY_FRAME_COUNT // 10]
    query_batches, uncertainties = [], []
    for index in query_indices:
        encoded = featurizer.encode_episode(episodes[index])
        frames = rng.permutation(encoded.frame_count)[: QUERY_FRAME_COUNT // len(query_indices)]
        query_batches.append(compute_frame_embeddings(encoded, featurizer, window_size)[frames])
        uncertainties.append(_compute_uncertainty(encoded, skill_model)[frames])
    queries = np.vstack(query_batches)
    weights = np.concatenate(uncertainties)
    query_episodes = np.repeat(query_indices, [*map(len, query_batches)])

    def compute_distances(episode: Episode) -> Float64Array:
        embeddings = compute_frame_embeddings(featurizer.encode_episode(episode), featurizer, window_size)
        candidates = rng.permutation(embeddings)[:FRAMES_PER_CANDIDATE]
        return np.asarray(weights * compute_squared_distances(queries, candidates).min(axis=1), np.float32)

    distances = np.array([compute_distances(episode) for episode in track_progress(episodes, "Comparing")])
    max_distances = distances.max(axis=0)
    # An episode has no gain from its own frames.
    distances[query_episodes, np.arange(len(query_episodes))] = max_distances
    min_distances = np.min([*map(compute_distances, annotated), max_distances], axis=0)
    selected: list[tuple[int, float]] = []
    for _ in range(min(count, len(episodes))):
        gains = np.array([np.maximum(min_distances - row, 0).sum() for row in distances])
        gains[[index for index, _ in selected]] = -1
        best = int(gains.argmax())
        selected.append((best, float(gains[best] / (min_distances.sum() + 1e-9))))
        min_distances = np.where(query_episodes == best, 0, np.minimum(min_distances, distances[best]))
    return selected
