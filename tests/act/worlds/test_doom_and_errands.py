"""Doom on ViZDoom and in its batched simulator, and Errands."""

import json
import os
import signal
import tempfile
from collections import Counter
from contextlib import closing
from itertools import combinations, count
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from groundling import Agent, InputError
from groundling.act.envs.factory import EnvFactory, take_step
from groundling.data.downloads import find_local_file
from groundling.worlds import doom, errands
from groundling.worlds.doom import DoomEnv, simulation
from groundling.worlds.doom.instructions import (
    NEW_INSTRUCTIONS,
    SCENE_OBJECTS,
    build_instruction_table,
    list_instructions,
)

DOOM = "groundling/Doom-v0"
ERRANDS = "groundling/Errands-v0"
CHILDREN = Path(f"/proc/self/task/{os.getpid()}/children")


@pytest.fixture(autouse=True)
def no_display(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)


@pytest.fixture(scope="module")
def env():
    with closing(DoomEnv()) as env:
        yield env


def list_engine_pids():
    """Return the ids of the ViZDoom processes that any thread of this process started."""
    if not CHILDREN.exists():
        pytest.skip("this system does not list a process's children")
    children = [
        pid for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()
    ]
    return {int(pid) for pid in children if b"vizdoom" in Path(f"/proc/{pid}/cmdline").read_bytes()}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        (DOOM, {}),
        ("groundling/DoomTest-v0", {"width": 300, "height": 168}),
        (ERRANDS, {"view": "picture"}),
        (ERRANDS, {"view": "vector", "continuous": True}),
    ],
)
def test_envs_pass_gymnasium_checker(name, arguments):
    with gymnasium.make(name, render_mode="rgb_array", **arguments) as env:
        check_env(env.unwrapped)


def test_the_instructions_and_sizes_are_the_published_ones(public_data):
    public_data("doom-grounding")
    for split in ("train", "test"):
        published = json.loads(find_local_file(f"doom-grounding/data/instructions_{split}.json").read_bytes())
        assert {
            instruction.text: {obj.actor for obj in instruction.distractor_pools}
            for instruction in list_instructions(split)
        } == {entry["instruction"]: set(entry["targets"]) for entry in published}
    sizes = dict(
        line.split()[1:3]
        for line in find_local_file("doom-grounding/data/object_sizes.txt").read_text().splitlines()
    )
    assert all(int(sizes[obj.actor]) == obj.size for obj in SCENE_OBJECTS)


def test_new_instructions_are_not_permutations_of_training_instructions():
    word_sets = {frozenset(instruction.text.split()) for instruction in list_instructions("train")}
    assert {
        instruction.text
        for instruction in list_instructions("test")
        if frozenset(instruction.text.split()) not in word_sets
    } == NEW_INSTRUCTIONS


def test_layouts_follow_the_rules():
    rooms = np.zeros(3000, simulation.ROOM_DTYPE)
    instructions = list_instructions("all")
    simulation.reset_rooms(
        rooms,
        np.arange(len(rooms)),
        simulation.HARD,
        build_instruction_table("all"),
        np.random.default_rng(0),
    )
    for room in rooms:
        objects = [SCENE_OBJECTS[index] for index in room["objects"]]
        target = objects.pop(room["target"])
        assert Counter(objects) <= Counter(instructions[room["mission"]].distractor_pools[target])
        points = [complex(room["x"], room["y"]), *(room["xs"] + 1j * room["ys"])]
        assert all(abs(a - b) >= 90 for a, b in combinations(points, 2))
        assert all(32 <= point.real <= 352 and 352 <= point.imag <= 672 for point in points)
    assert (len(set(rooms["mission"])), len(set(rooms["target"])), len(set(rooms["heading"]))) == (70, 5, 4)


def test_simulator_movement_and_pixels_match_the_engine(env):
    vector_env = env.twin(1)
    rng = np.random.default_rng(0)
    position_errors = []
    pixel_errors = []
    rewards_match = []
    for seed in range(60):
        observation, _ = env.reset(seed=seed)
        rooms = np.zeros(1, simulation.ROOM_DTYPE)
        ended = False
        simulation.reset_rooms(
            rooms,
            np.array([0]),
            simulation.HARD,
            build_instruction_table("train"),
            np.random.default_rng(seed),
        )
        while not ended:
            pixel_errors.append(
                np.abs(
                    vector_env.render_observations(rooms)["image"][0] - observation["image"].astype(int)
                ).mean()
            )
            action = rng.choice([0, 1, 2, doom.teacher(env, observation)])
            observation, reward, terminated, truncated, _ = env.step(action)
            simulation.step_rooms(rooms, np.array([action]))
            position_errors.append(np.hypot(rooms["x"] - env.rooms["x"], rooms["y"] - env.rooms["y"])[0])
            ended = terminated or truncated
        rewards_match.append(simulation.compute_rewards(rooms)[0] == reward)
    assert np.quantile(position_errors, 0.95) < 1  # of a room 384 wide
    assert np.mean(pixel_errors) < 4  # of 255; another view of the same room is over 20 away
    assert np.mean(rewards_match) > 0.95


