import gc
import os
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

from groundling.cli.main import main

# Tests run side by side, so more threads would only starve one another.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
gc.set_threshold(100_000)  # as the command line does
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"  # a stalled download must fail within a test run
settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Change to an empty directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def cli(working_directory, monkeypatch, capsys):
    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["groundling", *map(str, arguments)])
        try:
            main()
        except SystemExit as stop:
            return CommandResult(stop.code, *capsys.readouterr())
        return CommandResult(0, *capsys.readouterr())

    return run_command


@pytest.fixture
def public_data():
    def require_dataset(name):
        if not Path(os.environ.get("GROUNDLING_DATA", "nowhere"), name).is_dir():
            pytest.skip(f"there is no copy of {name} in $GROUNDLING_DATA")

    return require_dataset


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GROUNDLING_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
