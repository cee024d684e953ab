"""The default install has no PyTorch. Each script runs in a process in which it cannot be imported."""

from pathlib import Path

from helpers import run_python

HIDE_TORCH = """
import sys
from importlib.machinery import PathFinder

class FinderWithoutTorch(PathFinder):
    @classmethod
    def find_spec(cls, name, *arguments):
        return None if name in ("torch", "transformers") else super().find_spec(name, *arguments)

sys.meta_path[sys.meta_path.index(PathFinder)] = FinderWithoutTorch
import groundling
from groundling import worlds
"""


def test_row_jobs_fit_and_save(tmp_path):
    script = """
from groundling.worlds.household.demonstrations import episodes
groundling.Segmenter().fit(episodes(12)).save(sys.argv[1])
print(groundling.load(sys.argv[1]).learned)
follower = groundling.Follower().fit(worlds.experience("rover", 300))
print(follower.chosen, "groundling[torch]" in follower.notes[1])
"""
    assert run_python(HIDE_TORCH + script, tmp_path).split() == ["12", "rules", "True"]


def test_features_that_need_torch_name_the_extra():
    script = """
from groundling.cli.main import main
from groundling.worlds import shapes
for call in (
    lambda: groundling.Agent,
    lambda: groundling.Follower(method="neural").fit(worlds.experience("rover", 50)),
    lambda: groundling.load(sys.argv[1] + "/follow-neural-fields-1"),
    lambda: groundling.load(sys.argv[1] + "/follow-neural-fields-3"),
    lambda: groundling.Explainer(network="a/b", layer="1").fit([shapes.scenes(1)[0].picture]),
    lambda: groundling.using(device="cuda").__enter__(),
):
    try:
        call()
    except groundling.InputError as error:
        print(error)
sys.argv[1:], sys.stderr = ["act", "groundling/Errands-v0"], sys.stdout
try:
    main()
except SystemExit as stop:
    assert stop.code == 2
"""
    lines = run_python(HIDE_TORCH + script, Path(__file__).parent / "models").splitlines()
    assert len(lines) == 7 and all("pip install 'groundling[torch]'" in line for line in lines)
