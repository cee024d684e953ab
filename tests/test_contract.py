"""What every job promises. A new job adds one entry to CASES, or to UNIT_JOBS if it studies a network."""

import json
import shutil
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from random import Random
from statistics import fmean

import pandas as pd
import pytest
from helpers import PREDICT_SCRIPT, UNIT_JOBS, check_missing_tensor, drop_columns, make_episodes, run_python

import groundling
from groundling import InputError, worlds
from groundling.core import model_store
from groundling.jobs import JOB_CLASS_NAMES
from groundling.worlds import rooms, signals, strings


@dataclass
class Case:
    name: str
    unlabeled_rows: list
    labeled_rows: list
    test_rows: list
    answers: tuple  # the columns that the job fills in
    shuffle: Callable  # breaks the tie between the words and the answers
    min_accuracy: float  # the minimum accuracy on the planted answer
    max_shuffled_accuracy: float  # the maximum accuracy on shuffled data
    settings: tuple = ()
    hidden: tuple = ()  # other columns that a question lacks
    deadline_drops_rows: bool = True  # whether a deadline drops rows, or shortens training on all of them
    shuffle_count: int = 1  # of shuffles whose scores are averaged

    def create_job(self, **settings):
        return getattr(groundling, JOB_CLASS_NAMES[self.name])(**dict(self.settings), **settings)

    @property
    def questions(self):
        return drop_columns(self.test_rows, *self.answers, *self.hidden)


def make_shuffler(column):
    def shuffle(rows, seed=0):
        values = Random(seed).sample([row[column] for row in rows], len(rows))
        return [row | {column: value} for row, value in zip(rows, values, strict=True)]

    return shuffle


def shuffle_spans(rows, seed=0):
    texts = [text for row in rows for *_, text in row["spans"]]
    texts = iter(Random(seed).sample(texts, len(texts)))
    return [row | {"spans": [[start, end, next(texts)] for start, end, _ in row["spans"]]} for row in rows]


def make_command_rows(count, seed):
    rows = worlds.commands("records", count, seed, language=1)
    return [row | {"speaker": "ab"[index % 2]} for index, row in enumerate(rows)]


def make_string_tasks(count, seed):
    rng = Random(seed)
    formatters = {"shout": "{0}!".format, "sign": "{0[0]}. {1}".format, "swap": "{1}, {0}".format}
    rows = []
    for name in ([*formatters] * count)[:count]:
        words = [word.title() for word in strings.generate_pseudowords(rng, 2)]
        rows.append({"task": name, "input": " ".join(words), "output": formatters[name](*words)})
    return rows


def make_intent_rows(count, seed):
    rng, rows = Random(seed), []
    for _ in range(count):
        first, second = rng.sample(["cup", "box", "tray"], 2)
        [recipient], verb = strings.generate_pseudowords(rng, 1), rng.choice(["put", "set", "please place"])
        rows.append(
            {"text": f"{verb} the {first} on the {second} for {recipient}", "label": f"{first}>{second}"}
        )
    return rows


def make_message_rows(count, seed):
    """A random `place` makes every row distinct."""
    rows, rng = [], Random(seed)
    for row in signals.messages(count, seed, babble=0):
        toy = row["situation"] | {"place": rng.random()}
        rows.append(row | {"situation": toy, "text": f"the {toy['colour']} {toy['shape']}"})
    return rows


def make_score_rows(count, seed):
    """The scores say nothing, and the context settles the label."""
    rng, rows = Random(seed), []
    for _ in range(count):
        label = rng.choice(["bed", "sofa", "sink"])
        scores = {name: rng.uniform(0.3, 0.33) for name in ("bed", "sofa", "sink")}
        room = next(room for room, labels in rooms.ROOMS.items() if label in labels)
        rows.append({"scores": scores, "context": room, "label": label})
    return rows


