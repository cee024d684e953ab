"""The fraction of stable-baselines3 PPO's training time that the Agent needs to match it on BabyAI."""

import io
import time
from contextlib import redirect_stdout
from typing import Any

import gymnasium
import numpy as np

from groundling import Agent
from groundling.act.envs.factory import TRAINING_SEED_LIMIT
from groundling.errors import import_optional
from groundling.reporting.report import Report

ENV_ID = "minigrid:BabyAI-GoToLocal-v0"
BASELINE_SECONDS = 180
EPISODE_COUNT = 1000
TIME_FRACTIONS = (1 / 16, 1 / 8, 1 / 4, 1 / 2)
VOCABULARY = "a the red green blue purple yellow grey ball box key".split()
CATEGORY_COUNTS = np.array([11, 6, 3])  # objects, colors and states


class OneHotObservation(gymnasium.ObservationWrapper[Any, Any, Any]):
    """One-hot cells and a bag of words, since stable-baselines3 takes neither symbols nor text."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make(ENV_ID, disable_env_checker=True))
        self._offsets = (
            np.arange(7 * 7).reshape(7, 7, 1) * CATEGORY_COUNTS.sum()
            + CATEGORY_COUNTS.cumsum()
            - CATEGORY_COUNTS
        )
        self.observation_space = gymnasium.spaces.Box(
            0, 1, (7 * 7 * int(CATEGORY_COUNTS.sum()) + len(VOCABULARY),)
        )

    def observation(self, observation: Any) -> Any:
        features = np.zeros(self.observation_space.shape or (), np.float32)
        features[self._offsets + observation["image"]] = 1
        features[-len(VOCABULARY) :] = [word in observation["mission"].split() for word in VOCABULARY]
        return features


def _evaluate_success_rate(model: Any, episodes: int, deterministic: bool) -> float:
    envs = [OneHotObservation() for _ in range(episodes)]
    active_observations = {
        env: env.reset(seed=TRAINING_SEED_LIMIT + seed)[0] for seed, env in enumerate(envs)
    }
    successes = 0
    while active_observations:
        actions, _ = model.predict(np.array([*active_observations.values()]), deterministic=deterministic)
        steps = {env: env.step(action) for env, action in zip(active_observations, actions, strict=True)}
        successes += sum(float(step[1]) > 0 for step in steps.values())
        active_observations = {env: step[0] for env, step in steps.items() if not (step[2] or step[3])}
    return successes / episodes


def _run_sb3_baseline(seconds: float, episodes: int) -> dict[str, float]:
    sb3 = import_optional("stable_baselines3", "peers")
    envs = sb3.common.env_util.make_vec_env(OneHotObservation, 32, seed=0)
    settings = {"n_steps": 32, "batch_size": 256, "n_epochs": 4, "gamma": 0.95, "ent_coef": 0.01}
    model = sb3.PPO(
        "MlpPolicy", envs, 1e-3, **settings, policy_kwargs={"net_arch": [128, 128]}, seed=0, device="cpu"
    )
    end_time = time.monotonic() + seconds
    model.learn(10**9, callback=lambda *_: time.monotonic() < end_time)
    success = max(_evaluate_success_rate(model, episodes, deterministic) for deterministic in (True, False))
    return {"peer_success": success, "peer_seconds": seconds, "peer_steps": model.num_timesteps}


def run(quick: bool, workers: int | None) -> Report:
    seconds, episodes = (16, 50) if quick else (BASELINE_SECONDS, EPISODE_COUNT)
    with redirect_stdout(io.StringIO()):
        metrics = _run_sb3_baseline(seconds, episodes)
    for fraction in TIME_FRACTIONS:
        agent = Agent(minutes=fraction * seconds / 60, workers=workers).fit(ENV_ID)
        success = agent.evaluate(ENV_ID, episodes=episodes, control=False)["success"]
        if success >= metrics["peer_success"]:
            break
    agent_metrics = {"success": success, "seconds": agent.summary["seconds"], "steps": agent.summary["steps"]}
    notes = [
        "The peer sees one-hot cells and a bag of words, and is credited with the better of greedy and "
        "sampled actions.",
        "Our budget doubles until a run matches the peer on the scored episodes; only that run is reported.",
        "Each of our runs starts afresh, and its seconds include starting the workers. One seed.",
    ]
    return Report(
        "babyai-race",
        agent_metrics | metrics | {"share_of_peer_time": agent_metrics["seconds"] / seconds},
        notes,
    )
