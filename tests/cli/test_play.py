"""End-to-end tests of `groundling play`, driven through headless Chromium."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import compute_step_accuracy, drop_columns, make_episodes
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect, sync_playwright

import groundling
from groundling import InputError, worlds
from groundling.cli.options import InputOptions, PlayOptions
from groundling.cli.play.command import open_session
from groundling.data.episodes.annotations import apply_annotations, diff_annotations
from groundling.data.episodes.episode import Episode, Span, TimeSeries
from groundling.data.lerobot.videos import find_episode_videos

expect.set_options(timeout=120_000)  # kernels may have to compile
CHROMIUM_ARGUMENTS = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=CHROMIUM_ARGUMENTS)


@pytest.fixture
def page(browser, request):
    """A page that fails the test on any console error. A screenshot is saved in $GROUNDLING_SCREENSHOTS."""
    page = browser.new_page(viewport={"width": 1200, "height": 800})
    errors = []
    page.on("pageerror", errors.append)
    page.on("console", lambda line: "Content Security" in line.text and errors.append(line.text))
    yield page
    if directory := os.environ.get("GROUNDLING_SCREENSHOTS"):
        page.screenshot(path=Path(directory, f"{request.node.name}.png"))
    page.close()
    assert not errors


@pytest.fixture
def play(working_directory):
    with ExitStack() as stack:

        def start_server(*arguments):
            command = [sys.executable, "-m", "groundling", "play", *arguments]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            stack.callback(process.kill)
            return process, process.stdout.readline().strip()

        yield start_server


def read_saved_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_example_added_by_mouse_changes_predictions_and_persists_after_a_kill(page, play):
    process, url = play()
    page.goto(url)
    page.get_by_label("Command").fill("usuń <b>to</b>")
    third_outcome = page.locator(".outcome").nth(2)
    rendered_state = third_outcome.locator(".wall").inner_html()
    third_outcome.click()
    expect(page.get_by_role("status")).to_contain_text("1 taught")
    expect(third_outcome).to_contain_class("selected")
    process.kill()
    [row] = read_saved_rows("blocks.commands.jsonl")
    assert row.keys() == {"before", "text", "after", "incremental"} and row["text"] == "usuń <b>to</b>"

    page.goto(play()[1])
    expect(page.locator("#recent-commands li")).to_have_text(["usuń <b>to</b>"])
    page.get_by_label("Command").fill("usuń <b>to</b>")
    assert page.locator(".outcome .wall").first.inner_html() == rendered_state


def test_teach_page_works_by_keyboard_on_user_rows(page, play):
    query = {"before": [2**60 + 1, "b", "c"], "text": "drop the last", "speaker": "ann"}
    groundling.write([{"before": ["a", "b"], "after": ["a"]}, query], "mine.csv")
    page.goto(play("mine.csv")[1])
    expect(page.get_by_label("Command")).to_have_value("drop the last")
    page.keyboard.press("Enter")
    expect(page.locator(".outcome").first).to_be_focused()
    page.keyboard.press("2")
    expect(page.get_by_role("status")).to_contain_text("1 taught")
    page.get_by_text("Undo the last").press("Enter")
    expect(page.get_by_role("status")).to_contain_text("0 taught")
    page.get_by_text("None of these").press("Enter")
    page.keyboard.press("Control+a")
    page.keyboard.type(f'[{2**60 + 1}, "b"')
    expect(page.locator("#preview")).to_contain_text("not JSON")
    page.keyboard.type("]")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("1 taught")
    assert read_saved_rows("mine.commands.jsonl") == [
        query | {"after": [2**60 + 1, "b"], "incremental": True}
    ]


def write_video(path, frame_count):
    with av.open(path, "w") as file:
        stream = file.add_stream("libvpx", 10, width=160, height=96)
        for index in range(frame_count):
            image = np.full((96, 160, 3), 60, np.uint8)
            image[30:60, index % 130 : index % 130 + 30] = 240, 180, 60
            file.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
        file.mux(stream.encode())


def test_annotating_by_mouse_and_keyboard_updates_the_other_episodes(page, play):
    episodes = make_episodes(8, noise=0.1)
    groundling.write(episodes[:2] + drop_columns(episodes[2:], "spans"), "arm.jsonl")
    for row in episodes:
        write_video(f"{row['episode']}.webm", len(row["steps"]))
    process, url = play("arm.jsonl", "--videos", "{episode}.webm")
    page.goto(url)
    expect(page.locator("#title")).to_have_text(re.compile("Episode 0-[2-7]"))
    name, handle = page.locator("#title").inner_text().split()[-1], page.get_by_label("Boundary 1")
    step, box = int(handle.get_attribute("aria-valuenow")), handle.bounding_box()
    page.mouse.move(box["x"] + 5, box["y"] + 9)
    page.mouse.down()
    page.mouse.move(box["x"] + 45, box["y"] + 9)
    page.mouse.up()
    assert (dragged_step := int(handle.get_attribute("aria-valuenow"))) > step + 2
    expect(page.locator("video")).to_have_js_property("seeking", False)
    assert page.locator("video").evaluate("video => video.currentTime") == pytest.approx(
        dragged_step / 10, abs=0.01
    )
    handle.press("ArrowLeft")
    expect(page.get_by_role("status")).to_contain_text("updated")
    page.reload()
    page.get_by_role("button", name="0-0").click()
    expect(page.locator("#title")).to_have_text("Episode 0-0")
    first, second = read_saved_rows("arm.annotations.jsonl")
    assert (first["episode"], first["start"], first["end"], second["start"]) == (
        name,
        0,
        *[dragged_step - 1] * 2,
    )

    old_label = episodes[0]["spans"][0][2]
    for index in (0, 1, int(name[-1])):
        page.locator(f"#episode-{index}").press("Enter")
        expect(page.locator("#title")).to_have_text(f"Episode 0-{index}")
        while (spans := page.locator("#timeline .user", has_text=old_label)).count():
            spans.first.press("Enter")
            page.keyboard.type("<i>wave")
            page.keyboard.press("Enter")
    expect(page.locator(f'#episodes [title^="{old_label}"]')).to_have_count(0)
    expect(page.get_by_role("status")).to_contain_text("updated")
    process.kill()
    rows = groundling.annotate(groundling.read("arm.jsonl"), "arm.annotations.jsonl")
    renamed = [
        row
        | {"spans": [[start, end, text.replace(old_label, "<i>wave")] for start, end, text in row["spans"]]}
        for row in episodes
    ]
    assert compute_step_accuracy(groundling.Segmenter().fit(rows).predict(rows), renamed) > 0.95


def wait_until_saved(page):
    expect(page.get_by_role("status")).to_contain_text(re.compile("saved in", re.IGNORECASE))


def read_saved_spans():
    return [(row["start"], row["end"], row["text"]) for row in read_saved_rows("arm.annotations.jsonl")]


def open_unlabeled_episodes(page, play, *arguments):
    """Start `play` on six episodes. Return its process and the locator of the open episode's spans."""
    groundling.write(drop_columns(make_episodes(6, noise=0.1), "spans"), "arm.jsonl")
    process, url = play("arm.jsonl", *arguments)
    page.goto(url)
    expect((spans := page.locator("#timeline .span")).first).to_contain_text("skill")
    return process, spans


