"""The `groundling act` command, and environments that worker processes must import."""

import json
import re
from pathlib import Path

import pytest
from helpers import run_python
from toy_envs import Doors

import groundling

QUICK_OPTIONS = ("--steps", 3000, "--environments", 16, "--workers", 1, "--episodes", 60)


def parse_rows(text):
    return [json.loads(line) for line in text.splitlines()]


def test_command_trains_saves_evaluates_and_continues_training(cli, working_directory):
    env_options = (
        "toy_envs:Doors-v0",
        "--env-arg",
        "key=order",
        "--env-arg",
        "failure_mode=noisy",
        "--env-arg",
        "mission_is_informative=True",
    )
    test_options = ("--test", "toy_envs:Doors", "--test-arg", 'names=["left", "middle", "prawe"]')
    first_result = cli(
        "act",
        *env_options,
        "--column",
        "mission=order",
        *test_options,
        *QUICK_OPTIONS,
        "--save",
        "model",
        "--report",
        "page.html",
    )
    rows = parse_rows(first_result.out)
    assert [(row["split"], row["success"]) for row in rows[:5]] == [("train", 1)] * 3 + [("test", 1)] * 2
    assert "prawe" in first_result.err
    assert "Gates by mission" in (working_directory / "page.html").read_text()
    assert cli("act", *env_options, "--model", "model", "--episodes", 60, "-o", "rows.csv").status == 0
    assert [row["mission"] for row in groundling.read("rows.csv")] == [row["mission"] for row in rows[:3]]
    second_result = cli(
        "act",
        *env_options,
        "--model",
        "model",
        "--learn",
        "--teacher",
        "toy_envs:door_teacher",
        *QUICK_OPTIONS,
        "--save",
        "model",
    )
    assert "Agent, by ppo and then dagger" in second_result.err
    assert "6,144" in cli("inspect", "model").out
    assert not [
        path
        for path in (working_directory / "model").iterdir()
        if re.search(rb"toy_envs|" + bytes(working_directory), path.read_bytes())
    ]


SCRIPT = """
import gymnasium, groundling, toy_envs
class UserEnv(toy_envs.Doors):
    pass
gymnasium.register("UserEnv-v0", "__main__:UserEnv")
print(groundling.Agent(steps=1, environments=2, workers=2).fit("UserEnv-v0").summary["steps"])
"""


def test_workers_resolve_an_id_registered_in_the_main_script():
    assert run_python(SCRIPT, PYTHONPATH=str(Path(__file__).parent.parent)) == "32\n"


def test_workers_import_env_and_teacher_from_the_working_directory(cli, working_directory):
    (working_directory / "my_house.py").write_text(
        "import gymnasium, toy_envs\ngymnasium.register('House-v0', toy_envs.Doors)\n"
        "def teacher(env, observation): return env.unwrapped.door + 1\n"
    )
    outcome = cli(
        "act",
        "my_house:House-v0",
        "--teacher",
        "my_house:teacher",
        "--steps",
        3000,
        "--environments",
        16,
        "--workers",
        2,
        "--episodes",
        20,
    )
    assert {row["success"] for row in parse_rows(outcome.out)} == {1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--env-arg failure_mode", "there is no '='"),
        ("--test Nowhere-v0", "there is no environment"),
        ("--test CartPole-v1", "no sentence under 'mission'"),
        ("--column mision=order", "did you mean 'mission'"),
        ("--demos nothing.csv", "nothing.csv"),
        ("--folds 3", "fresh episodes"),
        ("--episodes 0", "--episodes"),
        ("--test-arg a=1", "--test-arg is for"),
    ],
)
def test_invalid_options_are_rejected_before_training(cli, options, message):
    status, out, err = cli("act", "toy_envs:Doors", "--steps", 10**9, *options.split())
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err


def test_demo_generalizes_to_held_out_missions(cli):
    rates = [int(rate) for rate in re.findall(r"(\d+)%", cli("demo", "act").out)]
    assert min(rates[::2]) >= 90
    assert max(rates[1::2]) <= 55


def test_command_clones_demonstrations_from_a_file(cli):
    env = Doors()
    rows = []
    for episode in range(600):
        observation, _ = env.reset(seed=episode)
        rows.append(
            {
                "Run": episode,
                "Mission": observation["mission"],
                "Noise": observation["noise"].tolist(),
                "Key": int(env.door) + 1,
            }
        )
    groundling.write(rows, "demos.csv")
    outcome = cli(
        "act",
        "toy_envs:Doors",
        "--demos",
        "demos.csv",
        "--column",
        "episode=Run",
        "--column",
        "action=Key",
        *QUICK_OPTIONS,
    )
    assert {row["success"] for row in parse_rows(outcome.out)} == {1}
    assert "Agent, by clone" in outcome.err
