"""The Agent satisfies the contract of every job, with episodes in place of rows."""

import io
import json
import os
import re
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import check_missing_tensor, list_committed_versions, run_python
from toy_envs import Corridor, Dial, Doors, create_env_class, door_teacher

import groundling
from groundling import Agent, InputError
from groundling.act.envs.factory import EnvFactory
from groundling.act.evaluation import PolicyEvaluator
from groundling.act.policy import Policy
from groundling.act.training.rollout_worker import RolloutWorker
from groundling.act.training.soap import SoapOptimizer
from groundling.nn import checkpoint
from groundling.nn.weights import get_weights
from groundling.runtime import progress
from groundling.worlds import errands

ERRANDS = "groundling/Errands-v0"
MODELS_DIRECTORY = Path(__file__).parent.parent / "models"
# 3.7 standard errors of a rate of 1/3 over 300 episodes. The report's 95% interval misses it 1 run in 20.
CHANCE_TOLERANCE = 0.1


def train_agent(env=Doors, arguments=None, teacher=None, **settings):
    settings = {"steps": 4000, "environments": 16, "workers": 1} | settings
    return Agent(**settings).fit(env, arguments, teacher=teacher)


def evaluate_success(agent, env=Doors, arguments=None):
    return agent.evaluate(env, arguments, episodes=100, control=False)["success"]


def get_weight_bytes(agent):
    return np.concatenate([array.ravel() for array in get_weights(agent._fitted_network).values()]).tobytes()


@pytest.fixture(scope="module")
def agent():
    return train_agent()


def test_agent_learns_the_task_and_beats_shuffled_missions(agent):
    report = agent.evaluate(Doors, episodes=300)
    assert report["success"] == 1
    assert report["success_shuffled"] == pytest.approx(1 / 3, abs=CHANCE_TOLERANCE)
    assert report["success_shuffled_low"] < report["success_shuffled"] < report["success_shuffled_high"] < 0.5
    assert report["success_low"] > 0.98
    assert [(row["mission"], row["success"]) for row in report.rows] == [
        (f"open the {name} door", 1) for name in Doors.NAMES
    ]
    assert (report["missions_in_training"], sum(row["episodes"] for row in report.rows), report.notes) == (
        3,
        300,
        [],
    )


def test_uninformative_missions_give_chance_success_and_a_note():
    report = train_agent(arguments={"mission_is_informative": False}).evaluate(
        Doors, {"mission_is_informative": False}, episodes=300
    )
    assert report["success"] == pytest.approx(1 / 3, abs=CHANCE_TOLERANCE)
    assert report["success_low"] < report["success"] < report["success_high"]
    assert "nothing shows that it listens" in report.notes[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "a2c", "steps": 12_000},
        {"method": "clone", "teacher": door_teacher},
        {"teacher": "toy_envs:door_teacher"},
        {"fusion": "gated"},
        {"fusion": "concat"},
        {"arguments": {"reward_scale": 1e6}},
    ],
)
def test_every_method_and_fusion_learns(settings):
    assert evaluate_success(train_agent(**settings)) == 1


@pytest.mark.parametrize("env", [Corridor, Dial])
def test_agent_learns_memory_and_continuous_tasks(env):
    assert evaluate_success(train_agent(env, steps=8000), env) == 1


def test_agent_learns_word_order():
    agent = train_agent(ERRANDS, {"contrast": True}, errands.teacher, steps=20_000, environments=32)
    assert (
        evaluate_success(agent, ERRANDS, {"contrast": True}) > 0.8
    )  # a bag of words succeeds about half the time


@pytest.mark.parametrize(
    ("observation_space", "action_space", "network"),
    [
        (spaces.Box(0, 255, (120, 160, 3), np.uint8), spaces.MultiDiscrete([3, 2]), "compact"),
        (
            spaces.Tuple([spaces.Discrete(3), spaces.Dict(depth=spaces.Box(0, 9, (1, 21, 70)))]),
            spaces.MultiBinary(2),
            "compact",
        ),
        (
            spaces.MultiDiscrete(np.full((3, 4), 5)),
            spaces.Box(-np.inf, np.inf, (2, 2), np.float64),
            "compact",
        ),
    ],
)
def test_every_space_type_supports_fit_save_and_policy(observation_space, action_space, network, tmp_path):
    env = create_env_class(observation_space, action_space)
    train_agent(env, steps=100, environments=2, network=network).save(tmp_path)
    assert action_space.contains(groundling.load(tmp_path).policy()(env().reset(seed=0)[0]))