def type_name(page, span, name):
    span.click()
    page.keyboard.type(name)


def test_no_action_saves_a_placeholder_as_a_label(page, play, cli):
    _, spans = open_unlabeled_episodes(page, play)
    span_count, title = spans.count(), page.locator("#title").inner_text()
    spans.first.click()
    page.keyboard.press("Enter")
    page.get_by_text("All of it is right").click()
    expect(page.locator("#error")).to_contain_text(f"no name yet: {span_count}")
    expect(page.get_by_role("status")).not_to_contain_text("Saved")
    page.get_by_label("Step").fill("5")
    page.get_by_text("Split here").click()
    page.get_by_text("Merge with next").click()
    page.get_by_text("Undo", exact=True).click()
    boundary = page.get_by_label(f"Boundary {span_count}")
    boundary.press("Shift+ArrowLeft")
    moved_step = int(boundary.get_attribute("aria-valuenow"))
    page.get_by_text("All of it is right").click()
    wait_until_saved(page)
    assert [text for *_, text in read_saved_spans()] == [None] * 4
    expect(page.locator("#timeline .user")).to_have_count(0)
    outcome = cli("segment", "arm.jsonl", "--annotations", "arm.annotations.jsonl")
    assert outcome.status == 2 and "unnamed" in outcome.err

    page.goto(play("arm.jsonl")[1])
    page.get_by_role("button", name=title.split()[-1]).last.click()
    expect(page.locator("#title")).to_have_text(title)
    expect(boundary).to_have_attribute("aria-valuenow", str(moved_step))
    for index, name in [(1, "pour"), (2, "stir")]:
        type_name(page, spans.nth(index), name)
    page.get_by_text("All of it is right").click()
    wait_until_saved(page)
    outcome = cli("segment", "arm.jsonl", "--annotations", "arm.annotations.jsonl")
    exported = {text for line in outcome.out.splitlines() for *_, text in json.loads(line)["spans"]}
    assert exported == {"pour", "stir"}


