from random import Random

import numpy as np
import pytest
from helpers import drop_columns, run_python, to_plans

import groundling
from groundling import InputError, Segmenter
from groundling.core import model_store
from groundling.nn import checkpoint
from groundling.segment.policy import network
from groundling.worlds.household.demonstrations import episodes, run_task_episode
from groundling.worlds.household.env import HouseholdEnv
from groundling.worlds.household.navigator import Navigator
from groundling.worlds.household.task_generator import generate_task

TEST_TASKS = range(1000, 1030)


@pytest.fixture(scope="module")
def demonstrations():
    return list(episodes(200))


@pytest.fixture(scope="module")
def segmenter(demonstrations):
    return Segmenter().fit(to_plans(demonstrations[:30]) + drop_columns(demonstrations[30:], "spans"))


class ScriptedPolicy:
    def __init__(self, actions):
        self.actions = iter(actions)
        self.done = False

    def __call__(self, observation):
        action = next(self.actions, None)
        self.done = action is None
        return action


def compute_success_rate(create_policy):
    env = Navigator(HouseholdEnv())
    return np.mean([run_task_episode(env, task, create_policy) for task in TEST_TASKS])


def test_oracle_always_succeeds_and_random_policy_rarely_does(demonstrations):
    """Field report 10."""
    scripts = iter(
        [
            [action for _, subgoal_actions in generate_task(task)[1] for action in subgoal_actions]
            for task in TEST_TASKS
        ]
    )
    assert compute_success_rate(lambda goal: ScriptedPolicy(next(scripts))) == 1
    actions = sorted({action for row in demonstrations for action in row["actions"]})
    rng = Random(0)
    assert compute_success_rate(lambda goal: ScriptedPolicy(rng.choices(actions, k=20))) < 0.1


def test_symbolic_episodes_are_segmented_exactly(segmenter, demonstrations):
    assert segmenter.evaluate(demonstrations[30:])["exact_parses"] > 0.95


def test_predict_generates_plan_from_goal_alone(segmenter):
    [row] = segmenter.predict([{"goal": "put a cold potato on the shelf"}])
    expected_phrases = [
        "potato",
        "potato",
        "fridge",
        "chill the potato",
        "shelf",
        "put the potato on the shelf",
    ]
    assert [words in sentence for words, sentence in zip(expected_phrases, row["plan"], strict=True)] == [
        True
    ] * 6
    assert row["filled"]
    assert segmenter.predict([{"goal": "zaśpiewaj piosenkę"}])[0]["confidence"] < 0.2 < row["confidence"]


def test_plans_without_steps_are_retrieved_and_adapted():
    rows = [{"goal": f"make {drink}", "plan": ["boil water", f"add {drink}"]} for drink in ("tea", "coffee")]
    assert Segmenter().fit(rows).predict([{"goal": "make cocoa"}])[0]["plan"] == ["boil water", "add cocoa"]


def test_policy_solves_unseen_tasks_before_and_after_saving(segmenter, tmp_path):
    segmenter.policy()
    segmenter.save(tmp_path)
    assert (
        compute_success_rate(segmenter.policy) == compute_success_rate(groundling.load(tmp_path).policy) > 0.9
    )


def test_policy_with_continuous_actions_visits_targets_in_order(monkeypatch):
    monkeypatch.setattr(network, "MAX_STEPS", 600)
    corners = {"east": (1, 0), "north": (0, 1), "west": (-1, 0)}
    rng = np.random.default_rng(0)

    def generate_demonstration(first, second):
        position = rng.normal(0, 0.2, 2)
        steps, actions, spans = [], [], []
        for corner in (first, second):
            start = len(steps)
            while np.linalg.norm(offset := corners[corner] - position) > 0.1:
                steps.append(position)
                actions.append(0.08 * offset / np.linalg.norm(offset) + rng.normal(0, 0.02, 2))
                position = position + actions[-1]
            spans.append([start, len(steps), f"go {corner}"])
        return {"goal": f"{first} then {second}", "steps": steps, "actions": actions, "spans": spans}

    rows = [generate_demonstration(a, b) for _ in range(10) for a in corners for b in corners if a != b]
    policy = Segmenter().fit(rows[:12] + drop_columns(rows[12:], "spans")).policy("west then north")
    path = [np.zeros(2)]
    while (action := policy(path[-1])) is not None and not policy.done:
        path.append(path[-1] + action)
    assert np.linalg.norm(np.array(path) - corners["west"], axis=1).min() < 0.25
    assert np.linalg.norm(path[-1] - corners["north"]) < 0.25
    with pytest.raises(InputError, match="observation has 3 numbers"):
        policy([1.0, 2.0, 3.0])


TRAIN_SCRIPT = """
import sys, groundling
from groundling.segment.policy import network
from groundling.worlds.household.demonstrations import episodes
network.MAX_STEPS = 20
segmenter = groundling.Segmenter().fit(episodes(20))
segmenter.policy()
segmenter.save(sys.argv[1])
"""


def test_saved_model_is_identical_across_processes(tmp_path):
    for run in "12":
        run_python(TRAIN_SCRIPT, tmp_path / run, PYTHONHASHSEED=run, OMP_NUM_THREADS="2")
    assert model_store.read_manifest(tmp_path / "1") == model_store.read_manifest(tmp_path / "2")


def test_interrupted_training_resumes_and_gives_the_same_model(demonstrations, tmp_path, monkeypatch):
    monkeypatch.setenv("GROUNDLING_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(checkpoint, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(network, "MAX_STEPS", 10)
    compute_loss = network._compute_loss
    calls = []

    def interrupt_27th_call(*arguments):
        calls.append(1)
        if len(calls) == 27:
            raise KeyboardInterrupt
        return compute_loss(*arguments)

    monkeypatch.setattr(network, "_compute_loss", interrupt_27th_call)

    def train_and_save(directory):
        """It takes ten steps for each of two networks."""
        segmenter = Segmenter().fit(demonstrations[:30])
        segmenter.policy()
        segmenter.save(directory)

    train_and_save(tmp_path / "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        train_and_save(tmp_path / "resumed")
    train_and_save(tmp_path / "resumed")
    assert len(calls) == 27 + 4 + 10
    assert model_store.read_manifest(tmp_path / "resumed") == model_store.read_manifest(
        tmp_path / "uninterrupted"
    )
    assert not list((tmp_path / "cache/training").iterdir())


def test_policy_raises_without_training_actions():
    with pytest.raises(InputError, match="`actions`"):
        Segmenter().fit([{"steps": ["a", "b"], "plan": ["x", "y"]}]).policy("x")


def test_model_saved_before_its_policy_was_trained_trains_the_same_one(demonstrations, tmp_path, monkeypatch):
    monkeypatch.setattr(network, "MAX_STEPS", 10)
    original = Segmenter().fit(demonstrations[:30])
    original.save(tmp_path / "untrained")
    for name, segmenter in (("original", original), ("loaded", groundling.load(tmp_path / "untrained"))):
        segmenter.policy()
        segmenter.save(tmp_path / name)
    untrained, *trained = (
        model_store.read_manifest(tmp_path / name) for name in ("untrained", "original", "loaded")
    )
    assert trained[0] == trained[1] != untrained
