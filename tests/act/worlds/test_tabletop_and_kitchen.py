"""The tabletop and kitchen environments, and their experts."""

from itertools import product

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

from groundling.bench.act import talar_protocol
from groundling.worlds import kitchen, tabletop

TABLETOP = "groundling/Tabletop-v0"


@pytest.mark.parametrize("name", ["Tabletop", "TabletopChain", "Kitchen", "KitchenChain"])
@pytest.mark.filterwarnings("ignore:.*Box observation space m")
def test_envs_pass_gymnasium_checker(name):
    env = gymnasium.make(f"groundling/{name}-v0").unwrapped
    check_env(env, skip_render_check=True)
    assert isinstance(env.observation_space["mission"], spaces.Text)


def run_episode(env, teacher, seed):
    observation = env.reset(seed=seed)[0]
    while True:
        observation, _, terminated, truncated, _ = env.step(teacher(env, observation))
        if terminated or truncated:
            return terminated


def test_the_tabletop_has_the_published_rules():
    env = gymnasium.make(TABLETOP)
    displacements = []
    for seed, action in enumerate(range(40)):
        before = env.reset(seed=seed)[0]["balls"]
        assert (
            min(np.hypot(*a - b) for (i, a), (j, b) in product(enumerate(before), repeat=2) if i < j) >= 0.36
        )
        for push in (action, action * 7 % 40, action * 11 % 40, action):
            after = env.step(push)[0]["balls"]
            displacements.append(np.hypot(*(after - before)[push // 8]))
            before = after
    assert np.median(displacements) == pytest.approx(0.18, abs=0.03)
    cases = [
        ((0, 0.3), True),
        ((0.2, 0.25), True),
        ((0.25, 0.2), False),
        ((0, 0.4), False),
        ((0, -0.3), False),
    ]
    assert [tabletop.is_goal_met(np.array([position, (0, 0)]), 0, 1, 0) for position, _ in cases] == [
        expected for _, expected in cases
    ]
    assert all(run_episode(env, tabletop.teacher, seed) for seed in range(20))


def test_kitchen_expert_reaches_every_goal():
    env = gymnasium.make("groundling/Kitchen-v0")
    seeds = {env.reset(seed=seed)[1]["goal"]: seed for seed in range(40)}
    assert [run_episode(env, kitchen.teacher, seed) for seed in seeds.values()] == [True] * 6


def test_kitchen_dynamics_match_gymnasium_robotics(monkeypatch):
    library = kitchen.env.franka_env
    monkeypatch.setattr(
        library, "robot_get_obs", lambda _, data, __: (data.qpos[:9].copy(), data.qvel[:9].copy())
    )
    reference_env = kitchen.env.kitchen_env.KitchenEnv(robot_noise_ratio=0)
    env = kitchen.env.KitchenEnv()
    env._robot.robot_noise_ratio = 0
    reference_env.reset(seed=0)
    env.reset(seed=0)
    for action in np.random.default_rng(0).uniform(-1, 1, (10, 9)):
        reference_env.step(action)
        assert env.step(action)[0]["positions"] == pytest.approx(reference_env.data.qpos, abs=0.02)


def test_the_published_sentences_load_by_name(public_data):
    public_data("talar-instructions")
    world = talar_protocol.load_kitchen_config()
    assert {goal: len(texts) for goal, texts in world.train_arguments["sentences"].items()} == dict.fromkeys(
        kitchen.env.GOALS, 40
    )
    assert "microwave" in world.test_arguments["sentences"]["microwave"][0]
    assert [len(split["patterns"]) for split in talar_protocol.load_tabletop_config()[1:3]] == [9, 9]