def test_typed_name_is_saved_on_click_even_if_it_equals_a_placeholder(page, play):
    _, spans = open_unlabeled_episodes(page, play)
    placeholder, title = spans.first.inner_text(), page.locator("#title").inner_text()
    type_name(page, spans.first, placeholder)
    type_name(page, spans.nth(1), "cancelled")
    page.keyboard.press("Escape")
    type_name(page, spans.nth(2), "stir")
    page.locator("#episodes button[aria-current=false] .mini-timeline").first.click(delay=300)
    expect(page.locator("#title")).not_to_have_text(title)
    wait_until_saved(page)
    assert [text for *_, text in read_saved_spans()] == [placeholder, "stir"]


def test_placeholders_in_a_legacy_session_file_remain_until_cleared(page, play):
    groundling.write(drop_columns(make_episodes(6, noise=0.1), "spans"), "arm.jsonl")
    spans = [(0, 20, "skill 2"), (20, 40, "pour")]
    rows = [{"episode": "0-1", "text": text, "start": start, "end": end} for start, end, text in spans]
    groundling.write(rows, "arm.annotations.jsonl")
    page.goto(play("arm.jsonl")[1])
    expect(page.locator("#suspects")).to_contain_text("“skill 2”: 1")
    assert read_saved_rows("arm.annotations.jsonl") == rows
    page.get_by_text("Remove these names").click()
    expect(page.locator("#suspects")).to_be_hidden()
    assert read_saved_spans() == [(20, 40, "pour"), (0, 20, None)]


def test_name_typed_during_playback_applies_to_the_span_at_the_playhead(page, play):
    for row in make_episodes(6):
        write_video(f"{row['episode']}.webm", len(row["steps"]))
    _, spans = open_unlabeled_episodes(page, play, "--videos", "{episode}.webm")
    video, selected = page.locator("video"), page.locator("#timeline [aria-current=true]")
    type_name(page, spans.first, "reach")
    video.evaluate("video => video.play()")
    expect(spans.nth(1)).to_have_attribute("aria-current", "true")
    page.keyboard.type("pour", delay=150)
    page.keyboard.press("Enter")
    expect(video).to_have_js_property("paused", True)
    wait_until_saved(page)
    (first_start, _, first_name), (start, end, name) = read_saved_spans()
    assert (first_start, first_name, name) == (0, "reach", "pour")
    assert start <= int(page.get_by_label("Step").input_value()) < end
    expect(selected).to_have_text("pour")
    video.evaluate("video => { video.currentTime = 0.05 }")
    expect(selected).to_have_text("reach")
    expect(page.get_by_label("The span's name")).to_have_value("reach")


def drop_response(route):
    route.fetch()
    route.abort()


FAILURES = {
    "disk full": lambda route: route.fulfill(status=400, json={"error": "the disk is full"}),
    "server error": lambda route: route.fulfill(status=500, body="Internal Server Error"),
    "truncated reply": lambda route: route.fulfill(status=200, body="nu"),
    "no connection": lambda route: route.abort(),
    "lost reply": drop_response,
}