CASES = [
    Case(
        "rescore",
        drop_columns(make_score_rows(80, 2), "label"),
        make_score_rows(100, 0),
        make_score_rows(64, 1),
        ("label",),
        make_shuffler("label"),
        min_accuracy=0.95,
        max_shuffled_accuracy=0.45,
        settings=(("method", "counts"),),
        deadline_drops_rows=False,
    ),
    Case(
        "translate",
        drop_columns(make_message_rows(100, 2), "text"),
        make_message_rows(100, 0),
        make_message_rows(64, 1),
        ("text",),
        make_shuffler("text"),
        min_accuracy=0.85,
        max_shuffled_accuracy=0,
        hidden=("situation",),
        deadline_drops_rows=False,
    ),
    Case(
        "match",
        [],
        make_intent_rows(100, 0),
        make_intent_rows(64, 1),
        ("label",),
        make_shuffler("label"),
        min_accuracy=0.95,
        max_shuffled_accuracy=0.3,
        settings=(("encoder", "words"),),
    ),
    Case(
        "synthesize",
        [],
        make_string_tasks(24, 0),
        make_string_tasks(64, 1),
        ("output",),
        make_shuffler("output"),
        min_accuracy=1,
        max_shuffled_accuracy=0,
    ),
    Case(
        "follow",
        list(worlds.experience("records", 300)),
        make_command_rows(160, 0),
        make_command_rows(64, 1),
        ("after",),
        make_shuffler("text"),
        min_accuracy=0.8,
        max_shuffled_accuracy=0.25,
    ),
    Case(
        "segment",
        drop_columns(make_episodes(80), "spans"),
        make_episodes(40, seed=1),
        make_episodes(64, seed=2),
        ("spans",),
        shuffle_spans,
        min_accuracy=0.95,
        max_shuffled_accuracy=0.45,
        shuffle_count=6,  # in one shuffle, two of the four skills often get their own names by chance
    ),
]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: case.name)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def job(case):
    return case.create_job().fit(case.unlabeled_rows + case.labeled_rows)


def test_every_job_has_a_case():
    assert {case.name for case in CASES} | {*UNIT_JOBS, "act"} == set(JOB_CLASS_NAMES)


def test_learns_a_planted_answer(case, job):
    report = job.evaluate(case.test_rows)
    assert report["accuracy"] >= case.min_accuracy
    assert report["accuracy"] > report["baseline"]


def test_finds_nothing_in_shuffled_data(case):
    shuffles = (case.shuffle(case.labeled_rows, seed) for seed in range(case.shuffle_count))
    reports = [
        case.create_job().fit(case.unlabeled_rows + rows).evaluate(case.test_rows) for rows in shuffles
    ]
    assert fmean(report["accuracy"] for report in reports) <= case.max_shuffled_accuracy
    assert fmean(report["confidence"] for report in reports) <= case.max_shuffled_accuracy + 0.1


def test_refit_with_the_same_seed_is_deterministic(case, job):
    refitted_job = case.create_job().fit(case.shuffle(case.labeled_rows[:20]))
    assert refitted_job.fit(iter(case.unlabeled_rows + case.labeled_rows)).predict(
        case.questions
    ) == job.predict(case.questions)


@pytest.mark.parametrize("size", [1, 7, 64])
def test_batch_size_changes_nothing(case, job, size):
    rows = case.questions
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    assert [row for batch in batches for row in job.predict(batch)] == job.predict(rows)


def test_worker_count_changes_nothing(case):
    rows = case.unlabeled_rows[:50] + case.labeled_rows[:40]
    first, second = (case.create_job(workers=workers).cross_validate(rows, 2).metrics for workers in (1, 2))
    assert first == second


def test_predict_and_evaluate_never_learn(case, job, tmp_path):
    job.save(tmp_path / "before")
    job.predict(case.questions)
    job.evaluate(case.test_rows)
    job.report(case.questions)
    job.save(tmp_path / "after")
    assert model_store.read_manifest(tmp_path / "before") == model_store.read_manifest(tmp_path / "after")