@pytest.mark.parametrize("env_class", [DoomEnv, errands.ErrandsEnv])
def test_seeded_episode_is_independent_of_earlier_episodes(env_class):
    def record_episode(env, seed):
        first, _ = env.reset(seed=seed)
        return [
            np.asarray(value).tobytes()
            for observation in (first, env.step(seed % 3)[0])
            for value in observation.values()
        ]

    with env_class() as first_env, env_class() as second_env:
        episodes = [record_episode(first_env, seed) for seed in range(200)]
        assert [record_episode(second_env, seed) for seed in reversed(range(200))] == episodes[::-1]
    with env_class() as new_env:
        assert record_episode(new_env, 123) == episodes[123]


@pytest.mark.parametrize(
    ("name", "arguments", "teacher", "min_teacher_success", "max_random_success"),
    [
        (DOOM, {"difficulty": "easy"}, doom.teacher, 1, 0.35),
        (DOOM, {}, doom.teacher, 0.9, 0.2),
        (ERRANDS, {}, errands.teacher, 1, 0.4),
    ],
)
def test_teacher_succeeds_and_random_policy_does_not(
    name, arguments, teacher, min_teacher_success, max_random_success
):
    def compute_success_rate(policy):
        successes = 0
        for seed in range(60):
            step = take_step(env, policy(env, env.reset(seed=seed)[0]), name)
            while not (step.terminated or step.truncated):
                step = take_step(env, policy(env, step.observation), name)
            successes += step.succeeded
        return successes / 60

    with gymnasium.make(name, **arguments) as env:
        env.action_space.seed(0)
        assert compute_success_rate(teacher) >= min_teacher_success
        assert compute_success_rate(lambda env, _: env.action_space.sample()) < max_random_success


def test_practice_fraction_falls_with_success_and_practice_is_not_scored():
    vector_env = DoomEnv().twin(64)
    practice_fractions = []
    vector_env.reset(0)
    for _ in range(300):
        is_practice = vector_env.rooms["object_count"] == 2
        outcome = vector_env.step(vector_env.advice())
        assert (outcome.scored == (outcome.terminated | outcome.truncated) & ~is_practice).all()
        assert len(outcome.last.get("image", ())) == outcome.truncated.sum()
        practice_fractions.append(is_practice.mean())
    assert practice_fractions[0] > 0.7 > 0.3 > np.mean(practice_fractions[-50:])


def test_batched_env_is_used_only_for_the_unmodified_env():
    class Harder(DoomEnv):
        pass

    def make_batched_env(env_factory, teacher=None):
        return env_factory.make_batched_env(env_factory.make_env(), 1, teacher)

    assert make_batched_env(EnvFactory(DOOM))
    assert make_batched_env(EnvFactory(DOOM), doom.teacher)
    assert not make_batched_env(EnvFactory(DOOM), lambda env, observation: 0)
    assert not any(
        make_batched_env(EnvFactory(*arguments))
        for arguments in [(Harder,), (DOOM, {"max_episode_steps": 5}), (DOOM, {"use_twin": False})]
    )


def test_fit_and_evaluate_leak_no_files_or_processes(working_directory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(working_directory))
    before = list_engine_pids()
    report = Agent(steps=2000, workers=1).fit(DOOM).evaluate(DOOM, episodes=5, clips=1)
    assert report.sections[0].rows[0][0].frames[0].shape == (144, 256, 3)
    assert (list_engine_pids(), list(working_directory.iterdir())) == (before, [])


def test_the_papers_network_and_method_train_in_the_real_engine():
    arguments = {"width": 300, "height": 168, "use_twin": False}
    agent = Agent(network="paper", method="a2c", steps=40, environments=2, workers=1).fit(DOOM, arguments)
    assert 3_218_116 < agent.summary["weights"] < 3_222_000  # with spare embeddings
    assert agent.report().sections[-2].intensities.shape[1] == 64


def test_killed_engine_raises_input_error():
    before = list_engine_pids()
    calls = count()

    def kill_engines(env, observation):
        for pid in list_engine_pids() - before if next(calls) > 15 else ():
            os.kill(pid, signal.SIGKILL)
        return 0

    with pytest.raises(InputError, match=r"groundling/Doom-v0: the environment failed .* ViZDoom"):
        Agent(environments=1).fit(DOOM, teacher=kill_engines)
