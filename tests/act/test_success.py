"""Success at any step of an episode, and at its last step."""

import io

import numpy as np
import pytest
from models.replay import MODELS_DIRECTORY
from toy_envs import Levers, lever_teacher

from groundling import Agent, InputError
from groundling.act.envs.factory import SUCCESS_KEYS, EnvFactory, SerialVectorEnv, read_success_flag
from groundling.act.talar.triples import collect_env_segments
from groundling.core import model_store
from groundling.runtime import progress
from groundling.runtime.progress import Deadline

SETTINGS = {"steps": 3000, "environments": 16, "workers": 1}


class SpringLevers(Levers):
    """Three unrewarded steps. The first moves a lever, which springs back unless it is in `latching`."""

    def __init__(self, latching=()):
        super().__init__()
        self.latching = latching

    def reset(self, **options):
        self.step_count = 0
        return super().reset(**options)

    def step(self, action):
        self.step_count += 1
        if self.step_count == 1:
            self.pulled = action
        is_down = self.step_count == 1 or self.NAMES[self.pulled] in self.latching
        observation = {"levers": is_down * np.eye(3)[self.pulled], "mission": self.mission}
        return (
            observation,
            0.0,
            False,
            self.step_count == 3,
            {"success": is_down and self.pulled == self.goal},
        )


class BatchedSpringLevers(SpringLevers):
    def twin(self, count, teacher):
        return SerialVectorEnv(EnvFactory(SpringLevers), count, teacher, int)


@pytest.fixture(scope="module")
def agent():
    return Agent(**SETTINGS).fit(SpringLevers, teacher=lever_teacher)


def test_both_rates_are_reported_where_they_differ(agent):
    report = agent.evaluate(SpringLevers, {"latching": ["red"]}, episodes=120)
    assert report["success"] == 1
    assert (
        report["success_at_end"]
        == sum(row["episodes"] for row in report.rows if "red" in row["mission"]) / 120
    )
    assert report["success_shuffled_at_end"] < report["success_shuffled"] < 0.55
    assert all((row["success"], row["success_at_end"]) == (1, "red" in row["mission"]) for row in report.rows)
    assert ["success_at_end only at the last step" in note for note in report.notes] == [True]
    html = agent.report(report).html()
    assert "at any step; 0.0%" in html
    assert "success at the last step" in agent.report().sections[0].lines


def test_one_rate_is_reported_where_they_agree(agent):
    report = agent.evaluate(SpringLevers, {"latching": Levers.NAMES}, episodes=60)
    assert (report["success"], report.notes) == (1, [])
    assert not [key for key in (*report.metrics, *report.rows[0]) if "at_end" in key]


@pytest.mark.parametrize("env", [SpringLevers, BatchedSpringLevers])
def test_training_counts_both_rates_and_resets_them_between_episodes(env, monkeypatch):
    monkeypatch.setattr(progress, "INITIAL_DELAY_SECONDS", 0)
    with progress.show_progress(output := io.StringIO()):
        history = Agent(**SETTINGS).fit(env)._history  # no reward, so it stays near chance
    _, episode_count, successes, _, _, final_successes, _ = np.sum(history.curve_points, 0)
    assert 0.15 < successes / episode_count < 0.55
    assert final_successes == 0
    assert "% success (0% at the last step)" in output.getvalue()


def test_a_history_of_format_1_has_one_rate():
    model = model_store.load_model(MODELS_DIRECTORY / "act-1")
    model.state["history"]["points"] = [[512, 10, 3, 1.5, 0.2, 1]]
    history = Agent.restore(model)._history
    assert history.curve_points == [[512, 10, 3, 1.5, 0.2, 3, 1]]
    assert history.format_recent_success() == ", 30% success"


@pytest.mark.parametrize("key", SUCCESS_KEYS)
@pytest.mark.parametrize(
    ("flag", "expected"),
    [(True, True), (np.float32(1), True), ([1, 1], True), (None, None)]
    + [(flag, False) for flag in (False, 0.5, -1, np.nan, [True, False])],
)
def test_read_success_flag_parses_every_key_and_type(key, flag, expected):
    assert read_success_flag({key: flag}) is expected


def test_string_success_flag_is_rejected():
    with pytest.raises(InputError, match="must be a Boolean or a number"):
        read_success_flag({"success": "False"})


def test_triples_end_at_the_state_that_met_the_goal(agent):
    env_factory = EnvFactory(SpringLevers)
    network_config = agent._fitted_network.config
    segments, _ = collect_env_segments(
        env_factory, network_config, lever_teacher, 30, 0, 1, Deadline.from_minutes(None)
    )
    assert [
        (segment.is_successful, len(segment.states), segment.states[-1].max()) for segment in segments
    ] == [(True, 2, 1)] * 10


def test_hierarchical_env_ends_an_instruction_at_a_success_flag():
    low_level_agent = Agent(method="talar", code="one-hot", encoder="words", **SETTINGS)
    env = low_level_agent.fit(SpringLevers, teacher=lever_teacher).manager(SpringLevers)()
    observation, _ = env.reset(seed=0)
    assert env.step(env.instructions.index(observation["mission"]))[4]["success"]