def test_babyai_needs_no_wrapper_or_import():
    agent = train_agent("BabyAI-GoToRedBall-v0", steps=256)
    assert [spec.value_type for spec in agent._network.config.observation_specs] == ["choices", "grid"]
    report = agent.evaluate("minigrid:BabyAI-GoToRedBall-v0", episodes=2, clips=1)
    assert {row["mission"] for row in report.rows} <= {"go to the red ball", "go to a red ball"}
    assert "data:image/webp" in report.html()


def test_results_depend_on_seed_but_not_on_workers_or_batch_size(agent, monkeypatch):
    assert (
        get_weight_bytes(train_agent(workers=2))
        == get_weight_bytes(agent)
        != get_weight_bytes(train_agent(seed=1))
    )
    untrained_agent = train_agent(steps=100, sample=True)
    expected = untrained_agent.predict(Doors, episodes=70)
    for size, untrained_agent.workers in ((1, 1), (7, 2), (64, 1)):
        monkeypatch.setattr("groundling.act.evaluation.EPISODES_PER_TASK", size)
        assert untrained_agent.predict(Doors, episodes=70) == expected


def test_every_form_of_env_argument_gives_the_same_weights():
    targets = (Doors, Doors(), "toy_envs:Doors", "toy_envs:Doors-v0", lambda: gymnasium.make("Doors-v0"))
    assert len({get_weight_bytes(train_agent(target, steps=100)) for target in targets}) == 1


def test_teach_extends_vocabulary_atomically_and_keeps_existing_policies(tmp_path):
    agent = train_agent()
    polish_arguments = {"names": ("lewe", "środkowe", " ".join(map(str, range(80))))}
    policy = agent.policy()
    before = get_weight_bytes(agent)
    with pytest.raises(InputError):
        agent.teach(Doors, {"failure_mode": "nan", "fail_after": 20})
    evaluate_success(agent)
    assert get_weight_bytes(agent) == before
    assert evaluate_success(agent.teach(Doors, polish_arguments), Doors, polish_arguments) == 1
    assert agent.summary["steps"] > 8000
    assert policy({"mission": "open the right door", "noise": [0, 0]}) == 3


def test_unknown_words_are_ignored_and_reported(agent, caplog):
    policy = agent.policy()
    for mission in ("Proszę, open the RIGHT door.", "open the 红 right door", "open the 红 right door"):
        policy.reset()
        assert policy({"mission": mission, "noise": [0, 0]}) == 3
    assert (policy.unknown_words, len(caplog.records)) == ({"proszę", "红"}, 2)
    report = agent.evaluate(Doors, {"names": ("left", "middle", "prawe")}, episodes=30)
    assert [(row["in_training"], row["unknown_words"]) for row in report.rows] == [
        (True, None),
        (True, None),
        (False, ["prawe"]),
    ]
    assert "prawe" in report.notes[0]


def test_word_first_observed_during_training_is_learned():
    class LateWordDoors(Doors):
        def step(self, action):
            self.names = ("left", "middle", "last") if self.total_steps > 20 else self.NAMES
            return super().step(action)

    assert evaluate_success(train_agent(LateWordDoors), Doors, {"names": ("left", "middle", "last")}) == 1


class HoldDial(Dial):
    """The observation never changes, and success needs the right action at each of five steps."""

    def reset(self, **options):
        self.step_count = 0
        self.is_steady = True
        return super().reset(**options)

    def get_observation(self):
        return {"mission": self.mission, "noise": np.zeros(2, np.float32)}

    def step(self, action):
        observation, reward, *_ = super().step(action)
        self.step_count += 1
        self.is_steady &= reward > -0.5
        is_last = self.step_count == 5
        return observation, reward, is_last, False, {"is_success": is_last and self.is_steady}


