"""`groundling demo`: each job on generated data, with no download."""

from pathlib import Path
from string import ascii_uppercase
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

import groundling
from groundling import worlds
from groundling.data.safe_writes import check_output
from groundling.data.schema import Row
from groundling.errors import create_unknown_name_error
from groundling.reporting.report import Report
from groundling.worlds import arms, rooms, shapes, signals

_BLOCK_STYLES = {
    "blue": "white on blue",
    "brown": "white on orange4",
    "red": "white on red",
    "orange": "black on orange1",
}
_TRANSITION_COUNT = 2000
_COMMAND_COUNT = 80
_TEST_COUNT = 200
_DISPLAY_COUNT = 5
_LANGUAGE_SEED = 1
_EPISODE_COUNT = 60
_TIMELINE_WIDTH = 70
_IMAGE_COUNT = 200
_TRAINING_STEPS = 50_000
_MESSAGE_COUNT = 400
_TEXT_COUNT = 400
_SKILL_COLORS = (117, 215, 114, 211, 183, 180, 229, 250, 80, 174)


def _render_wall(wall: list[list[str]]) -> Text:
    drawing = Text()
    for height in reversed(range(max(map(len, wall)))):
        for stack in wall:
            block = stack[height] if height < len(stack) else None
            drawing.append(block[:2] if block else "  ", _BLOCK_STYLES.get(block or "")).append(" ")
        drawing.append("\n")
    return drawing.append("── " * len(wall))


def _run_follow_demo(console: Console) -> Report:
    console.print(f"Watching {_TRANSITION_COUNT:,} changes in a blocks world, with no words.")
    follower = groundling.Follower().fit(worlds.experience("blocks", _TRANSITION_COUNT, named=True))
    console.print(f"Learning from {_COMMAND_COUNT} commands in a made-up language. Its words seem to mean:")
    train_rows = list(worlds.commands("blocks", _COMMAND_COUNT, language=_LANGUAGE_SEED, named=True))
    follower.teach(train_rows)
    for word, meanings in follower.vocabulary().items():
        console.print(f"  {word:<8}{next(iter(meanings), '(nothing on its own)')}")

    train_texts = {row["text"] for row in train_rows}
    candidates = worlds.commands("blocks", 100 * _TEST_COUNT, seed=1, language=_LANGUAGE_SEED, named=True)
    test_rows = [row for row in candidates if row["text"] not in train_texts][:_TEST_COUNT]
    table = Table("before", "new command", "after", "confidence", "correct", box=box.SIMPLE_HEAD, leading=1)
    for column in table.columns:
        column.vertical = "bottom"
    for test_row, row in zip(
        test_rows,
        follower.predict(test_row | {"after": None} for test_row in test_rows[:_DISPLAY_COUNT]),
        strict=False,
    ):
        correctness = "yes" if row["after"] == test_row["after"] else "no"
        table.add_row(
            _render_wall(row["before"]),
            row["text"],
            _render_wall(row["after"]),
            f"{row['confidence']:.0%}",
            correctness,
        )
    console.print(table)
    report = follower.evaluate(test_rows)
    console.print(f"Accuracy on {len(test_rows)} commands that it had never heard: {report['accuracy']:.0%}.")
    return report


_MATCH_LABELS = (
    "put the bowl on the plate",
    "put the plate on the bowl",
    "turn on the stove",
    "turn off the stove",
    "open the left drawer",
    "open the right drawer",
)
_MATCH_QUERIES = (
    "Could you set the bowl onto the plate?",
    "On the bowl, put the plate.",
    "switch the stove off",
    "pull the drawer on the right open",
    "close the left drawer",
    "water the plants",
)


def _run_match_demo(console: Console) -> Report:
    console.print(
        f"Matching commands to {len(_MATCH_LABELS)} sentences that a policy was trained on.\n"
        "To stay offline, it goes by words alone. With its pretrained encoder it also knows synonyms."
    )
    matcher = groundling.Matcher(encoder="words").fit({"text": task, "label": task} for task in _MATCH_LABELS)
    queries = [{"text": text} for text in _MATCH_QUERIES]
    table = Table("command", "label", "confidence", box=box.SIMPLE_HEAD)
    for row in matcher.predict(queries):
        table.add_row(row["text"], row["label"] or "(none)", f"{row['confidence']:.0%}")
    console.print(table)
    return matcher.report(queries)


