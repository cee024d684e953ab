"""Training on a user-defined domain."""

import json
import shutil

import lists_domain
import pytest
from helpers import drop_columns
from lists_domain import build_task, build_tasks, lists

import groundling
from groundling import Domain, InputError, Synthesizer
from groundling.data.caches import create_cache_directory
from groundling.synthesize.learning import wake_sleep
from groundling.synthesize.search import solver
from groundling.synthesize.search.search_prior import COMPONENTS

DOMAIN_REFERENCE = "lists_domain:lists"


@pytest.fixture(scope="module")
def trained_synthesizer():
    return Synthesizer(domain=DOMAIN_REFERENCE, effort=0.5, workers=1).fit(build_tasks())


def test_fit_solves_tasks_and_learns_named_library(trained_synthesizer):
    assert trained_synthesizer.report()["unsolved"] == 0
    assert any(
        "over" in name and "keep(" in definition for name, definition in trained_synthesizer.library.items()
    )
    page = trained_synthesizer.report().html()
    assert 'class="graph"' in page
    assert "Tasks solved while learning" in page


def test_new_tasks_are_solved_with_or_without_descriptions(trained_synthesizer):
    new_tasks = [
        build_task(("over", "three"), ("scale", "five")),
        build_task(("over", "five"), ("add", "three")),
    ]
    for rows in (new_tasks, drop_columns(new_tasks, "text", "task")):
        report = trained_synthesizer.evaluate(rows)
        assert (report["solved"], report["accuracy"], report["seen_in_training"]) == (1, 1, 0)


def test_description_selects_among_consistent_programs(trained_synthesizer):
    rows = [{"text": text, "examples": [[[2], [4]]], "inputs": [[7]]} for text in ("add two", "scale two")]
    assert [row["outputs"] for row in trained_synthesizer.predict(rows)] == [[[9]], [[14]]]


def test_loaded_model_does_not_import_domain_until_it_is_set(trained_synthesizer, cli, working_directory):
    trained_synthesizer.save("model")
    rows = [build_task(("add", "five"), ("over", "five")) | {"inputs": [[0, 1]]}]
    groundling.write(rows, "new.jsonl")
    assert "pass --domain again" in cli("synthesize", "new.jsonl", "--model", "model").err
    assert "library_entries" in cli("inspect", "model").out
    assert (
        json.loads(cli("synthesize", "new.jsonl", "--model", "model", "--domain", DOMAIN_REFERENCE).out)
        == trained_synthesizer.predict(rows)[0]
    )
    loaded = groundling.load("model")
    loaded.domain = Domain([lists_domain.backwards], input=list[int], output=list[int])
    with pytest.raises(InputError, match="which the domain lacks"):
        loaded.predict(rows)


def test_workers_import_domain_from_working_directory_and_match_serial_result(working_directory, monkeypatch):
    shutil.copy(lists_domain.__file__, "my_lists.py")
    monkeypatch.setattr(solver, "MIN_PARALLEL_BUDGET", 0)
    serial, parallel = (
        Synthesizer(domain="my_lists:lists", effort=0.2, workers=count).fit(build_tasks()[:4])
        for count in (1, 2)
    )
    assert serial.predict(build_tasks()[:4]) == parallel.predict(build_tasks()[:4])


def test_interrupted_fit_resumes_from_checkpoint(monkeypatch):
    uninterrupted = Synthesizer(domain=lists, effort=0.2, workers=1).fit(build_tasks()[:5])
    run_wake_phase = wake_sleep.WakeSleepLoop._run_wake_phase
    rounds = []

    def interrupt_second_round(self, state, *arguments):
        rounds.append(len(state.history))
        if rounds == [0, 1]:
            raise KeyboardInterrupt
        run_wake_phase(self, state, *arguments)

    monkeypatch.setattr(wake_sleep, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(wake_sleep.WakeSleepLoop, "_run_wake_phase", interrupt_second_round)
    with pytest.raises(KeyboardInterrupt):
        Synthesizer(domain=lists, effort=0.2, workers=1).fit(build_tasks()[:5])
    resumed = Synthesizer(domain=lists, effort=0.2, workers=1).fit(build_tasks()[:5])
    assert rounds[:3] == [0, 1, 1]
    assert resumed.predict(build_tasks()[:5]) == uninterrupted.predict(build_tasks()[:5])
    assert not [*create_cache_directory("training").glob("*.json")]


def test_laps_method_trains_and_saves_recognition_model(monkeypatch, tmp_path):
    monkeypatch.setattr(wake_sleep, "MIN_RECOGNITION_TASKS", 3)
    synthesizer = Synthesizer(domain=lists, method="laps", effort=0.1, workers=1).fit(build_tasks()[:6])
    search_prior = synthesizer._search_prior
    add_task, _, _, scale_task, *_ = (record.task for record in synthesizer._state.records)
    plus_id = next(
        index
        for index, symbol in enumerate(search_prior.grammar.symbols)
        if "plus" in repr(search_prior.library.expanded_bodies.get(symbol)) or symbol.name == "plus"
    )
    logit_offsets = [
        search_prior.recognition.predict_logit_offsets(
            task, search_prior.vocabulary.encode_words(task.words)
        )[:, plus_id].mean()
        for task in (add_task, scale_task)
    ]
    assert synthesizer.report()["unsolved"] == 0
    assert logit_offsets[0] > logit_offsets[1]
    synthesizer.save(tmp_path)
    loaded, rows = groundling.load(tmp_path), [build_task(("add", "two"), count=3)]
    loaded.domain = lists
    assert loaded.predict(rows) == synthesizer.predict(rows)


def test_every_component_can_be_disabled():
    synthesizer = Synthesizer(domain=lists, without=COMPONENTS, effort=0.3, workers=1)
    without_descriptions = synthesizer.fit(drop_columns(build_tasks()[:4], "text")).predict(build_tasks()[:4])
    assert [row["program"] for row in synthesizer.fit(build_tasks()[:4]).predict(build_tasks()[:4])] == [
        row["program"] for row in without_descriptions
    ]
    assert not synthesizer.library
    assert not len(synthesizer._search_prior.templates.programs)
    with pytest.raises(InputError, match="did you mean 'library'"):
        Synthesizer(without="libary")