def test_policy_repeats_its_action_when_the_observation_repeats():
    assert evaluate_success(train_agent(HoldDial, teacher=lambda env, _: [12 + 3 * env.door]), HoldDial) == 1


@pytest.mark.parametrize("env", [Doors, Dial])
@pytest.mark.parametrize("sample", [False, True])
def test_the_seed_changes_actions_only_with_sample(env, sample):
    agent = train_agent(env, steps=1, sample=sample)
    observation = {"mission": "open", "noise": [0, 0]}
    trajectories = []
    for agent.seed in (0, 1):
        policy = agent.policy()
        trajectories.append([policy(observation) for _ in range(30)])
    assert np.array_equal(*trajectories) != sample


def test_ppo_ends_with_a_quarter_of_its_envs_greedy(monkeypatch):
    greedy_counts = []
    estimate_advantages = RolloutWorker.estimate_advantages

    def count_greedy_envs(worker, scale):
        rollout = worker._rollout
        greedy_counts.append(
            int((rollout.target_actions[..., 0] == rollout.action_params.argmax(2)).all(0).sum())
        )
        estimate_advantages(worker, scale)

    monkeypatch.setattr(RolloutWorker, "estimate_advantages", count_greedy_envs)
    train_agent(steps=1024, learning_rate=1e-9)  # four iterations of two workers; the policy stays uniform
    assert greedy_counts == [0] * 4 + [2] * 4


POLICY_SCRIPT = """
import json, pickle, sys
import torch
import groundling
def forbid_unpickling(*arguments, **options):
    raise AssertionError("unpickled")
sys.modules["gymnasium"] = None
loaders, pickle.load, torch.load = (pickle.load, torch.load), forbid_unpickling, forbid_unpickling
policies = [groundling.load(model).policy() for model in sys.argv[2:]]
pickle.load, torch.load = loaders  # numba unpickles its own cache
for policy in policies:
    print([policy(json.loads(line)) for line in open(sys.argv[1])])
"""


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_saved_models_give_the_same_actions_in_a_process_without_gymnasium(hash_seed, tmp_path):
    agent = train_agent(ERRANDS, steps=500)
    rows = list(groundling.read(MODELS_DIRECTORY / "act-1.jsonl"))
    agent.save(tmp_path / "saved")
    shutil.move(tmp_path / "saved", tmp_path / "moved")
    committed = [MODELS_DIRECTORY / f"act-{version}" for version in list_committed_versions("act")]
    output = run_python(
        POLICY_SCRIPT,
        MODELS_DIRECTORY / "act-1.jsonl",
        tmp_path / "moved",
        *committed,
        PYTHONHASHSEED=hash_seed,
    )
    assert [*map(json.loads, output.splitlines())] == [
        [*map(agent.policy(), rows)],
        *[[row["action"] for row in rows]] * len(committed),
    ]


def test_steps_setting_is_not_saved(agent, tmp_path):
    agent.save(tmp_path)
    assert (groundling.load(tmp_path).steps, groundling.load(tmp_path).environments) == (None, 16)


def test_a_missing_tensor_is_an_error(agent, tmp_path):
    check_missing_tensor(agent, tmp_path)


@pytest.mark.parametrize(("iteration_count", "peak_iteration"), [(5, 1), (10, 2), (20, 4), (50, 7)])
def test_warmup_reaches_the_learning_rate_before_it_decays(iteration_count, peak_iteration, monkeypatch):
    rates = []  # a2c takes one optimizer step in each iteration of 20 steps
    monkeypatch.setattr(SoapOptimizer, "apply_gradient", lambda self, gradient, rate: rates.append(rate))
    train_agent(method="a2c", steps=20 * iteration_count, environments=1, learning_rate=0.01)
    assert len(rates) == iteration_count
    assert rates[0] == pytest.approx(0.01 / 8)
    assert rates[peak_iteration - 1] < rates[peak_iteration] == pytest.approx(0.01)
    assert rates[-1] < rates[peak_iteration] / 3


