"""Only an identical training run resumes from a checkpoint."""

import pytest
import torch

from groundling.data import checkpoints
from groundling.nn import checkpoint
from groundling.runtime.progress import Deadline

EXAMPLES = torch.arange(6.0)


@pytest.fixture(autouse=True)
def save_every_step(tmp_path, monkeypatch):
    monkeypatch.setenv("GROUNDLING_CACHE", str(tmp_path))
    monkeypatch.setattr(checkpoint, "CHECKPOINT_INTERVAL_SECONDS", 0)


def run_until_killed(examples=(EXAMPLES,), seed=0, initial_weight=0.0, step_count=10, **options):
    """Abandon a run during its third step, and return the index of its first."""
    optimizer = torch.optim.SGD([torch.full((2,), initial_weight, requires_grad=True)], **options)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        steps = checkpoint.iter_resumable_steps(optimizer, examples, step_count, Deadline(), "Steps")
        first_step, _, _ = next(steps), next(steps), next(steps)
        return first_step


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"initial_weight": 1.0},
        {"step_count": 11},
        {"lr": 0.5},
        {"weight_decay": 0.1},
        {"examples": [EXAMPLES.reshape(2, 3)]},
        {"examples": [EXAMPLES[:2], EXAMPLES[2:]]},
        {"examples": [EXAMPLES.view(torch.int32)]},
    ],
)
def test_changed_run_starts_afresh(change):
    assert [run_until_killed(), run_until_killed(**change), run_until_killed()] == [0, 0, 2]


def test_changed_source_starts_afresh(monkeypatch):
    run_until_killed()
    monkeypatch.setattr(checkpoints, "_hash_package_source", lambda: "another-release")
    assert run_until_killed() == 0


def test_truncated_checkpoint_is_ignored(tmp_path):
    run_until_killed()
    [path] = (tmp_path / "training").iterdir()
    path.write_bytes(path.read_bytes()[:100])
    assert run_until_killed() == 0
