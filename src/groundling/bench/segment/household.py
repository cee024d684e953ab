"""Task success in unseen rooms of the household world, from the goal sentence alone."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from groundling import Segmenter
from groundling.bench.datasets.alfred import (
    Trajectory,
    build_tasks,
    load_trajectories,
    parse_object_id,
    replay_trajectory,
    sample_annotated_indices,
)
from groundling.core.metrics import compute_wilson_interval
from groundling.data.episodes.demonstrations import Demonstrations
from groundling.data.episodes.episode import TimeSeries
from groundling.data.schema import Row
from groundling.reporting.report import Report
from groundling.runtime.progress import Deadline, track_progress
from groundling.segment.labels.label_generation import LabelGenerator, SkillCall
from groundling.segment.policy.hierarchical_policy import HierarchicalPolicy, ParsedDemonstration
from groundling.segment.policy.runner import Policy
from groundling.worlds.household.demonstrations import run_task_episode
from groundling.worlds.household.env import HouseholdEnv
from groundling.worlds.household.house import REACH_DISTANCE, House, Task
from groundling.worlds.household.navigator import Navigator, build_observation

ANNOTATED_FRACTION = 0.1
NOTES = [
    "This world is symbolic, and every method has the same navigator. "
    "The published figures come from pixels, and are not comparable.",
    "Each valid_unseen task is tried once, from its first annotator's goal sentence. Intervals are 95%.",
]


def _build_demonstration(trajectory: Trajectory, task: Task) -> tuple[Row, bool]:
    """Return a row in the navigator's format, with one action for each walk, and whether the replay
    succeeded.
    """
    house = House(task)
    steps, actions = [], []
    action_results = replay_trajectory(trajectory, house)
    observed_indices: set[int] = set()
    all_succeeded = True
    targets = [parse_object_id(target)[0] if target else "" for _, target in trajectory.actions]
    for step, (verb, _) in enumerate(trajectory.actions):
        if targets[step] or step in trajectory.boundaries or targets[step - 1]:
            observed_indices.update(filter(house.is_exposed, range(len(house.object_types))))
            reachable_names = map(house.get_object_name, house.list_visible_objects(REACH_DISTANCE))
            observed_names = map(house.get_object_name, observed_indices - house.sliced)
            steps.append(
                build_observation(house.get_object_name(house.held_index), reachable_names, observed_names)
            )
            actions.append(f"{verb if targets[step] else 'GoTo'} {next(filter(None, targets[step:]), '')}")
        all_succeeded &= next(action_results)
    return {"steps": TimeSeries.from_steps(steps), "actions": actions}, all_succeeded and house.is_done


@dataclass
class HouseholdExperiment:
    train_trajectories: list[Trajectory]
    demonstrations: list[Row]
    test_tasks: list[Task]
    replay_success_rate: float  # the fraction of expert trajectories that succeed with no failed action

    @staticmethod
    def from_trajectories(
        train_trajectories: list[Trajectory], test_trajectories: list[Trajectory]
    ) -> HouseholdExperiment:
        test_tasks = build_tasks(test_trajectories)
        pairs = [
            *zip(
                [*train_trajectories, *test_trajectories],
                [*build_tasks(train_trajectories), *test_tasks],
                strict=True,
            )
        ]
        replays = [_build_demonstration(*pair) for pair in track_progress(pairs, "Replaying")]
        return HouseholdExperiment(
            train_trajectories,
            [row for row, _ in replays[: len(train_trajectories)]],
            test_tasks,
            fmean(succeeded for _, succeeded in replays),
        )

    @staticmethod
    def load_default(quick: bool, workers: int | None) -> HouseholdExperiment:
        stride = 8 if quick else 1
        return HouseholdExperiment.from_trajectories(
            load_trajectories("train", workers, stride), load_trajectories("valid_unseen", workers)
        )

    def build_rows(self, annotated_fraction: float, seed: int = 0) -> list[Row]:
        """Return a row for each goal sentence. `annotated_fraction` of the episodes have untimed plans."""
        annotated_indices = sample_annotated_indices(len(self.train_trajectories), annotated_fraction, seed)
        return [
            demonstration
            | {
                "episode": index,
                "goal": goal,
                "plan": plan if index in annotated_indices and (goal, plan) in trajectory.plans else None,
            }
            for index, (trajectory, demonstration) in enumerate(
                zip(self.train_trajectories, self.demonstrations, strict=True)
            )
            for goal, plan in trajectory.annotations
        ]

    def evaluate_policy(self, create_policy: Callable[[str], Any]) -> list[bool]:
        env = Navigator(HouseholdEnv(self.test_tasks))
        return [
            run_task_episode(env, task, create_policy)
            for task in track_progress(range(len(self.test_tasks)), "Acting")
        ]

    def train_flat_policy(self) -> Callable[[str], Policy]:
        """Train the behavior cloning baseline: the executor, with each episode as one segment and its goal as
        input.
        """
        episodes = Demonstrations(self.build_rows(0)).episodes
        policy_model = HierarchicalPolicy.fit(
            [ParsedDemonstration(e, [0, len(e)], [SkillCall(0)]) for e in episodes], 0, Deadline()
        )
        return lambda goal: Policy(
            lambda observation: policy_model.execute_goal(goal, LabelGenerator([], False), observation)
        )

    def evaluate_expert(self, test_trajectories: Sequence[Trajectory]) -> list[bool]:
        """Replay the expert's actions through the navigator: an upper bound for every method."""
        env = Navigator(HouseholdEnv(self.test_tasks))
        outcomes = []
        for index, (trajectory, task) in enumerate(zip(test_trajectories, self.test_tasks, strict=True)):
            env.reset(options={"task": index})
            outcomes.append(
                any(env.step(action)[2] for action in _build_demonstration(trajectory, task)[0]["actions"])
            )
        return outcomes


def summarize_rate(key: str, outcomes: Sequence[bool]) -> dict[str, float]:
    low, high = compute_wilson_interval(sum(outcomes), len(outcomes))
    return {key: fmean(outcomes), f"{key}_low": low, f"{key}_high": high}


def run(quick: bool, workers: int | None) -> Report:
    start_time = time.perf_counter()
    experiment = HouseholdExperiment.load_default(quick, workers)
    segmenter = Segmenter(workers=workers).fit(experiment.build_rows(ANNOTATED_FRACTION))
    metrics = summarize_rate("unseen_success", experiment.evaluate_policy(segmenter.policy))
    metrics |= {"seconds": time.perf_counter() - start_time, "expert_replay": experiment.replay_success_rate}
    metrics["expert_through_navigator"] = fmean(
        experiment.evaluate_expert(load_trajectories("valid_unseen", workers))
    )
    goals = [task.mission for task in experiment.test_tasks]
    wrong_goals = dict(zip(goals, [*goals[len(goals) // 2 :], *goals[: len(goals) // 2]], strict=True))
    metrics["baseline_wrong_goal"] = fmean(
        experiment.evaluate_policy(lambda goal: segmenter.policy(wrong_goals[goal]))
    )
    notes = [
        f"{ANNOTATED_FRACTION:.0%} of the episodes have instructions. "
        "`household-methods` compares the other methods."
    ]
    return Report("household", metrics | {"published_from_pixels": 0.165}, notes + NOTES)
