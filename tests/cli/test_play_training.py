"""The model of `groundling play` equals the one that its printed command trains from the session file."""

import errno
import json
import time
from pathlib import Path
from random import Random

import pytest
from helpers import drop_columns, make_episodes

import groundling
from groundling import InputError, worlds
from groundling.cli.options import InputOptions, PlayOptions
from groundling.cli.play import command, session_file
from groundling.cli.play.command import open_session

SESSION_PATH = Path("log.commands.jsonl")


def teach_row(controller, row):
    controller.add_example(
        json.dumps(row["before"]), row["text"], row.get("speaker", ""), json.dumps(row["after"])
    )


def get_page_predictions(controller, queries):
    rankings = (
        controller.predict_outcomes(json.dumps(query["before"]), query["text"], query.get("speaker", ""))
        for query in queries
    )
    return [(json.loads(best["state"]), best["rule"], best["confidence"]) for best, *_ in rankings]


def get_command_predictions(cli, session, queries):
    outcome = cli(*session.training_command)
    assert outcome.status == 0, outcome.err
    rows = groundling.load(session.training_command[-1]).predict(drop_columns(queries, "after"))
    return [(row["after"], row["rule"], row["confidence"]) for row in rows]


def run_teaching_session(controller, rows, rng):
    """Teach `rows`, with some wrong first selections, late corrections and undos."""
    for count, row in enumerate(rows, 1):
        if rng.random() < 0.3:
            teach_row(controller, row | {"after": row["before"]})
        teach_row(controller, row)
        if rng.random() < 0.2:
            previous_row = rng.choice(rows[:count])
            teach_row(controller, previous_row | {"after": previous_row["before"]})
        if rng.random() < 0.2:
            controller.undo_example(controller.get_progress()["revision"])


def generate_commands(world, count, seed, speakers=("",)):
    rows = worlds.commands(world, count, seed)
    return [row | {"speaker": speakers[index % len(speakers)]} for index, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("world", "seed", "experience_count", "command_count", "speakers"),
    [
        ("blocks", 0, 300, 0, [""]),
        ("blocks", 1, 0, 5, [""]),
        ("records", 2, 40, 9, ["ann", "ann", "bob"]),
        ("strings", 3, 10, 0, [""]),
        ("tiles", 4, 60, 4, ["ann", ""]),
    ],
)
def test_teach_page_predictions_match_the_command_and_a_restart(
    cli, world, seed, experience_count, command_count, speakers
):
    rows = generate_commands(world, command_count + 30, seed, speakers)
    groundling.write([*rows[:command_count], *worlds.experience(world, experience_count, seed)], "log.csv")
    arguments = [Path("log.csv")], PlayOptions(seed=seed), InputOptions()
    session, queries = open_session(*arguments), rows[-20:]
    run_teaching_session(session.controller, rows[command_count:-18], Random(seed))
    expected = get_page_predictions(session.controller, queries)
    assert get_command_predictions(cli, session, queries) == expected
    assert get_page_predictions(open_session(*arguments).controller, queries) == expected
    example_keys = [
        (json.dumps(row["before"]), row["text"], row.get("speaker")) for row in groundling.read(SESSION_PATH)
    ]
    assert len(example_keys) == len({*example_keys})


@pytest.mark.parametrize("source", ["world", "model", "renamed column"])
def test_training_command_includes_the_play_options(cli, monkeypatch, source):
    monkeypatch.setattr(command, "TRANSITION_COUNT", 100)
    rows = generate_commands("records", 30, 0)
    groundling.write(
        [{"order" if key == "text" else key: row[key] for key in row} for row in rows[:5]], "log.csv"
    )
    groundling.Follower(seed=5).fit(worlds.experience("records", 50)).save("start")
    session = open_session(
        *{
            "world": ([], PlayOptions(world="records", seed=2), InputOptions()),
            "model": ([Path("log.csv")], PlayOptions(model=Path("start")), InputOptions()),
            "renamed column": ([Path("log.csv")], PlayOptions(), InputOptions(column=("text=order",))),
        }[source]
    )
    run_teaching_session(session.controller, rows[5:15], Random(0))
    assert get_command_predictions(cli, session, rows) == get_page_predictions(session.controller, rows)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_data_encoding_does_not_apply_to_the_session_file(cli, encoding):
    rows = [row | {"text": f"déjà {row['text']}"} for row in generate_commands("strings", 12, 0)]
    groundling.write(rows[:4], "utf8.csv")
    Path("log.csv").write_bytes(Path("utf8.csv").read_text("utf-8-sig").encode(encoding))
    session = open_session([Path("log.csv")], PlayOptions(), InputOptions(encoding=encoding))
    run_teaching_session(session.controller, rows[4:10], Random(0))
    assert get_command_predictions(cli, session, rows) == get_page_predictions(session.controller, rows)


