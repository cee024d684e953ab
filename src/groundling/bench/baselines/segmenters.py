"""Two domain-specific baselines for the Segmenter: one for robot arms and one for wearable sensors."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.ndimage import uniform_filter1d

from groundling.data.array_types import Float64Array, IntArray
from groundling.data.episodes.episode import find_label_spans
from groundling.data.schema import Row
from groundling.segment.hsmm import graphs
from groundling.segment.hsmm.lattice import SegmentScores, StateGraph, find_best_path
from groundling.segment.hsmm.skill_ngram import SkillNgram
from groundling.segment.hsmm.state_paths import Parse
from groundling.segment.metrics import LabeledSpans, split_evenly

FRAME_RATE_HZ = 5
PHASE_COUNT = 3
EMISSION_WEIGHT = 0.1
SELF_TRAINING_ROUNDS = 4


def _get_stride(row: Row) -> int:
    return round(float(row["fps"]) / FRAME_RATE_HZ)


def _convert_to_spans(parse: Parse, names: Sequence[str], row: Row) -> LabeledSpans:
    boundaries = [*(parse.starts * _get_stride(row)).tolist(), len(row["steps"])]
    return [
        (start, end, names[skill])
        for (start, end), skill in zip(pairwise(boundaries), parse.skills, strict=True)
    ]


def _build_initial_parse(row: Row, names: list[str], phase_count: int) -> Parse:
    """Return the annotated spans in frames. An untimed plan is split into equal lengths."""
    starts, ends, texts = zip(
        *(row.get("spans") or split_evenly(row["plan"], len(row["steps"]))), strict=True
    )
    return Parse.from_spans(
        [*map(names.index, texts)],
        np.array(starts) // _get_stride(row),
        np.array(ends) // _get_stride(row),
        phase_count,
    )


def _list_labels(annotated: Sequence[Row]) -> list[str]:
    return sorted(
        {text for row in annotated for text in row.get("plan") or [span[2] for span in row["spans"]]}
    )


def _build_bigram_graph(sequences: Sequence[IntArray], skill_count: int, phase_count: int) -> StateGraph:
    counts = np.full((skill_count + 1, skill_count + 1), 0.1)
    for sequence in sequences:
        np.add.at(counts, (np.append(0, sequence + 1), np.append(sequence, skill_count)), 1)
    return graphs.build_ngram_graph(
        SkillNgram.build_uniform(skill_count)._replace(
            probabilities=counts / counts.sum(axis=1, keepdims=True)
        ),
        phase_count,
    )


def segment_with_gaussian_hsmm(annotated: Sequence[Row], unannotated: Sequence[Row]) -> list[LabeledSpans]:
    """Segment with three ordered Gaussian states per label, on centered positions and log speeds, with
    self-training.
    """

    def average_frames(row: Row) -> Float64Array:
        steps = np.asarray(row["steps"], np.float64)
        stride = _get_stride(row)
        frames = steps[: len(steps) // stride * stride].reshape(-1, stride, steps.shape[1]).mean(axis=1)
        return np.asarray(frames - frames.mean(axis=0))

    names = _list_labels(annotated)
    frames = [*map(average_frames, [*annotated, *unannotated])]
    scale = np.vstack(frames).std(axis=0)
    state_count = len(names) * PHASE_COUNT
    points = [np.hstack([x / scale, np.log(np.abs(np.gradient(x / scale, axis=0)) + 0.01)]) for x in frames]
    annotated_parses = [_build_initial_parse(row, names, PHASE_COUNT) for row in annotated]
    predicted: list[Parse] = []
    for _ in range(SELF_TRAINING_ROUNDS + 1):
        parses = annotated_parses + predicted
        states = np.concatenate(
            [parse.to_frame_states(len(x)) for parse, x in zip(parses, points, strict=False)]
        )
        training_points = np.vstack(points[: len(parses)])
        means = np.array(
            [
                training_points[states == state].sum(axis=0) / max((states == state).sum(), 1)
                for state in range(state_count)
            ]
        )
        coefficients = np.linalg.solve(
            (np.cov((training_points - means[states]).T) + np.eye(training_points.shape[1])) / 2, means.T
        )
        durations = graphs.fit_durations(parses, state_count)
        graph = _build_bigram_graph([p.skills for p in parses], len(names), PHASE_COUNT)
        scores = (
            SegmentScores.from_frame_scores(
                EMISSION_WEIGHT * (x @ coefficients - (means.T * coefficients).sum(axis=0) / 2)
            )
            for x in points[len(annotated_parses) :]
        )
        predicted = [
            Parse.from_path(find_best_path(episode_scores, durations, graph), graph, PHASE_COUNT)
            for episode_scores in scores
        ]
    return [_convert_to_spans(parse, names, row) for parse, row in zip(predicted, unannotated, strict=True)]


def _compute_window_statistics(row: Row) -> Float64Array:
    steps = np.asarray(row["steps"], np.float64)
    fps = int(row["fps"])
    left, right = np.triu_indices(steps.shape[1], 1)
    blocks: list[Any] = []
    for width in (fps // 2, 5 * fps // 2):
        mean, square, cube = (
            uniform_filter1d(power, width, axis=0) for power in (steps, steps * steps, steps * steps * steps)
        )
        std = np.sqrt(np.maximum(square - mean * mean, 0) + 1e-6)
        blocks += [mean, np.log(std), (cube - mean * (3 * square - 2 * mean * mean)) / std**3]
    products = (
        uniform_filter1d(steps[:, left] * steps[:, right], width, axis=0) - mean[:, left] * mean[:, right]
    )
    blocks.append(products / (std[:, left] * std[:, right]))
    blocks += [mean[np.clip(np.arange(len(mean)) + shift, 0, len(mean) - 1)] for shift in (-2 * fps, 2 * fps)]
    return np.hstack([block[_get_stride(row) // 2 :: _get_stride(row)] for block in blocks])


def segment_with_extra_trees(
    annotated: Sequence[Row], unannotated: Sequence[Row], seed: int
) -> list[LabeledSpans]:
    """Classify frames with extra trees on window statistics, then smooth with the Viterbi algorithm."""
    from sklearn.ensemble import ExtraTreesClassifier

    names = _list_labels(annotated)
    points = [*map(_compute_window_statistics, annotated)]
    labels = [
        _build_initial_parse(row, names, 1).to_frame_states(len(x) + 1)[: len(x)]
        for row, x in zip(annotated, points, strict=True)
    ]
    labels = [np.where(frame_labels < 0, np.roll(frame_labels, 1), frame_labels) for frame_labels in labels]
    forest = ExtraTreesClassifier(random_state=seed).fit(np.vstack(points), np.concatenate(labels))
    graph = _build_bigram_graph(labels, len(names), 1)
    single_frame_durations = graphs.build_uniform_durations(len(names))._replace(
        tail_decay=np.full(len(names), 1e-30)
    )
    predicted = []
    for row in unannotated:
        path = find_best_path(
            SegmentScores.from_frame_scores(
                np.log(forest.predict_proba(_compute_window_statistics(row)) + 0.02)
            ),
            single_frame_durations,
            graph,
        )
        step_labels = np.repeat(
            Parse.from_path(path, graph, 1).to_frame_states(int(path.boundaries[-1])), _get_stride(row)
        )
        predicted.append(
            find_label_spans(np.pad(step_labels, (0, _get_stride(row)), "edge")[: len(row["steps"])], names)
        )
    return [list(spans) for spans in predicted]