def test_minutes_limits_training():
    assert 0 < train_agent(steps=10**9, minutes=0.01).summary["steps"] < 10**6


def test_progress_shows_the_rate_and_time_left(monkeypatch):
    monkeypatch.setattr(progress, "INITIAL_DELAY_SECONDS", 0)
    with progress.show_progress(output := io.StringIO()):
        train_agent(steps=1000)
    assert re.match(r"Training: 512 steps, \d+% success, [\d,]+ a second, \d+ s left", output.getvalue())


@pytest.mark.parametrize("failure_mode", ["nan", "raises"])
def test_interrupted_training_resumes_from_its_checkpoint(failure_mode, monkeypatch):
    monkeypatch.setattr(checkpoint, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setenv(
        "DOORS_FAILURE_MODE", failure_mode
    )  # an external failure, which changes neither code nor arguments

    def create_env():
        return Doors(failure_mode=os.environ.get("DOORS_FAILURE_MODE"), fail_after=200)

    with pytest.raises(InputError):
        train_agent(create_env)
    monkeypatch.delenv("DOORS_FAILURE_MODE")
    assert not train_agent(create_env, seed=1).summary.notes
    assert not train_agent(Doors).summary.notes
    agent = train_agent(create_env)
    assert agent.summary.notes == ["Training went on from a checkpoint at step 3,072."]
    assert (agent.summary["steps"], evaluate_success(agent)) == (4096, 1)
    assert not train_agent(create_env).summary.notes


def test_learning_curve_excludes_episodes_before_the_horizon():
    class SlowDoors(Doors):
        def step(self, action):
            observation, reward, *_ = super().step(action)
            return observation, reward, bool(reward) and self.total_steps < 9, self.total_steps % 40 == 0, {}

    points = train_agent(SlowDoors, steps=768)._history.curve_points
    assert [episodes > 0 for _, episodes, *_ in points] == [False, False, True]


def test_worker_exit_raises_input_error():
    with pytest.raises(InputError, match="Doors: its process ended"):
        train_agent(Doors, {"failure_mode": "exits", "parent_pid": os.getpid()}, workers=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": "CartPole-v1"}, "CartPole-v1: the observation has no sentence under 'mission'"),
        ({"arguments": {"key": "order"}}, "--column mission=order"),
        ({"env": "groundling/Erands-v0"}, "did you mean 'groundling/Errands-v0'"),
        ({"env": "Zzz"}, "write module:Id"),
        ({"env": "no_such_module:Doors-v0"}, "there is no module 'no_such_module'"),
        ({"env": "toy_envs:Dors-v0"}, "did you mean 'Doors-v0'"),
        ({"env": "toy_envs:os"}, "give the id of one Gymnasium environment"),
        ({"env": dict}, "give the id of one Gymnasium environment"),
        ({"arguments": {"color": 1}}, "unexpected keyword argument 'color'"),
        ({"arguments": {"failure_mode": "nan", "fail_after": 20}}, "a step gave the reward nan"),
        (
            {"arguments": {"failure_mode": "raises", "fail_after": 20}},
            r"toy_envs.py, line \d+, with RuntimeError: the engine is gone",
        ),
        ({"arguments": {"names": ["a " * 300] * 3}}, "over 256 words"),
        ({"env": create_env_class(spaces.Text(5))}, "'extra' is a Text space"),
        ({"env": create_env_class(spaces.Box(0, 255, (4, 84, 84, 3), np.uint8))}, "do not stack frames"),
        (
            {"env": create_env_class(action_space=spaces.Tuple([spaces.Discrete(2)]))},
            "the action space is a Tuple",
        ),
        ({"env": create_env_class(action_space=spaces.Discrete(10**6))}, "over 10,000 choices"),
        ({"teacher": lambda env, observation: 0}, "the teacher's action 0 is not in the action space"),
        ({"teacher": lambda env, observation: None}, "the teacher's action None"),
        ({"teacher": lambda observation: 0}, "the teacher failed"),
        ({"teacher": door_teacher, "method": "ppo"}, "would ignore the teacher"),
        ({"method": "dagger"}, "pass teacher"),
        ({"network": "paper"}, "requires a single image"),
        ({"fusion": "gatd"}, "did you mean 'gated'"),
        ({"discount": 2}, "discount must be greater than 0 and at most 1, got 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_input_raises_a_one_line_error(options, message):
    with pytest.raises(InputError, match=message) as error_info:
        train_agent(**options)
    assert "\n" not in str(error_info.value)


def test_unfitted_agent_and_incompatible_inputs_raise(agent, monkeypatch):
    monkeypatch.setattr("groundling.act.evaluation.MAX_EPISODE_STEPS", 20)
    attempts = {
        "is not fitted": Agent().policy,
        "differs from the one in training": lambda: agent.evaluate(Dial),
        "has no 'noise'": lambda: agent.teach(Corridor),
        "ran past 20 steps": lambda: agent.evaluate(Doors, {"failure_mode": "endless"}),
        r"takes numbers of shape \(2,\)": lambda: agent.policy()({"mission": "go", "noise": [0]}),
        "NaN or infinity": lambda: agent.policy()({"mission": "go", "noise": [0, np.nan]}),
        "as a dict": lambda: agent.policy()(({"mission": "go"}, {})),
    }
    for message, attempt in attempts.items():
        with pytest.raises(InputError, match=message):
            attempt()


def test_the_report_has_curves_gates_and_clips_and_escapes_missions():
    arguments = {"names": ("<script>", "$\\frac$", "右")}
    agent = train_agent(create_env_class(spaces.Box(0, 1, (16, 16))), steps=600)
    titles = [
        section.title
        for section in agent.report(
            agent.evaluate(create_env_class(spaces.Box(0, 1, (16, 16))), episodes=9, clips=2)
        ).sections
    ]
    assert titles == [
        "Success",
        "Learning",
        "Reward",
        "Gates by mission",
        "Missions by their gates",
        "Episodes in CustomSpaces",
        "Each mission in CustomSpaces",
    ]
    html = train_agent(Doors, arguments, steps=100).report().html()
    assert "&lt;script&gt;" in html
    assert "<script>" not in html


def test_ablating_all_gated_maps_reduces_success_to_chance():
    """A policy that ignores the mission reaches one of the three objects, so it succeeds 1 time in 3."""
    agent = Agent(fusion="gated", steps=16_000, workers=1).fit(ERRANDS, teacher=errands.teacher)
    observation = errands.ErrandsEnv().reset(seed=0)[0]
    maps = agent.maps([observation, observation | {"mission": "go to the yellow cross"}, observation])
    assert maps.shape == (3, 32, 5, 5) and (maps[0] == maps[2]).all() and (maps[0] != maps[1]).any()
    assert evaluate_success(agent.without(range(32)), ERRANDS) < 0.5 < 0.75 < evaluate_success(agent, ERRANDS)
    with pytest.raises(InputError, match="units must be indices"):
        agent.without([32])
    with pytest.raises(InputError, match="no gated maps"):
        Agent(steps=1, workers=1).fit(ERRANDS, {"view": "vector"}).without([0])


def test_batched_evaluation_equals_a_sequential_loop():
    untrained_agent = train_agent(ERRANDS, steps=100)
    env = errands.ErrandsEnv()
    episodes, _ = PolicyEvaluator(
        EnvFactory.from_target(ERRANDS, None), untrained_agent._fitted_network, False, 4
    ).evaluate_policy(80, False, 0, 1)
    for episode in episodes:
        policy = Policy(untrained_agent._fitted_network, False, episode.seed)
        observation, _ = env.reset(seed=episode.seed)
        outcomes = [(observation, 0, False, False)]
        while not any(outcomes[-1][2:]):
            outcomes.append(env.step(policy(outcomes[-1][0]))[:4])
        assert (observation["mission"], len(outcomes) - 1, outcomes[-1][1]) == (
            episode.mission,
            episode.steps,
            episode.reward,
        )