def test_legacy_session_file_loads_and_matches_the_command(cli):
    rows = [*worlds.commands("blocks", 30)]
    groundling.write(worlds.experience("blocks", 50), "log.jsonl")
    groundling.write(rows[:8], SESSION_PATH)
    session = open_session([Path("log.jsonl")], PlayOptions(), InputOptions())
    controller = session.controller
    assert controller.get_progress()["example_count"] == 8 and [*groundling.read(SESSION_PATH)] == rows[:8]
    for edit in (
        lambda: controller.undo_example(0),
        lambda: teach_row(controller, rows[8]),
        lambda: teach_row(controller, rows[2] | {"after": [[]]}),
    ):
        edit()
        assert get_command_predictions(cli, session, rows) == get_page_predictions(controller, rows)
    assert controller.get_progress()["example_count"] == 8
    with pytest.raises(InputError, match="another tab"):
        controller.undo_example(0)


def test_disk_full_error_leaves_predictions_unchanged(working_directory, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    rows = [*worlds.commands("blocks", 10)]
    groundling.write(worlds.experience("blocks", 50), "log.jsonl")
    controller = open_session([Path("log.jsonl")], PlayOptions(), InputOptions()).controller
    teach_row(controller, rows[0])
    expected = get_page_predictions(controller, rows), controller.get_progress()
    monkeypatch.setattr(session_file, "write", raise_disk_full)
    for row in (rows[1], rows[0] | {"after": [[]]}):
        with pytest.raises(OSError, match="No space"):
            teach_row(controller, row)
    assert (get_page_predictions(controller, rows), controller.get_progress()) == expected


def get_page_spans(controller):
    while (overview := controller.get_overview(0))["is_training"]:
        time.sleep(0.02)
    assert not overview["training_error"]
    return [[list(span[:4]) for span in episode["spans"]] for episode in overview["episodes"]]


@pytest.mark.parametrize(("seed", "features"), [(0, ()), (1, ("steps.0,steps.1",)), (2, ())])
def test_annotate_page_spans_match_the_command_and_a_restart(cli, seed, features):
    episodes = make_episodes(8, seed, noise=0.5)
    groundling.write(episodes[:seed] + drop_columns(episodes[seed:], "spans"), "arm.jsonl")
    groundling.write([{"episode": f"{seed}-7", "text": "reach", "start": 0, "end": 9}], "labels.csv")
    options = PlayOptions(seed=seed, features=features, annotations=Path("labels.csv"))
    session = open_session([Path("arm.jsonl")], options, InputOptions())
    for index, span_count in [(3, 5), (1, 2), (5, 3), (3, 4)]:
        current = session.controller.get_episode(index)["user_spans"]
        session.controller.replace_spans(
            episodes[index]["episode"], episodes[index]["spans"][:span_count], [current]
        )
    expected = get_page_spans(session.controller)
    rows = map(json.loads, cli(*session.training_command).out.splitlines())
    assert expected == [
        [[*span, confidence] for span, confidence in zip(row["spans"], row["span_confidence"], strict=True)]
        for row in rows
    ]
    assert get_page_spans(open_session([Path("arm.jsonl")], options, InputOptions()).controller) == expected
    with pytest.raises(InputError, match="another tab"):
        session.controller.replace_spans(episodes[3]["episode"], [], [current])
