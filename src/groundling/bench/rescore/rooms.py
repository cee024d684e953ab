"""Evaluate room-object priors, and search real homes' inventories with a simulated detector."""

import time

import numpy as np
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from groundling import ask_prior
from groundling.bench.datasets.room_inventories import (
    ROOM_TYPES,
    RoomInventories,
    load_published_prior,
    load_room_inventories,
)
from groundling.core.metrics import bootstrap_mean_interval
from groundling.data.prior_table import ProbabilityTable, build_probability_table
from groundling.reporting.report import Report
from groundling.rescore.lm.prior import DEFAULT_MODEL, PRIOR_PROMPTS, PriorEstimator, format_prompt

MIN_PRESENCE_RATE = 0.1
MAX_VISITED_ROOMS = 4
DETECTOR_SEPARATION = 2.5
TRIAL_COUNT = 10


def _list_search_episodes(data: RoomInventories, presence: np.ndarray) -> list[tuple[np.ndarray, int]]:
    """Return (room indices, goal object) for each building and each object that it contains."""
    buildings = [
        np.flatnonzero(data.building_indices == index) for index in range(data.building_indices.max() + 1)
    ]
    return [(rooms, int(goal)) for rooms in buildings for goal in np.flatnonzero(presence[rooms].any(0))]


def count_visited_rooms(data: RoomInventories, presence: np.ndarray, table: ProbabilityTable) -> list[float]:
    """Return each search's expected room count, in order of probability with ties broken at random."""
    counts = []
    for rooms, goal in _list_search_episodes(data, presence):
        probabilities = table[data.room_types[rooms], goal]
        has_goal = presence[rooms, goal]
        is_tied = probabilities == probabilities[has_goal].max()
        counts.append(
            (probabilities > probabilities[has_goal].max()).sum()
            + (is_tied.sum() + 1) / ((is_tied & has_goal).sum() + 1)
        )
    return counts


def compute_auc(data: RoomInventories, presence: np.ndarray, table: ProbabilityTable) -> float:
    return float(
        roc_auc_score((data.compute_presence_rates(presence) >= MIN_PRESENCE_RATE).ravel(), table.ravel())
    )


def _simulate_search(
    data: RoomInventories, presence: np.ndarray, visit_priorities: ProbabilityTable, lifts: ProbabilityTable
) -> dict[str, float]:
    """Simulate searches that stop at the first accepted detection, within `MAX_VISITED_ROOMS` rooms."""
    rng = np.random.default_rng(0)
    outcomes = []
    for rooms, goal in _list_search_episodes(data, presence) * TRIAL_COUNT:
        rooms = rng.permutation(rooms)
        log_odds = DETECTOR_SEPARATION * (
            DETECTOR_SEPARATION * (presence[rooms, goal] - 0.5) + rng.normal(size=len(rooms))
        )
        visited = np.argsort(-visit_priorities[data.room_types[rooms], goal], kind="stable")[
            :MAX_VISITED_ROOMS
        ]
        accepted = visited[(log_odds + lifts[data.room_types[rooms], goal])[visited] > 0][:1]
        outcomes.append(
            (goal, presence[rooms[accepted], goal].sum(), (~presence[rooms[accepted], goal]).sum())
        )
    goals, successes, false_detections = np.array(outcomes).T
    success_by_class = [successes[goals == goal].mean() for goal in np.unique(goals)]
    return {
        "success_by_class": np.mean(success_by_class),
        "success_by_episode": successes.mean(),
        "false_detections": false_detections.mean(),
    }


def run(quick: bool, workers: int | None) -> Report:
    start_time = time.perf_counter()
    data = load_room_inventories()
    objects, gpt3_table = load_published_prior()
    presence = data.compute_presence(objects)
    rooms = [*ROOM_TYPES]
    table = build_probability_table(ask_prior(rooms, objects), rooms, objects)
    room_probabilities = table / table.sum(0)
    visit_counts = count_visited_rooms(data, presence, room_probabilities)
    rng = np.random.default_rng(0)
    rates = data.compute_presence_rates(presence)
    samples = [rng.integers(len(objects), size=len(objects)) for _ in range(200)]
    metrics = {"auc": compute_auc(data, presence, room_probabilities), "rooms_opened": np.mean(visit_counts)}
    metrics["auc_low"], metrics["auc_high"] = np.quantile(
        [compute_auc(data, presence[:, sample], room_probabilities[:, sample]) for sample in samples],
        [0.025, 0.975],
    )
    metrics["rooms_opened_low"], metrics["rooms_opened_high"] = bootstrap_mean_interval(visit_counts)
    for name, baseline_table in {
        "gpt3": gpt3_table,
        "uniform": np.ones_like(table),
        "true_table": rates,
    }.items():
        metrics |= {
            f"auc_{name}": compute_auc(data, presence, baseline_table),
            f"rooms_opened_{name}": np.mean(count_visited_rooms(data, presence, baseline_table)),
        }
    is_test = data.building_indices % 2 == 1
    test_homes = RoomInventories(data.building_indices[is_test] // 2, data.room_types[is_test], [])
    count_table = np.array(
        [
            (presence[room_mask].sum(0) + 1) / (room_mask.sum() + 2)
            for room_mask in (~is_test & (data.room_types == room_type) for room_type in range(len(rooms)))
        ]
    )
    log_probs = (
        PriorEstimator(DEFAULT_MODEL)
        .compute_log_probs(
            [
                format_prompt(PRIOR_PROMPTS[0].rpartition("{")[0], label=object_name).rstrip()
                for object_name in objects
            ],
            rooms,
        )
        .T
    )
    zeros = np.zeros_like(table)
    base_rate = presence[~is_test].mean()
    priors = {
        "": (room_probabilities, logit(base_rate) + np.log(len(rooms) * room_probabilities)),
        "_no_prior": (zeros, zeros),
        "_uniform": (zeros, zeros + logit(base_rate)),
        "_counts": (count_table, logit(count_table)),
        "_chaining": (expit(log_probs), zeros),
    }
    for suffix, (visit_priorities, lifts) in priors.items():
        metrics |= {
            key + suffix: value
            for key, value in _simulate_search(test_homes, presence[is_test], visit_priorities, lifts).items()
        }
    metrics["seconds"] = time.perf_counter() - start_time
    notes = [
        "The rooms' inventories are real, though their kinds were voted from their objects.",
        "The prior is ask_prior's with its default model and prompts, normalised over rooms for each object.",
        "gpt3 is LaMPP's published table under these measures, which the paper does not report.",
        f"In the search, the detector and the limit of {MAX_VISITED_ROOMS} rooms are simulated, and there is "
        "no geometry. Half of the homes give the counts and the usual rate, and the others are searched.",
    ]
    return Report("rooms", {key: float(value) for key, value in metrics.items()}, notes)
