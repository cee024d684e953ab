"""Labelled copies, loaded by LeRobot itself. `make test-lerobot` installs it and runs these tests.

LeRobot's own recorder, annotator and SARM writer create the v3 sources.
"""

import json
import os
import shutil
from itertools import pairwise
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # read on import; LeRobot would download any file that a copy lacks

import av
import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import compute_step_accuracy, expand_spans, make_episodes
from lerobot.annotations.steerable_pipeline.reader import iter_episodes
from lerobot.annotations.steerable_pipeline.staging import EpisodeStaging
from lerobot.annotations.steerable_pipeline.writer import LanguageColumnsWriter, speech_atom
from lerobot.data_processing.sarm_annotations import subtask_annotation as sarm
from lerobot.datasets import LeRobotDataset
from lerobot.datasets.language import language_feature_info
from lerobot.datasets.language_render import active_at
from lerobot.scripts.convert_dataset_v21_to_v30 import convert_dataset

import groundling

pytestmark = pytest.mark.filterwarnings("ignore")  # LeRobot's dependencies warn of deprecations

REPO_ID = "local/test"
FPS = 10
EPISODES = make_episodes(5)
LABELED_COUNT = 3
TASK = "stack the cups"
IMAGE_SHAPE = (64, 64, 3)
CAMERA = "observation.images.front"
FEATURES = {
    "observation.state": {"dtype": "float32", "shape": (3,), "names": None},
    "action": {"dtype": "float32", "shape": (3,), "names": None},
    "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
    CAMERA: {"dtype": "video", "shape": IMAGE_SHAPE, "names": ["height", "width", "channels"]},
}


def get_brightness(episode_index):
    return 40 * (episode_index + 1)


def update_info(root, update):
    info = json.loads((root / "meta/info.json").read_text())
    update(info)
    (root / "meta/info.json").write_text(json.dumps(info))


def write_video(path, episode_index, frame_count):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = np.full(IMAGE_SHAPE, get_brightness(episode_index), np.uint8)
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", FPS, width=64, height=64, options={"g": "2", "bf": "0"})
        for _ in range(frame_count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())


def write_v2_dataset(root):
    """Write the v2.1 layout directly, since the current LeRobot only converts it."""
    info = {
        "codebase_version": "v2.1",
        "fps": FPS,
        "chunks_size": 1000,
        "total_chunks": 1,
        "total_tasks": 1,
        "total_episodes": len(EPISODES),
        "total_videos": len(EPISODES),
        "total_frames": 0,
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    }
    episodes, statistics = [], []
    (root / "data/chunk-000").mkdir(parents=True)
    for index, episode in enumerate(EPISODES):
        states = np.array(episode["steps"], np.float32)
        length = len(states)
        scalars = {
            "next.reward": np.zeros(length, np.float32),
            "timestamp": np.arange(length, dtype=np.float32) / FPS,
            "frame_index": np.arange(length),
            "episode_index": np.full(length, index),
            "index": info["total_frames"] + np.arange(length),
            "task_index": np.zeros(length, np.int64),
        }
        vectors = pa.FixedSizeListArray.from_arrays(states.ravel(), 3)
        fields = {"episode_chunk": 0, "episode_index": index, "video_key": CAMERA}
        table = pa.table({"observation.state": vectors, "action": vectors} | scalars)
        pq.write_table(table, root / info["data_path"].format(**fields))
        write_video(root / info["video_path"].format(**fields), index, length)
        episodes.append({"episode_index": index, "tasks": [TASK], "length": length})
        summary = {name: getattr(states, name)(axis=0).tolist() for name in ("min", "max", "mean", "std")}
        statistics.append({"episode_index": index, "stats": {"action": summary | {"count": [length]}}})
        info["total_frames"] += length
    features = {
        name: {"dtype": str(values.dtype), "shape": [1], "names": None} for name, values in scalars.items()
    }
    groundling.write(episodes, root / "meta/episodes.jsonl")
    groundling.write(statistics, root / "meta/episodes_stats.jsonl")
    groundling.write([{"task_index": 0, "task": TASK}], root / "meta/tasks.jsonl")
    (root / "meta/info.json").write_text(json.dumps(info | {"features": FEATURES | features}))