def test_rows_come_back_in_order_and_unchanged(case, job):
    rows = [
        row | {"id": f"00{index}"} for index, row in enumerate(case.labeled_rows[:3] + case.questions[:3])
    ]
    original_rows = deepcopy(rows)
    filled = job.predict(rows)
    assert rows == original_rows
    assert [row["filled"] for row in filled] == [False] * 3 + [True] * 3
    assert all(row | original == row for row, original in zip(filled, original_rows, strict=True))
    assert all(0 <= row["confidence"] <= 1 for row in filled[3:])


def test_a_filled_row_is_never_learned_from(case, job):
    filled, unlabeled_job = (
        case.create_job().fit(rows) for rows in (job.predict(case.questions), case.questions)
    )
    assert filled.learned == unlabeled_job.learned
    assert filled.predict(case.questions) == unlabeled_job.predict(case.questions)


def test_data_frame_and_dicts_give_equal_predictions(case, job):
    columns = [*case.answers, "confidence"]
    from_frame, from_dicts = job.predict(pd.DataFrame(case.questions)), job.predict(case.questions)
    assert [[row[c] for c in columns] for row in from_frame] == [
        [row[c] for c in columns] for row in from_dicts
    ]


def test_input_column_with_an_output_name_is_refused(case, job):
    with pytest.raises(InputError, match="row 1: your column 'confidence' clashes"):
        job.predict([case.questions[0] | {"confidence": "high"}])


def test_invalid_rows_leave_the_job_unchanged(case, job):
    copy = deepcopy(job)
    for learn in (copy.fit, copy.teach):
        with pytest.raises(InputError, match="row 6"):
            learn([*case.test_rows[:5], {"unrelated": 1}])
    assert copy.predict(case.questions) == job.predict(case.questions)


def test_test_rows_seen_in_training_are_counted(case, job):
    assert job.evaluate(case.labeled_rows[:5] + case.test_rows[:5])["seen_in_training"] == 5


def test_minutes_bound_the_work_and_keep_what_was_learned(case):
    limited_job = case.create_job(minutes=1e-9).fit(case.unlabeled_rows + case.labeled_rows)
    assert len(limited_job.predict(case.questions)) == len(case.questions)
    assert limited_job.learned > 0
    assert (limited_job.learned < len(case.unlabeled_rows + case.labeled_rows)) == case.deadline_drops_rows


def test_a_moved_model_predicts_the_same_in_a_new_process(case, job, tmp_path):
    job.save(tmp_path / "saved")
    shutil.move(tmp_path / "saved", tmp_path / "moved")
    groundling.write(case.questions, tmp_path / "rows.jsonl")
    printed = run_python(PREDICT_SCRIPT, tmp_path / "moved", tmp_path / "rows.jsonl", PYTHONHASHSEED="7")
    assert json.loads(printed) == [job.predict(case.questions)]
    assert {path.suffix for path in (tmp_path / "moved").iterdir()} == {".json", ".safetensors"}


def test_teach_after_reload_equals_uninterrupted_teach(case, tmp_path):
    start = case.create_job().fit(case.unlabeled_rows[:40])
    more = case.labeled_rows[:10], case.unlabeled_rows[40:80] + case.labeled_rows[10:20]
    deepcopy(start).teach(more[0]).save(tmp_path / "model")
    resumed = groundling.load(tmp_path / "model").teach(more[1])
    assert resumed.predict(case.questions) == start.teach(more[0] + more[1]).predict(case.questions)


def test_a_missing_tensor_is_an_error(job, tmp_path):
    check_missing_tensor(job, tmp_path)


def test_a_model_holds_no_unused_column(case, tmp_path):
    case.create_job().fit([row | {"note": "top secret"} for row in case.labeled_rows[:8]]).save(tmp_path)
    assert not any(b"top secret" in path.read_bytes() for path in tmp_path.iterdir())