def test_failed_annotation_is_shown_as_unsaved_and_can_be_retried(page, play):
    process, spans = open_unlabeled_episodes(page, play)
    status, episode_id = (
        page.get_by_role("status"),
        page.locator("#episodes [aria-current=true]").get_attribute("id"),
    )
    for name, handler in FAILURES.items():
        page.route("**/replace_spans", handler)
        for text in ("draft", name):
            type_name(page, spans.first, text)
            page.keyboard.press("Enter")
            expect(status).to_have_text("Not saved")
        other_episode = page.locator("#episodes [aria-current=false]").first.get_attribute("id")
        for element_id in (other_episode, episode_id):
            page.locator(f"#{element_id}").click()
            expect(page.locator(f"#{element_id}")).to_have_attribute("aria-current", "true")
        expect(status).to_have_text("Not saved")
        expect(spans.first).to_have_attribute("title", re.compile(f"^{name}: .*, not saved$"))
        page.unroute("**/replace_spans")
        page.get_by_text("Save again").click()
        wait_until_saved(page)
        expect(spans.first).to_have_attribute("title", re.compile("yours$"))
        assert [text for *_, text in read_saved_spans()] == [name]

    process.kill()
    type_name(page, spans.nth(1), "stir")
    page.keyboard.press("Enter")
    expect(status).to_have_text("Not saved")
    page.get_by_label("New address").fill(play("arm.jsonl")[1])
    page.get_by_text("Save there").click()
    wait_until_saved(page)
    assert [text for *_, text in read_saved_spans()] == ["lost reply", "stir"]


def open_predictions(page, play):
    """Start `play` on a small log, and type a command. Return the locator of its predictions."""
    groundling.write(worlds.experience("blocks", 100), "log.jsonl")
    page.goto(play("log.jsonl")[1])
    expect(page.locator("#state .wall")).to_be_visible()
    page.get_by_label("Command").fill("zap")
    expect((predictions := page.locator(".outcome")).nth(3)).to_be_visible()
    return predictions


def test_repeated_selection_is_idempotent_and_a_different_one_replaces_it(page, play):
    predictions = open_predictions(page, play)
    rendered_states = [wall.inner_html() for wall in predictions.locator(".wall").all()]
    predictions.nth(2).click()
    expect(predictions.nth(2)).to_contain_class("selected")
    [first_example] = read_saved_rows("log.commands.jsonl")
    assert [wall.inner_html() for wall in predictions.locator(".wall").all()] == rendered_states
    predictions.nth(2).dblclick(delay=100)
    predictions.first.dispatch_event("click", {"detail": 2})
    page.get_by_label("Command").press("Enter")
    expect(predictions.nth(2)).to_be_focused()
    page.keyboard.press("3")
    wait_until_saved(page)
    assert read_saved_rows("log.commands.jsonl") == [first_example]

    predictions.first.press("4")
    expect(page.locator(".outcome.selected small")).to_contain_text("4. ")
    [second_example] = read_saved_rows("log.commands.jsonl")
    assert second_example["after"] != first_example["after"]
    page.get_by_text("Undo the last").click()
    expect(predictions.first).to_contain_class("selected")
    assert read_saved_rows("log.commands.jsonl") == [first_example]


def test_key_repeat_selects_nothing_and_stale_predictions_save_the_full_command(page, play):
    predictions = open_predictions(page, play)
    page.keyboard.down("Enter")
    expect(predictions.first).to_be_focused()
    page.keyboard.down("Enter")
    page.keyboard.up("Enter")
    delayed_routes = []
    page.route("**/predict_outcomes", lambda route: delayed_routes.append(route))
    with page.expect_request("**/predict_outcomes"):
        page.get_by_label("Command").fill("zap it")
    predictions.nth(1).click()
    delayed_routes[0].continue_()
    wait_until_saved(page)
    assert [row["text"] for row in read_saved_rows("log.commands.jsonl")] == ["zap it"]


