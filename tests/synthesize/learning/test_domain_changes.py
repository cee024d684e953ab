"""Programs that were found under one domain or setting are not reused under another."""

import runpy
import sys
from types import ModuleType

import pytest

import groundling
from groundling import Domain, InputError, Synthesizer
from groundling.synthesize import synthesizer
from groundling.synthesize.learning import wake_sleep
from groundling.synthesize.learning.domain_changes import hash_domain

TASK = {"task": "triple", "examples": [[1, 3], [2, 6], [5, 15]], "inputs": [7]}


def build_domain(first_factor, second_factor):
    def first(number: int) -> int:
        return first_factor * number

    def second(number: int) -> int:
        return second_factor * number

    return Domain([first, second], input=int, output=int)


def build_synthesizer(*factors):
    return Synthesizer(domain=build_domain(*factors), effort=0.05, workers=1)


def test_new_domain_searches_again():
    job = build_synthesizer(3, 5)
    assert job.predict([TASK])[0]["program"] == "first(input)"
    job.domain = build_domain(5, 3)
    assert job.predict([TASK])[0]["program"] == "second(input)"


def test_loaded_model_rejects_domain_whose_function_changed(tmp_path):
    build_synthesizer(3, 5).fit([TASK]).save(tmp_path)
    job, row = groundling.load(tmp_path), {"task": "triple", "inputs": [7]}
    job.domain = build_domain(3, 5)
    assert job.predict([row])[0]["outputs"] == [21]
    job.domain = build_domain(5, 3)
    with pytest.raises(InputError, match="'triple' no longer reproduces its examples"):
        job.predict([row])


def test_checkpoint_is_dropped_if_its_programs_no_longer_fit(tmp_path, monkeypatch):
    monkeypatch.setenv("GROUNDLING_CACHE", str(tmp_path))
    monkeypatch.setattr(wake_sleep, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(wake_sleep.CheckpointFile, "delete", lambda _: None)
    build_synthesizer(3, 5).fit([TASK])
    assert any((tmp_path / "training").iterdir())
    assert build_synthesizer(5, 3).fit([TASK]).predict([TASK])[0]["outputs"] == [21]


def test_domain_digest_covers_its_module(tmp_path, monkeypatch):
    digests = set()
    for index, factor in enumerate([2, 2, 3]):
        path = tmp_path / f"domain_{index}.py"
        path.write_text(f"FACTOR = {factor}\ndef scale(number: int) -> int: return FACTOR * number\n")
        module = ModuleType("user_domain")
        vars(module).update(runpy.run_path(str(path), run_name=module.__name__))
        monkeypatch.setitem(sys.modules, module.__name__, module)
        digests.add(hash_domain(Domain([module.scale], input=int, output=int)))
    assert len(digests) == 2


def test_task_skipped_at_deadline_is_searched_on_next_call(monkeypatch):
    job = build_synthesizer(3, 5)
    with monkeypatch.context() as patch:
        patch.setattr(synthesizer, "solve_tasks", lambda *_: [None])
        assert not job.predict([TASK])[0].get("program")
    assert job.predict([TASK])[0]["outputs"] == [21]
