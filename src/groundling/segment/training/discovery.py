"""Unsupervised discovery of skills: k-means on frames, refined by Viterbi training of the HSMM."""

from collections.abc import Iterator, Sequence
from warnings import catch_warnings

import numpy as np

from groundling.data.array_types import Float64Array
from groundling.runtime.progress import Deadline, track_progress
from groundling.segment.features import numeric_features
from groundling.segment.features.featurizer import DEFAULT_SKILLS_PER_EPISODE, EpisodeFeatures, Featurizer
from groundling.segment.hsmm import graphs
from groundling.segment.hsmm.lattice import SegmentScores, find_best_path
from groundling.segment.hsmm.model import (
    Hsmm,
    ParsedEpisode,
    check_lattice_size,
    fit_numeric_hsmm,
    fit_symbolic_hsmm,
)
from groundling.segment.hsmm.skill_ngram import SkillNgram
from groundling.segment.hsmm.state_paths import Parse
from groundling.segment.training.merging import compute_squared_distances
from groundling.segment.training.tuning import list_feature_configs

MAX_SKILLS = 12  # when the number of skills is selected automatically
MAX_SAMPLE_SIZE = 2000
REFIT_ROUNDS = 3
SILHOUETTE_TOLERANCE = 0.9  # the largest cluster count within this fraction of the best score is selected


def compute_frame_embeddings(
    encoded: EpisodeFeatures, featurizer: Featurizer, window_size: int = 3
) -> Float64Array:
    """Return a low-dimensional vector for each frame, averaged over `window_size` frames."""
    if featurizer.is_symbolic:
        return numeric_features.compute_moving_average(
            np.eye(len(featurizer.vocabulary.heads) + 1)[encoded.symbols.heads], window_size
        )
    blocks = (
        numeric_features.LEVEL,
        numeric_features.CENTERED_LEVEL,
        numeric_features.FRAME_VARIANCE,
        numeric_features.TOTAL_VARIATION,
        numeric_features.SLOPE,
    )
    return numeric_features.compute_moving_average(
        numeric_features.select_blocks(encoded.features, featurizer.signal_count, *blocks), window_size
    )


def _fit_cluster_centers(points: Float64Array, count: int | None, seed: int) -> Float64Array:
    from sklearn.cluster import KMeans
    from sklearn.metrics import silhouette_score

    max_clusters = min(len(np.unique(points, axis=0)), len(points) - 1)
    if max_clusters < 2 or count == 1:
        return np.asarray(points.mean(axis=0, keepdims=True))
    counts = [min(count, max_clusters)] if count else range(2, min(MAX_SKILLS, max_clusters) + 1)
    with catch_warnings(action="ignore"):  # KMeans warns about near-duplicate points
        models = [KMeans(k, n_init=4, random_state=seed).fit(points) for k in counts]
    scores = np.array(
        [silhouette_score(points, model.labels_) if model.labels_.any() else 0 for model in models]
    )
    min_score = scores.max() - (1 - SILHOUETTE_TOLERANCE) * abs(scores.max())
    return np.asarray(models[np.flatnonzero(scores >= min_score)[-1]].cluster_centers_)


def _renumber_skills(examples: Sequence[ParsedEpisode]) -> tuple[list[ParsedEpisode], int]:
    """Renumber the skills in use by their mean start time. Return the examples and the number of skills."""
    skills = np.concatenate([parse.skills for _, parse in examples])
    relative_starts = np.concatenate([parse.starts / encoded.frame_count for encoded, parse in examples])
    used_skills = np.unique(skills)
    used_skills = used_skills[
        np.argsort([relative_starts[skills == skill].mean() for skill in used_skills], kind="stable")
    ]
    new_indices = np.zeros(skills.max() + 1, np.int64)
    new_indices[used_skills] = np.arange(len(used_skills))
    renumbered = [
        ParsedEpisode(encoded, Parse(new_indices[parse.skills], parse.bounds)) for encoded, parse in examples
    ]
    return renumbered, len(used_skills)


def _find_persistent_skills(parses: Sequence[Parse]) -> list[int]:
    """Return the skills whose segments are too long to be mere transitions between two other skills."""
    skills = np.concatenate([parse.skills for parse in parses])
    lengths = np.concatenate([parse.ends - parse.starts for parse in parses])
    median_lengths = {skill: np.median(lengths[skills == skill]) for skill in np.unique(skills).tolist()}
    return [
        skill
        for skill, length in median_lengths.items()
        if length >= min(numeric_features.WINDOW_FRAMES + 1, max(median_lengths.values()) / 2)
    ]


def discover_skills(
    encoded_episodes: Sequence[EpisodeFeatures],
    featurizer: Featurizer,
    skill_count: int | None,
    seed: int,
    deadline: Deadline,
) -> Hsmm:
    rng = np.random.default_rng(seed)
    sample_fraction = MAX_SAMPLE_SIZE / sum(encoded.frame_count for encoded in encoded_episodes)
    sampled_episodes = [
        encoded_episodes[index] for index in rng.permutation(len(encoded_episodes))[:MAX_SAMPLE_SIZE]
    ]
    sample_fraction *= len(encoded_episodes) / len(sampled_episodes)
    points = np.vstack(
        [
            rng.permutation(compute_frame_embeddings(s, featurizer))[
                : int(sample_fraction * s.frame_count) + 1
            ]
            for s in sampled_episodes
        ]
    )
    centers = _fit_cluster_centers(points, skill_count, seed)
    variance = compute_squared_distances(points, centers).min(axis=1).mean() + 1e-3
    log_duration = np.log(
        max(2, np.median([encoded.frame_count for encoded in encoded_episodes]) / DEFAULT_SKILLS_PER_EPISODE)
    )

    def decode_with_centers(centers: Float64Array) -> Iterator[Parse]:
        durations = graphs.build_log_normal_durations(
            np.full(len(centers), log_duration), np.ones(len(centers))
        )
        graph = graphs.build_ngram_graph(SkillNgram.build_uniform(len(centers)), 1)
        for encoded in encoded_episodes:
            check_lattice_size(encoded, graph)
            scores = SegmentScores.from_frame_scores(
                -compute_squared_distances(compute_frame_embeddings(encoded, featurizer), centers) / variance
            )
            yield Parse.from_path(find_best_path(scores, durations, graph), graph, 1)

    def fit_hsmm(parses: Sequence[Parse]) -> Hsmm:
        examples, used_skill_count = _renumber_skills(
            [*map(ParsedEpisode, encoded_episodes, parses, strict=False)]
        )
        if featurizer.is_symbolic:
            return fit_symbolic_hsmm(examples, used_skill_count, len(featurizer.vocabulary.heads))
        return fit_numeric_hsmm(
            examples,
            [],
            used_skill_count,
            list_feature_configs(examples, used_skill_count, featurizer.signal_count)[0],
        )

    parses = [*decode_with_centers(centers)]
    if not (skill_count or featurizer.is_symbolic):
        parses = [*decode_with_centers(centers[_find_persistent_skills(parses)])]
    hsmm = fit_hsmm(parses)
    for _ in deadline.iter_until_expired(track_progress(range(REFIT_ROUNDS), "Refitting")):
        hsmm = fit_hsmm([*map(hsmm.parse_episode, encoded_episodes)])
    return hsmm
