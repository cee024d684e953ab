"""Predict the next step in CrossTask's videos (Zhukov et al., 2019), with held-out transitions."""

import csv
import json
import time
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from groundling import ask_step_order
from groundling.core.metrics import bootstrap_mean_interval
from groundling.data.downloads import require_local_directory
from groundling.data.prior_table import ProbabilityTable, build_probability_table
from groundling.reporting.report import Report
from groundling.segment.hsmm import graphs
from groundling.segment.hsmm.lattice import SegmentScores, find_best_path
from groundling.segment.hsmm.skill_ngram import SkillNgram, fit_skill_ngram

type StepSequence = list[tuple[int, int]]  # (step index, duration in seconds)

# Parameters of the simulated likelihoods.
SIGNAL_STRENGTH = 1.0
CONFUSION_STD = 0.5


class InstructionalTask(NamedTuple):
    goal: str
    steps: list[str]
    train_videos: list[StepSequence]
    development_videos: list[StepSequence]
    test_videos: list[StepSequence]
    gpt3_prior: ProbabilityTable


def load_tasks() -> list[InstructionalTask]:
    directory = (
        require_local_directory("crosstask", "github.com/DmZhukov/CrossTask", ["crosstask_release"])
        / "crosstask_release"
    )
    prior_path = "derived/gpt3_crosstask_priors.json"
    gpt3_priors = json.loads(
        (
            require_local_directory("lampp-priors", "github.com/belindal/LaMPP", [prior_path]) / prior_path
        ).read_bytes()
    )
    train_ids, test_ids = (
        {
            "_".join(row[:2])
            for row in csv.reader((directory / f"videos_{split}.csv").read_text().splitlines())
        }
        for split in ("train_heldout_transition", "val")
    )
    tasks = []
    for block in (directory / "tasks_primary.txt").read_text().strip().split("\n\n"):
        task_id, goal, _, _, steps = block.splitlines()
        task = InstructionalTask(
            goal.lower(), steps.split(","), [], [], [], np.array(gpt3_priors["transition"][task_id])
        )
        for path in sorted((directory / "annotations").glob(f"{task_id}_*.csv")):
            spans = sorted(
                (float(start), float(end), int(step) - 1)
                for step, start, end in csv.reader(path.read_text().splitlines())
            )
            video = [
                (step, max(1, round(sum(end - start for start, end, _ in run))))
                for step, run in groupby(spans, lambda span: span[2])
            ]
            if path.stem in train_ids:
                task.train_videos.append(video)
            elif path.stem in test_ids:
                task.test_videos.append(video)
            else:
                task.development_videos.append(video)
        tasks.append(task)
    return tasks


def _count_transitions(videos: Sequence[StepSequence], step_count: int) -> ProbabilityTable:
    counts = np.zeros((step_count, step_count))
    for (step, _), (next_step, _) in (pair for video in videos for pair in pairwise(video)):
        counts[step, next_step] += 1
    return counts


def _normalize_off_diagonal(weights: ProbabilityTable) -> ProbabilityTable:
    off_diagonal = weights * (1 - np.eye(len(weights)))
    return off_diagonal / off_diagonal.sum(1, keepdims=True)


def estimate_transitions(
    videos: Sequence[StepSequence], step_count: int, table: ProbabilityTable | None
) -> ProbabilityTable:
    """The Segmenter's order model with `table` as its prior, reduced to one step of history.

    Returns steps x steps: the probability of each next distinct step.
    """
    sequences = [[step for step, _ in video] for video in videos]
    ngram = fit_skill_ngram(sequences, step_count, None if table is None else step_count * table)
    return _normalize_off_diagonal(ngram.probabilities[1 : step_count + 1, :-1])


def _compute_log_loss(probabilities: ProbabilityTable, counts: ProbabilityTable) -> float:
    return float(-(counts * np.log(probabilities.clip(1e-9))).sum())


