"""Fits the Matcher's weights by logistic regression on development sentences.

No development sentence is in LIBERO-Para, but those in `synthetic_paraphrases` mirror its tasks.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from groundling.bench.datasets import alfred, synthetic_paraphrases
from groundling.bench.datasets.synthetic_paraphrases import MatchingTrial
from groundling.data.array_types import Float32Array
from groundling.reporting.report import Report
from groundling.text.embedding_cache import EmbeddingCache
from groundling.text.sentence_classifier import (
    ACCEPTANCE_THRESHOLD,
    ACCEPTANCE_WEIGHTS,
    RANKING_WEIGHTS,
    MatchFeatures,
    SentenceClassifier,
)
from groundling.text.sentence_encoder import DEFAULT_ENCODER

LABEL_COUNT = 10
HELD_OUT_LABEL_COUNT = 2
WEIGHT_SIGNS = MatchFeatures(1, 1, -1, -1, -1, -1, -1, 1, 1, -1)


class CandidateBatch(NamedTuple):
    features: torch.Tensor  # shape (commands, training sentences, match features)
    is_valid: torch.Tensor
    is_correct: torch.Tensor


def _split_camel_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()


def sample_alfred_trials(count: int, workers: int | None, rng: Random) -> dict[str, list[MatchingTrial]]:
    """Sample `count` trials of ten ALFRED goals that share objects, with crowd workers' sentences as queries.

    "alfred" trains on one template sentence per goal, and "alfred_four" on four other workers' sentences.
    """
    texts_by_goal = defaultdict[tuple[str, str], list[str]](list)
    for trajectory in alfred.load_trajectories("train", workers, 2):
        object_name, receptacle, *other_arguments, object_count = trajectory.goal
        if object_count == 1 and not any(other_arguments) and "Sliced" not in object_name:
            texts_by_goal[_split_camel_case(object_name), _split_camel_case(receptacle)] += [
                text for text, _ in trajectory.annotations
            ]
    goals = sorted(goal for goal in texts_by_goal if len(texts_by_goal[goal]) >= 6)
    trials = defaultdict(list)
    for _ in range(count):
        selected_goals = [rng.choice(goals)]
        while len(selected_goals) < LABEL_COUNT:
            used_names = {name for goal in selected_goals for name in goal}
            related_goals = [goal for goal in goals if goal not in selected_goals and {*goal} & used_names]
            selected_goals.append(
                rng.choice(related_goals or [goal for goal in goals if goal not in selected_goals])
            )
        texts = [rng.sample(texts_by_goal[goal], 6) for goal in selected_goals]
        queries = [(text, label) for label, goal_texts in enumerate(texts) for text in goal_texts[4:]]
        template_sentences = [
            (f"put the {object_name} on the {receptacle}", label)
            for label, (object_name, receptacle) in enumerate(selected_goals)
        ]
        trials["alfred"].append(MatchingTrial(template_sentences, queries))
        trials["alfred_four"].append(
            MatchingTrial(
                [(text, label) for label, goal_texts in enumerate(texts) for text in goal_texts[:4]], queries
            )
        )
    return trials


def build_development_trials(quick: bool, workers: int | None) -> dict[str, list[MatchingTrial]]:
    rng = Random(0)
    paraphrase_trials = [
        trial
        for _ in range(1 if quick else 6)
        for trial in synthetic_paraphrases.generate_paraphrase_trials(6, rng)
    ]
    arrangement_trials = [
        synthetic_paraphrases.generate_arrangement_trial(shots, rng)
        for shots in (1, 3)
        for _ in range(1 if quick else 8)
    ]
    return {"rewordings": paraphrase_trials, "arrangements": arrangement_trials} | sample_alfred_trials(
        5 if quick else 40, workers, rng
    )


def build_candidate_batch(trials: Sequence[MatchingTrial], embeddings: EmbeddingCache) -> CandidateBatch:
    """Compute the match features of every query. Each trial holds out labels, whose queries match nothing."""

    def iter_query_features(rng: Random) -> Iterator[tuple[Float32Array, Float32Array]]:
        for training_pairs, queries in trials:
            labels = sorted({label for _, label in training_pairs})
            retained_labels = rng.sample(labels, len(labels) - HELD_OUT_LABEL_COUNT)
            texts, label_indices = zip(
                *(
                    (text, retained_labels.index(label))
                    for text, label in training_pairs
                    if label in retained_labels
                ),
                strict=True,
            )
            classifier = SentenceClassifier(texts, label_indices, embeddings)
            embeddings.prefetch(text for text, _ in queries)
            for text, label in queries:
                rows, features = classifier.compute_features(text)
                yield np.array(features).T, np.array(retained_labels)[classifier.labels[rows]] == label

    def pad_arrays(arrays: Sequence[Float32Array]) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([*map(torch.from_numpy, arrays)], batch_first=True)

    features, correct_masks = zip(*iter_query_features(Random(0)), strict=True)
    return CandidateBatch(
        pad_arrays(features),
        pad_arrays([np.ones_like(mask) for mask in correct_masks]),
        pad_arrays(correct_masks),
    )


def evaluate_ranking(batch: CandidateBatch, weights: Tensor) -> tuple[Tensor, float]:
    """Return the ranking loss and accuracy on the queries whose label is known."""
    has_known_label = batch.is_correct.any(1)
    scores = (batch.features @ weights).masked_fill(~batch.is_valid, -1e9)[has_known_label]
    positive_scores = scores.masked_fill(~batch.is_correct[has_known_label], -1e9).amax(1)
    negative_scores = (
        scores.masked_fill(batch.is_correct[has_known_label], -1e9)
        .topk(LABEL_COUNT - HELD_OUT_LABEL_COUNT - 1)
        .values
    )
    loss = torch.cat([positive_scores[:, None], negative_scores], 1).logsumexp(1) - positive_scores
    return loss.mean(), float((positive_scores > negative_scores[:, 0]).float().mean())


def evaluate_acceptance(
    batch: CandidateBatch, ranking_weights: Tensor, weights: Tensor
) -> tuple[Tensor, float]:
    """Return the loss and accuracy of detecting known labels. `weights[-1]` is the threshold."""
    best_indices = (batch.features @ ranking_weights).masked_fill(~batch.is_valid, -1e9).argmax(1)
    logits = batch.features[torch.arange(len(best_indices)), best_indices] @ weights[:-1] - weights[-1]
    has_known_label = batch.is_correct.any(1)
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, has_known_label.double())
    return loss, float(((logits > 0) == has_known_label).float().mean())


def fit_weights(
    batches: Iterable[CandidateBatch],
    evaluate_batch: Callable[[CandidateBatch, Tensor], tuple[Tensor, float]],
    weight_count: int,
) -> Tensor:
    """Minimize the loss of `evaluate_batch` by L-BFGS, with each weight's sign fixed by `WEIGHT_SIGNS`."""
    signs = torch.tensor([*WEIGHT_SIGNS, 1][:weight_count])
    sqrt_weights = torch.ones(weight_count, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([sqrt_weights], max_iter=80, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        loss = (
            torch.stack([evaluate_batch(batch, signs * sqrt_weights**2)[0] for batch in batches]).sum()
            + 1e-4 * (sqrt_weights**4).sum()
        )
        torch.autograd.backward(loss)
        return loss.detach()

    optimizer.step(compute_loss)  # type: ignore[no-untyped-call]
    return signs * sqrt_weights.detach() ** 2


def run(quick: bool, workers: int | None) -> Report:
    embeddings = EmbeddingCache(DEFAULT_ENCODER)
    feature_count = len(WEIGHT_SIGNS)
    batches = {
        name: build_candidate_batch(trials, embeddings)
        for name, trials in build_development_trials(quick, workers).items()
    }
    ranking_weights = torch.tensor(RANKING_WEIGHTS).double()
    acceptance_weights = torch.tensor([*ACCEPTANCE_WEIGHTS, ACCEPTANCE_THRESHOLD]).double()
    metrics = {}
    for name, batch in batches.items():
        metrics[name] = evaluate_ranking(batch, ranking_weights)[1]
        metrics[f"{name}_refusing"] = evaluate_acceptance(batch, ranking_weights, acceptance_weights)[1]
        metrics[f"{name}_baseline"] = evaluate_ranking(batch, torch.eye(feature_count)[0].double())[1]
    ranking_weights = fit_weights(batches.values(), evaluate_ranking, feature_count)
    acceptance_weights = fit_weights(
        batches.values(),
        lambda batch, weights: evaluate_acceptance(batch, ranking_weights, weights),
        feature_count + 1,
    )
    for prefix, weights in (("ranking", ranking_weights), ("fitting", acceptance_weights)):
        metrics |= {
            f"{prefix}_{name}": weight
            for name, weight in zip([*MatchFeatures._fields, "bias"], weights.tolist(), strict=False)
        }
    notes = [
        "These are development figures: the weights were fitted here. The baseline is the nearest sentence."
    ]
    return Report("matcher-settings", metrics, notes)