def _render_timeline(spans: list[list[Any]]) -> Text:
    """Render `spans` as a bar of `_TIMELINE_WIDTH` characters, with one color and letter per skill."""
    timeline = Text()
    step_count = spans[-1][1]
    for start, end, text in spans:
        skill_index = arms.SKILLS.index(text)
        width = end * _TIMELINE_WIDTH // step_count - start * _TIMELINE_WIDTH // step_count
        timeline.append(
            ascii_uppercase[skill_index].ljust(width)[:width], f"black on color({_SKILL_COLORS[skill_index]})"
        )
    return timeline


def _run_segment_demo(console: Console) -> Report:
    rows = list(arms.episodes(_EPISODE_COUNT, skills=12))
    train_rows, test_rows = rows[: _EPISODE_COUNT // 10], rows[_EPISODE_COUNT // 10 :]
    unlabeled_rows = [row | {"spans": None} for row in test_rows]
    console.print(
        f"Learning from {len(rows)} episodes of two simulated arms. {len(train_rows)} of them are annotated."
    )
    segmenter = groundling.Segmenter().fit(train_rows + unlabeled_rows)
    for text in sorted(segmenter.library, key=arms.SKILLS.index):
        console.print(f"  {ascii_uppercase[arms.SKILLS.index(text)]}  {text}")
    for test_row, row in zip(test_rows, segmenter.predict(unlabeled_rows[:_DISPLAY_COUNT]), strict=False):
        console.print(f"\nEpisode {row['episode']}, {row['confidence']:.0%} confidence")
        console.print("  true ", _render_timeline(test_row["spans"]))
        console.print("  found", _render_timeline(row["spans"]))
    report = segmenter.evaluate(test_rows)
    console.print(f"\nFrames right in the {len(test_rows)} other episodes: {report['accuracy']:.0%}.")
    return report


def _prepare_unit_demo(console: Console, count: int) -> tuple[dict[str, Any], list[shapes.Scene]]:
    """Print the introduction, and return the settings of an offline unit job and `count` scenes."""
    console.print(
        f"Running a small hand-coded network on {count} generated shapes. "
        "Its units detect red, green, blue, yellow, red or blue, and nothing.\n"
        "To stay offline, a color-only encoder replaces the pretrained models."
    )
    settings = {
        "network": shapes.painted_network(),
        "layer": "1",
        "pretrained": "colours",
        "encoder": "words",
    }
    return settings, shapes.scenes(count)


def _print_unit_table(console: Console, rows: list[Row], *columns: str) -> None:
    table = Table("unit", *(name.replace("_", " ") for name in columns), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(
            str(row["unit"]), row[columns[0]] or "(none)", *(f"{row[column]:.2f}" for column in columns[1:])
        )
    console.print(table)


def _run_explain_demo(console: Console) -> Report:
    settings, scenes = _prepare_unit_demo(console, _IMAGE_COUNT)
    explainer = groundling.Explainer(**settings)
    _print_unit_table(
        console,
        explainer.fit([scene.picture for scene in scenes]).rows,
        "formula",
        "iou_held_out",
        "iou_shuffled",
    )
    return explainer.report()


def _run_describe_demo(console: Console) -> Report:
    settings, scenes = _prepare_unit_demo(console, _IMAGE_COUNT)
    describer = groundling.Describer(**settings).fit([scene.picture for scene in scenes])
    _print_unit_table(console, describer.rows, "text", "correlation_held_out", "correlation_shuffled")
    matching_units = describer.find("green")
    metrics = describer.editor(matching_units).evaluate(
        [scene.picture for scene in scenes if scene.colour == "green"]
    )
    console.print(
        f"Switching off what 'green' finds, unit {', '.join(str(row['unit']) for row in matching_units)}: "
        f"{metrics['after']:.0%} of green shapes keep their class. With a random unit, "
        f"{metrics['after_random']:.0%} do."
    )
    return describer.report()


_SYNTHESIS_TASKS = {
    "shorten figure": [
        ("Figure 1", "Fig. 1"),
        ("as in Figure 6a", "as in Fig. 6a"),
        ("a striking figure", "a striking figure"),
        ("see Figure 12", None),
    ],
    "family name first": [
        ("Ada Lovelace", "Lovelace, A."),
        ("Émile Borel", "Borel, É."),
        ("Alan Turing", None),
        ("John von Neumann", None),
    ],
    "ISO dates": [("23 June 1912", "1912-06-23"), ("9 Dec 1906", "1906-12-09"), ("April 30, 1916", None)],
}


def _run_synthesize_demo(console: Console) -> Report:
    rows = [
        {"task": task, "input": input_text, "output": output_text}
        for task, pairs in _SYNTHESIS_TASKS.items()
        for input_text, output_text in pairs
    ]
    console.print(
        f"Writing a program for each of {len(_SYNTHESIS_TASKS)} columns of text, "
        "from the outputs that are typed in."
    )
    synthesizer = groundling.Synthesizer().fit(rows)
    programs = {}
    table = Table("task", "input", "output", "", box=box.SIMPLE_HEAD)
    for row in synthesizer.predict(rows):
        alternatives = f", but may be {' or '.join(map(repr, row['rivals']))}" if row["rivals"] else ""
        table.add_row(
            row["task"], row["input"], row["output"], f"filled{alternatives}" if row["filled"] else ""
        )
        programs[row["task"]] = row["program"]
    console.print(table, *(f"{task}: {program}" for task, program in programs.items()), sep="\n")
    return synthesizer.report()


def _run_translate_demo(console: Console) -> Report:
    console.print(
        f"Reading {_MESSAGE_COUNT} messages of agents and {_TEXT_COUNT} simulated human texts, "
        "all about toys. No message is paired with a text."
    )
    message_rows = [*signals.messages(_MESSAGE_COUNT)]
    translator = groundling.Translator().fit([*message_rows, *signals.texts(_TEXT_COUNT)])
    table = Table("message", "translation", "confidence", "runner-up", box=box.SIMPLE_HEAD)
    for row in translator.dictionary():
        if row["translated"] == "message" or not row["message"]:
            continue
        if row["filled"]:
            runner_up = row["alternatives"][1]["text"]
            table.add_row(str(row["message"]), row["text"], f"{row['confidence']:.0%}", runner_up)
        else:
            table.add_row(str(row["message"]), "(unexplained)")
    console.print(table)
    for row in groundling.structure(message_rows).rows:
        console.print(
            f"{row['measure'].replace('_', ' ')}: {row['value']:.2f}, and {row['shuffled']:.2f} if shuffled"
        )
    return translator.evaluate([*signals.messages(_TEST_COUNT, seed=1), *signals.texts(_TEST_COUNT, seed=1)])


def _run_rescore_demo(console: Console) -> Report:
    console.print(
        "A simulated classifier confuses things that look alike. A prior says which belong in each room.\n"
        "To stay offline, a small written table stands in for the language model."
    )
    rows = [*rooms.detections(50)]
    test_rows = [*rooms.detections(_TEST_COUNT, seed=1)]
    rescorer = groundling.Rescorer(prior=rooms.prior()).fit(rows)
    queries = [row | {"label": None} for row in test_rows]
    table = Table("room", "classifier", "rescored", "confidence", "truth", box=box.SIMPLE_HEAD)
    for test_row, row in zip(test_rows, rescorer.predict(queries), strict=True):
        classifier_label = max(row["scores"], key=row["scores"].get)
        if classifier_label != row["label"] and table.row_count < 2 * _DISPLAY_COUNT:
            table.add_row(
                row["context"], classifier_label, row["label"], f"{row['confidence']:.0%}", test_row["label"]
            )
    report = rescorer.evaluate(test_rows)
    console.print(
        table, f"Accuracy goes from {report['baseline']:.0%} to {report['accuracy']:.0%}.", sep="\n"
    )
    report.sections = [report.sections[0], *rescorer.report(queries).sections]
    return report


def _run_act_demo(console: Console) -> Report:
    console.print(f"Learning to walk to a named thing, from rewards alone, in {_TRAINING_STEPS:,} steps.")
    agent = groundling.Agent(steps=_TRAINING_STEPS).fit("groundling/Errands-v0")
    table = Table("missions", "such as", "success", "with missions shuffled", box=box.SIMPLE_HEAD)
    reports = [
        agent.evaluate(f"groundling/{name}-v0", episodes=200, clips=4) for name in ("Errands", "ErrandsTest")
    ]
    for split_name, report in zip(("trained on", "never heard"), reports, strict=True):
        table.add_row(
            split_name,
            report.rows[0]["mission"],
            f"{report['success']:.0%}",
            f"{report['success_shuffled']:.0%}",
        )
    console.print(table)
    return agent.report(*reports)


DEMOS = {
    "follow": _run_follow_demo,
    "match": _run_match_demo,
    "segment": _run_segment_demo,
    "synthesize": _run_synthesize_demo,
    "translate": _run_translate_demo,
    "rescore": _run_rescore_demo,
    "explain": _run_explain_demo,
    "describe": _run_describe_demo,
    "act": _run_act_demo,
}


def run_demo(job: str, report_path: Path | None, force: bool) -> None:
    if job not in DEMOS:
        raise create_unknown_name_error("demo", job, DEMOS)
    if report_path:
        check_output(report_path, force)
    report = DEMOS[job](Console(highlight=False, markup=False))
    if report_path:
        report.save(report_path, force=force)