def record_v3_dataset(root, camera_dtype):
    features = FEATURES | {CAMERA: FEATURES[CAMERA] | {"dtype": camera_dtype}}
    dataset = LeRobotDataset.create(REPO_ID, FPS, features, root, use_videos=camera_dtype == "video")
    for index, episode in enumerate(EPISODES):
        image = np.full(IMAGE_SHAPE, get_brightness(index), np.uint8)
        for state in np.array(episode["steps"], np.float32):
            frame = {"observation.state": state, "action": state, "next.reward": np.zeros(1, np.float32)}
            dataset.add_frame(frame | {CAMERA: image, "task": TASK})
        dataset.save_episode()
    dataset.finalize()
    return root


@pytest.fixture(scope="module", autouse=True)
def isolate_datasets_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))
        yield


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    root = tmp_path_factory.mktemp("recordings")
    return {dtype: record_v3_dataset(root / dtype, dtype) for dtype in ("video", "image")}


@pytest.fixture
def annotations(working_directory):
    rows = [
        {"episode": index, "start": start, "end": end, "text": text}
        for index, episode in enumerate(EPISODES[:LABELED_COUNT])
        for start, end, text in episode["spans"]
    ]
    groundling.write(rows, "labels.csv")
    return "labels.csv"


@pytest.fixture
def segment(cli):
    def run_segment(source, output_directory, *options):
        result = cli("segment", source, "-o", f"{output_directory}/", "--workers", 1, *options)
        assert result.status == 0, result.err
        return result.err

    return run_segment


def load_dataset(root):
    return LeRobotDataset(REPO_ID, root=Path(root).resolve(), video_backend="pyav")


def read_recorded_spans(root):
    """Return a row of `spans` for each episode of the copy at `root`."""
    spans = {}
    for row in groundling.read(Path(root, "meta/groundling_spans.jsonl")):
        spans.setdefault(row["episode"], []).append([row["start"], row["end"], row["text"]])
    return [{"spans": spans[index]} for index in sorted(spans)]


def get_frame_texts(rows):
    return [text for row in rows for text in expand_spans(row["spans"])]


def get_active_subtasks(dataset):
    return [
        active_at(frame["timestamp"].item(), persistent=frame["language_persistent"], style="subtask")[
            "content"
        ]
        for frame in dataset.hf_dataset.select_columns(["timestamp", "language_persistent"])
    ]


def get_indexed_subtasks(dataset):
    """Look up each text by position in the pandas index, as LeRobot 0.4.4 to 0.5.1 do."""
    texts = pq.read_table(dataset.root / "meta/subtasks.parquet").to_pandas().index
    return [
        texts[frame["subtask_index"].item()] for frame in dataset.hf_dataset.select_columns(["subtask_index"])
    ]


def assert_frames_unchanged(dataset):
    """Check each episode's last frame, with its decoded image."""
    ends = np.cumsum([len(episode["steps"]) for episode in EPISODES]).tolist()
    assert len(dataset) == ends[-1]
    for index, end in enumerate(ends):
        frame = dataset[end - 1]
        assert frame["task"] == TASK
        np.testing.assert_allclose(frame["observation.state"], EPISODES[index]["steps"][-1], atol=1e-6)
        assert frame[CAMERA].mean().item() * 255 == pytest.approx(get_brightness(index), abs=5)


@pytest.mark.parametrize("camera_dtype", ["video", "image"])
@pytest.mark.parametrize(
    ("convention", "get_subtasks"), [("language", get_active_subtasks), ("index", get_indexed_subtasks)]
)
def test_v3_copy_has_every_frames_subtask(
    recordings, annotations, segment, camera_dtype, convention, get_subtasks
):
    segment(recordings[camera_dtype], "first", "--annotations", annotations, "--convention", convention)
    segment("first", "second", "--convention", convention)
    for root in ("first", "second"):
        dataset = load_dataset(root)
        recorded = read_recorded_spans(root)
        assert get_subtasks(dataset) == get_frame_texts(recorded)
        assert compute_step_accuracy(recorded, EPISODES) > 0.95
        assert_frames_unchanged(dataset)


