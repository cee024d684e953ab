"""Training resumes only from a checkpoint of the same code, data and settings."""

import os
import sys
import threading
from functools import partial

import numpy as np
import pytest
from helpers import run_python
from toy_envs import Doors, Levers

from groundling import Agent
from groundling.act.training.fingerprints import compute_fingerprint
from groundling.nn import checkpoint

# Each constant has an effect only after more steps than `profile_env` takes.
FILES = {
    "my_rules.py": """
LATE_SCALE = 1
def get_reward_scale(step_count): return LATE_SCALE if step_count > 500 else 1
""",
    "my_world.py": """
import functools, toy_envs
class World(toy_envs.Doors):
    COLORS = {"red", "green", "blue"}
    def __init__(self, table=None): super().__init__()
    @functools.cache
    def get_limit(self): return 700
    def step(self, action):
        import my_rules
        is_rewarded = self.total_steps < self.get_limit()
        self.reward_scale = my_rules.get_reward_scale(self.total_steps) * is_rewarded
        return super().step(action)
def teacher(env, observation): return env.door + 1 if env.total_steps < 900 else 1
""",
    "levels.txt": "1",
}


@pytest.fixture
def train_and_check_resumed(monkeypatch):
    """Return a function that trains, keeps the checkpoint as a kill would, and returns whether it resumed."""
    monkeypatch.setattr(checkpoint, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoint.Checkpoint, "discard", lambda self: None)

    def train_agent(*arguments, settings=None, **sources):
        agent = Agent(steps=1, environments=2, workers=1, **settings or {}).fit(*arguments, **sources)
        return agent._history.resumed_at > 0

    return train_agent


@pytest.fixture
def write_files(working_directory, monkeypatch):
    monkeypatch.syspath_prepend(working_directory)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_modules(files):
        for name, text in files.items():
            (working_directory / name).write_text(text)
        for name in ("my_world", "my_rules"):
            sys.modules.pop(name, None)

    write_modules(FILES)
    yield write_modules
    write_modules({})


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [
        ("my_world.py", "class World", "# a comment\nclass World", True),
        ("my_world.py", "700", "701", False),
        ("my_world.py", "900", "901", False),
        ("my_rules.py", "500", "501", False),
        ("my_rules.py", "SCALE = 1", "SCALE = 2", False),
        ("levels.txt", "1", "12", False),
    ],
)
def test_changed_code_or_files_invalidate_the_checkpoint(
    name, old, new, expected, train_and_check_resumed, write_files
):
    train = partial(
        train_and_check_resumed, "my_world:World", {"table": "levels.txt"}, teacher="my_world:teacher"
    )
    assert not train()
    write_files({name: FILES[name].replace(old, new)})
    assert train() == expected


def test_checkpoint_key_covers_every_element_of_an_array_argument(train_and_check_resumed, write_files):
    tables = np.zeros((3, 5000))
    tables[2, 2500] = 1  # the array's repr omits it
    assert [train_and_check_resumed("my_world:World", {"table": table}) for table in tables] == [
        False,
        True,
        False,
    ]


def test_checkpoint_key_covers_closure_and_instance_state(train_and_check_resumed):
    def create_maker(limit):
        return lambda: Doors(failure_mode="nan", fail_after=limit)

    for create_target in (create_maker, lambda limit: Doors(failure_mode="nan", fail_after=limit)):
        assert [train_and_check_resumed(create_target(limit)) for limit in (900, 900, 901)] == [
            False,
            True,
            False,
        ]


def test_checkpoint_key_covers_demonstration_observations(train_and_check_resumed):
    step = {"episode": 1, "mission": "go", "action": 1}
    assert [train_and_check_resumed(Doors, demos=[step | {"noise": [0, x]}]) for x in (0, 0, 1)] == [
        False,
        True,
        False,
    ]


def test_checkpoint_key_covers_triples_and_code_type(train_and_check_resumed):
    def train_on_triples(text, code="one-hot"):
        rows = [{"before": [0, 0, 0], "after": [1, 0, 0], "text": sentence} for sentence in ("a", text)]
        return train_and_check_resumed(
            Levers, triples=rows, settings={"method": "talar", "encoder": "words", "code": code}
        )

    assert [
        train_on_triples("b"),
        train_on_triples("b"),
        train_on_triples("c"),
        train_on_triples("b", "frozen"),
    ] == [False, True, False, False]


def test_unpicklable_object_gets_a_unique_fingerprint():
    lock = threading.Lock()
    assert compute_fingerprint(lock) != compute_fingerprint(lock)


SCRIPT = """
import dataclasses, enum, logging, typing
import gymnasium, my_world, groundling
from groundling.nn import checkpoint
class Mode(enum.Enum):
    EASY = 1
class Size(typing.NamedTuple):
    width: int = 3
@dataclasses.dataclass
class Config:
    mode: Mode = Mode.EASY
    names: list[str] = dataclasses.field(default_factory=list)
LOGGER = logging.getLogger("user")
class UserWrapper(gymnasium.Wrapper[dict, int, dict, int]):
    def __init__(self):
        super().__init__(my_world.World([Config(), Size(), LOGGER]))
checkpoint.CHECKPOINT_INTERVAL_SECONDS = 0
checkpoint.Checkpoint.discard = lambda self: None
for env in (UserWrapper, "groundling/Errands-v0"):
    print(groundling.Agent(steps=1, environments=2, workers=1).fit(env)._history.resumed_at)
"""


def test_the_same_run_resumes_in_another_process(write_files):
    path = os.pathsep.join(sys.path)  # it has my_world and toy_envs
    outputs = [run_python(SCRIPT, PYTHONPATH=path, PYTHONHASHSEED=seed).split() for seed in ("1", "2")]
    assert outputs == [["0", "0"], ["32", "32"]]