def test_failed_selection_is_shown_as_unsaved_and_can_be_retried(page, play):
    predictions = open_predictions(page, play)
    Path("log.commands.jsonl").mkdir()
    predictions.nth(1).click()
    expect(page.get_by_role("status")).to_have_text("Not saved")
    expect(page.locator(".selected")).to_have_count(0)
    Path("log.commands.jsonl").rmdir()
    page.route("**/add_example", drop_response)
    with page.expect_event("requestfailed"):
        page.get_by_text("Save again").click()
    page.unroute("**/add_example")
    page.get_by_text("Save again").click()
    expect(page.get_by_role("status")).to_contain_text("1 taught")
    expect(predictions.nth(1)).to_contain_class("selected")


def test_server_rejects_foreign_origins_and_invalid_requests(play):
    groundling.write(worlds.experience("blocks", 5), "few.jsonl")
    url = urlsplit(play("few.jsonl")[1])
    example = json.dumps({"before": "[1]", "text": "drop", "speaker": "", "after": "[]"})

    def get_status(path=url.path, body=example, **headers):
        connection = HTTPConnection(url.hostname, url.port)
        connection.request("POST", f"{path}add_example", body, headers)
        status = connection.getresponse().status
        connection.close()
        return status

    assert url.hostname == "127.0.0.1"
    assert [
        get_status("/"),
        get_status("/guess/"),
        get_status(Origin="null"),
        get_status(Host="other.test"),
    ] == [403] * 4
    assert get_status(Origin=f"http://127.0.0.1:{url.port + 1}") == 403
    assert [get_status(body=body) for body in ("{", '{"before": 3}', example.replace("[]", "null"))] == [
        400
    ] * 3
    assert get_status(body=None, **{"Content-Length": str(10**9)}) == 413
    assert not Path("few.commands.jsonl").exists()
    assert get_status() == 200 and len(read_saved_rows("few.commands.jsonl")) == 1


def test_externally_modified_session_file_is_not_overwritten(working_directory):
    groundling.write(worlds.experience("blocks", 5), "few.jsonl")
    controller, other_controller = (
        open_session([Path("few.jsonl")], PlayOptions(), InputOptions()).controller for _ in range(2)
    )
    controller.add_example("[1]", "drop", "", "[]")
    with pytest.raises(InputError, match="another program has changed it"):
        other_controller.add_example("[1]", "add", "", "[1, 1]")
    assert [row["text"] for row in read_saved_rows("few.commands.jsonl")] == ["drop"]
    assert other_controller.get_progress()["words"] == []
    with pytest.raises(InputError, match="would overwrite"):
        open_session([Path("few.jsonl")], PlayOptions(output=Path("few.jsonl")), InputOptions())


span_lists = st.lists(
    st.tuples(st.integers(0, 5), st.sampled_from("ab")), unique_by=lambda pair: pair[0]
).map(
    lambda pairs: [
        Span(2 * index, 2 * index + (2 if text == "a" else 1), text) for index, text in sorted(pairs)
    ]
)


@given(span_lists, span_lists)
def test_diff_annotations_round_trips_through_apply_annotations(old_spans, new_spans):
    before, after = (
        Episode("7", TimeSeries.from_steps(np.zeros(12)), spans=spans) for spans in (old_spans, new_spans)
    )
    assert apply_annotations([before], [*diff_annotations([before], [after])])[0].spans == new_spans


@pytest.mark.parametrize(
    ("template", "is_found"),
    [
        ("videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4", True),
        ("../private.mp4", False),
    ],
)
def test_lerobot_video_is_found_with_its_offset_only_inside_the_dataset(
    working_directory, template, is_found
):
    info = {"video_path": template, "features": {"top": {"dtype": "video"}}}
    for name in ("set/meta/info.json", "set/videos/top/chunk-000/file-002.mp4", "private.mp4"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(json.dumps(info))
    Path("set/meta/episodes/chunk-000").mkdir(parents=True)
    video_columns = {
        "videos/top/chunk_index": 0,
        "videos/top/file_index": 2,
        "videos/top/from_timestamp": 4.5,
    }
    pq.write_table(
        pa.Table.from_pylist([{"episode_index": 3} | video_columns]), "set/meta/episodes/chunk-000/0.parquet"
    )
    assert find_episode_videos(Path("set")) == (
        {"3": (Path("set/videos/top/chunk-000/file-002.mp4"), 4.5)} if is_found else {}
    )