def _compute_step_recall(
    tasks: Sequence[InstructionalTask], transitions: Sequence[ProbabilityTable]
) -> float:
    """Return the fraction of steps for which the middle one of their predicted seconds is correct."""
    rng = np.random.default_rng(0)
    hits = []
    for task, probabilities in zip(tasks, transitions, strict=True):
        step_count = len(task.steps)
        ngram = SkillNgram.build_uniform(step_count)
        ngram.probabilities[1:, :-1] = probabilities.clip(1e-9)
        ngram.probabilities[:, -1] = 1
        graph = graphs.build_ngram_graph(ngram, 1)
        durations = graphs.build_log_normal_durations(np.full(step_count, np.log(8)), np.ones(step_count))
        for steps, seconds in (np.array(video).T for video in task.test_videos if video):
            true_steps = np.repeat(steps, seconds)
            means = SIGNAL_STRENGTH * np.eye(step_count)[steps] + CONFUSION_STD * rng.normal(
                size=(len(steps), step_count)
            )
            scores = np.repeat(means, seconds, 0) + rng.normal(size=(len(true_steps), step_count))
            path = find_best_path(SegmentScores.from_frame_scores(scores), durations, graph)
            predicted_steps = np.repeat(graph.states[path.nodes], np.diff(path.boundaries))
            for step in {*steps}:
                frames = np.flatnonzero(predicted_steps == step)
                hits.append(len(frames) > 0 and true_steps[frames[len(frames) // 2]] == step)
    return float(np.mean(hits))


def run(quick: bool, workers: int | None) -> Report:
    start_time = time.perf_counter()
    tasks = load_tasks()[: 4 if quick else None]
    tables = [
        build_probability_table(ask_step_order(task.goal, task.steps), task.steps, task.steps)
        for task in tasks
    ]
    test_counts = [_count_transitions(task.test_videos, len(task.steps)) for task in tasks]
    train_counts = [_count_transitions(task.train_videos, len(task.steps)) for task in tasks]
    uniform_tables = [np.full_like(table, 1 / len(table)) for table in tables]

    def estimate_all(
        priors: Sequence[ProbabilityTable | None], video_count: int | None = None
    ) -> list[ProbabilityTable]:
        return [
            estimate_transitions(task.train_videos[:video_count], len(task.steps), prior)
            for task, prior in zip(tasks, priors, strict=True)
        ]

    methods = {
        "": estimate_all(tables),
        "_uniform_prior": estimate_all(uniform_tables),
        "_no_prior": estimate_all([None] * len(tasks)),
        "_add_one": [_normalize_off_diagonal(counts + 1) for counts in train_counts],
        "_gpt3": [
            _normalize_off_diagonal(counts + 10 * len(counts) * task.gpt3_prior)
            for counts, task in zip(train_counts, tasks, strict=True)
        ],
        "_few": estimate_all(tables, 2),
        "_few_uniform_prior": estimate_all(uniform_tables, 2),
        "_zero_shot": estimate_all(tables, 0),
        "_uniform": [_normalize_off_diagonal(np.ones_like(counts)) for counts in train_counts],
        "_chaining": [
            _normalize_off_diagonal((table == table.max(1, keepdims=True)) + 0.01) for table in tables
        ],
    }
    metrics = {}
    transition_count = sum(counts.sum() for counts in test_counts)
    for suffix, transitions in methods.items():
        metrics[f"loss{suffix}"] = (
            sum(map(_compute_log_loss, transitions, test_counts, strict=True)) / transition_count
        )
        metrics[f"step_recall{suffix}"] = _compute_step_recall(tasks, transitions)
    losses = [
        -np.log(np.repeat(probabilities.ravel(), counts.ravel().astype(int)))
        for probabilities, counts in zip(methods[""], test_counts, strict=True)
    ]
    metrics["loss_low"], metrics["loss_high"] = bootstrap_mean_interval(np.concatenate(losses).tolist())
    metrics |= {"transitions": int(transition_count), "seconds": time.perf_counter() - start_time}
    notes = [
        "loss is in nats for the next distinct step. The steps are shuffled before the model is asked.",
        "The estimator is the Segmenter's, which chooses its smoothing on the training videos.",
        "uniform_prior replaces the language model's table by a uniform one, and no_prior passes none.",
        "few has two videos of each task, and zero_shot none. gpt3 is LaMPP's method with its own table.",
        "Step recall is on simulated likelihoods, and can't be compared with the paper's.",
    ]
    return Report("steps", metrics, notes)