def test_copy_keeps_the_rows_of_lerobots_annotator(recordings, segment, working_directory):
    source = shutil.copytree(recordings["video"], working_directory / "source")
    records = list(iter_episodes(source))
    for record in records:
        staging = EpisodeStaging(working_directory / "staging", record.episode_index)
        timestamps = record.frame_timestamps
        rows = [{"role": "assistant", "content": "1. tidy up", "style": "plan", "timestamp": 0.0}]
        if record.episode_index < LABELED_COUNT:
            rows += [
                {"role": "assistant", "content": text, "style": "subtask", "timestamp": timestamps[start]}
                for start, _, text in EPISODES[record.episode_index]["spans"]
            ]
        staging.write("plan", rows)
        staging.write("interjections", [speech_atom(timestamps[3], "on it")])
    LanguageColumnsWriter().write_all(records, working_directory / "staging", source)
    update_info(source, lambda info: info["features"].update(language_feature_info()))
    segment(source, "first")
    segment("first", "second")
    original, copy = load_dataset(source), load_dataset("second")
    assert get_active_subtasks(copy) == get_frame_texts(read_recorded_spans("second"))
    for original_frame, copied_frame in zip(original.hf_dataset, copy.hf_dataset, strict=True):
        assert copied_frame["language_events"] == original_frame["language_events"]
        assert all(
            row in copied_frame["language_persistent"] for row in original_frame["language_persistent"]
        )
    assert "on it" in str(copy[3]["language_events"])


def test_sarm_annotations_in_whole_seconds_are_trimmed(recordings, segment, working_directory):
    source = shutil.copytree(recordings["video"], working_directory / "source")
    annotations = {}
    for index, episode in enumerate(EPISODES[:LABELED_COUNT]):
        seconds = [
            *(round(start / FPS) for start, _, _ in episode["spans"]),
            len(episode["steps"]) // FPS + 1,
        ]
        subtasks = [
            sarm.Subtask(name=text, timestamps=sarm.Timestamp(start=f"00:{start:02}", end=f"00:{end:02}"))
            for (start, end), (_, _, text) in zip(pairwise(seconds), episode["spans"], strict=True)
        ]
        annotations[index] = sarm.SubtaskAnnotation(subtasks=subtasks)
    sarm.save_annotations_to_dataset(source, annotations, FPS, "dense")
    assert "3 spans trimmed: 3 ended past the episode" in segment(source, "copy")
    recorded = read_recorded_spans("copy")
    assert get_active_subtasks(load_dataset("copy")) == get_frame_texts(recorded)
    assert [start for start, _, _ in recorded[0]["spans"]] == [
        round(start / FPS) * FPS for start, _, _ in EPISODES[0]["spans"]
    ]
    assert sarm.load_annotations_from_dataset(working_directory / "copy", "dense") == annotations


def test_v2_copy_keeps_its_texts_after_conversion(annotations, segment, working_directory):
    write_v2_dataset(working_directory / "source")
    segment("source", "copy", "--annotations", annotations)
    expected = get_frame_texts(read_recorded_spans("copy"))
    rows = list(groundling.read("copy"))
    convert_dataset(REPO_ID, root=working_directory / "copy", push_to_hub=False)
    dataset = load_dataset("copy")
    assert [frame["subtask"] for frame in dataset.hf_dataset] == expected
    assert dataset[0]["subtask"] == EPISODES[0]["spans"][0][2]
    assert_frames_unchanged(dataset)
    assert list(groundling.read("copy")) == rows  # filled spans are still not labels
    segment("copy", "second")
    dataset = load_dataset("second")
    assert get_active_subtasks(dataset) == get_indexed_subtasks(dataset) == expected
    assert [frame["subtask"] for frame in dataset.hf_dataset] == expected


def remove_video_features(info):
    info["features"] = {
        name: feature for name, feature in info["features"].items() if feature["dtype"] != "video"
    }


@pytest.mark.parametrize("name", ["lerobot-v2", "lerobot-v3"])
def test_copy_of_a_public_dataset_has_every_frames_subtask(public_data, segment, working_directory, name):
    public_data(name)
    source = shutil.copytree(Path(os.environ["GROUNDLING_DATA"], name), working_directory / "source")
    update_info(source, remove_video_features)  # the public copies have no video files
    Path("labels.csv").write_text("episode,text,start\n0,reach,0\n0,carry,40\n1,reach,0\n1,carry,35\n")
    segment(source, "first", "--annotations", "labels.csv")
    expected = get_frame_texts(read_recorded_spans("first"))
    if name == "lerobot-v2":
        convert_dataset(REPO_ID, root=working_directory / "first", push_to_hub=False)
        assert [frame["subtask"] for frame in load_dataset("first").hf_dataset] == expected
    else:
        assert get_active_subtasks(load_dataset("first")) == expected
    segment("first", "second")
    assert get_active_subtasks(load_dataset("second")) == expected
