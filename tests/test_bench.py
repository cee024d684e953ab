import ast
import json
import pickle
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from helpers import make_episodes

import groundling
from groundling import Follower, InputError, Segmenter, bench, worlds
from groundling.bench.baselines.segmenters import segment_with_gaussian_hsmm
from groundling.bench.datasets import alfred as alfred_data
from groundling.bench.datasets import command_corpora, laps_tasks, probe_corpora
from groundling.bench.follow import online_protocol
from groundling.bench.rescore import step_order
from groundling.bench.segment import alfred, hapt, household, signal_protocol
from groundling.bench.translate import genx
from groundling.data.images.masks import read_masks
from groundling.data.images.sources import FULL_IMAGE_BOX, list_image_sources
from groundling.worlds import arms

# Arguments that give a job its input or its budget, and select no behaviour.
INPUT_ARGUMENTS = {
    "domain",
    "layer",
    "logits",
    "minutes",
    "network",
    "prior",
    "scores",
    "seed",
    "steps",
    "workers",
}
# Every other keyword that a benchmark passes. Its metric keys, notes or docs page must name each one.
DECLARED_SETTINGS = {
    "follow/blocks_neural": {"method", "without"},
    "describe/descriptions": {"crops", "length", "only_phrases", "phrases"},
    "act/doom_table": {"fusion", "method"},
    "explain/formulas_analyses": {"length", "method"},
    "segment/household_methods": {"method", "pretrained"},
    "cross_job/composition": {"fusion", "method"},
    "act/kitchen": {"method"},
    "synthesize/laps_protocol": {"effort"},  # only in the untimed run that compiles the kernels
    "describe/milan": {"method"},
    "follow/strings_neural": {"method"},
    "act/tabletop": {"method"},
    "act/talar_baselines": {"code", "method"},
    "translate/reference_protocol": {"phrases"},
}


def test_benchmarks_pass_only_declared_settings():
    """Only explicit keywords of jobs and `ask_*` functions are checked, not `**settings`."""
    names = {name for name in groundling.__all__ if name[0].isupper() or name.startswith("ask_")} - {"Report"}
    actual = {}
    for path in Path(bench.__file__).parent.rglob("*.py"):
        keywords = {
            keyword.arg
            for node in ast.walk(ast.parse(path.read_bytes()))
            if isinstance(node, ast.Call) and ast.unparse(node.func).removeprefix("groundling.") in names
            for keyword in node.keywords
        }
        if settings := keywords - INPUT_ARGUMENTS - {None}:
            actual[f"{path.parent.name}/{path.stem}"] = settings
    assert actual == DECLARED_SETTINGS


@pytest.mark.parametrize("name", bench.BENCHMARKS)
def test_benchmark_module_imports_and_defines_run(name):
    assert callable(import_module(f"groundling.bench.{bench.BENCHMARKS[name]}").run)


def test_genx_labels_operators_trained_through_the_listener():
    unchanged = ["not_least_squares", "and_identity_objects", "plain_literal", "seconds"]
    assert [*map(genx._label_metric, ["not", "or_low", *unchanged])] == [
        "not_through_listener",
        "or_through_listener_low",
        *unchanged,
    ]


def test_estimate_transitions_follows_the_prior_until_videos_contradict_it():
    reverse_prior = np.roll(np.eye(3), -1, axis=1) * 0.85 + 0.05
    videos = [[(0, 1), (1, 1), (2, 1), (0, 1)]] * 5
    zero_shot, fitted = (step_order.estimate_transitions(subset, 3, reverse_prior) for subset in ([], videos))
    assert zero_shot.argmax(1).tolist() == [2, 0, 1]
    assert fitted.argmax(1).tolist() == [1, 2, 0]
    assert fitted.sum(1) == pytest.approx(1)
    assert not fitted.diagonal().any()


def test_player_logs_load_completely_with_only_the_expected_columns(public_data):
    public_data("shrdlurn")
    logs = command_corpora.load_player_logs()
    assert (len(logs), sum(map(len, logs))) == (99, 7332)
    assert {key for log in logs for row in log for key in row} == {"before", "text", "after", "speaker"}
    assert sum(row["before"] == row["after"] for log in logs for row in log) == 340


def test_follower_exceeds_published_accuracy_on_development_players(public_data):
    public_data("shrdlurn")
    start = Follower().fit(worlds.experience("blocks", 2000))
    results = online_protocol.evaluate_online_in_parallel(start, command_corpora.load_player_logs()[::5], 1)
    assert sum(result.accuracy for result in results) / len(results) > 0.5


@pytest.mark.parametrize(
    ("load_tasks", "dataset", "sizes"),
    [
        (laps_tasks.load_re2_tasks, "laps-re2", [982, 500]),
        (laps_tasks.load_logo_tasks, "laps-logo", [200, 111]),
        (laps_tasks.load_scene_tasks, "laps-clevr", [212, 115]),
    ],
)
def test_synthesis_tasks_load_completely_without_names_or_programs(public_data, load_tasks, dataset, sizes):
    public_data(dataset)
    splits = [load_tasks(split, "synthetic") for split in ("train", "test")]
    assert [*map(len, splits)] == sizes
    assert all(row.keys() == {"task", "examples", "text"} and row["task"].isdigit() for row in splits[1])
    assert all(row["text"] for rows in splits for row in rows)


def test_string_groups_and_word_list_load_completely(public_data):
    public_data("strings")
    groups = command_corpora.load_string_groups()
    assert [len(group) for group in groups] == [10_000] * 5
    assert not any(row["text"].startswith("<") for row in groups[0])
    assert len(command_corpora.load_english_words()) == 63_875


def test_pickle_that_references_a_class_is_rejected(tmp_path, monkeypatch):
    (tmp_path / "strings/regexp").mkdir(parents=True)
    (tmp_path / "strings/regexp/regex_sessions_med.p").write_bytes(pickle.dumps(range(3)))
    monkeypatch.setenv("GROUNDLING_DATA", str(tmp_path))
    with pytest.raises(InputError, match="names the class"):
        command_corpora.load_string_groups()


def test_online_protocol_hides_each_target_until_it_is_evaluated():
    rows = [{"before": [0], "text": "guess", "after": [1000 + 37**index]} for index in range(6)]
    first, second = online_protocol.evaluate_online_in_parallel(Follower(), [rows, rows[:1] * 4], 2)
    assert first.is_correct == [False] * 6
    assert second.is_correct == [False, True, True, True]


def test_hapt_loads_completely_and_shuffling_preserves_segment_frames(public_data):
    public_data("hapt")
    rows = hapt.load_recordings()
    assert (len(rows), len({text for row in rows for *_, text in row["spans"]})) == (61, 12)
    shuffled_row = hapt.shuffle_segments(rows[0], 0)
    original_segments, shuffled_segments = (
        [(text, row["steps"][start:end].tobytes()) for start, end, text in row["spans"]]
        for row in (rows[0], shuffled_row)
    )
    assert original_segments != shuffled_segments
    assert sorted(original_segments) == sorted(shuffled_segments)


def test_run_trial_removes_all_labels_from_test_episodes():
    def segment_and_check_columns(train_items, test_items):
        assert [set(row) for row in train_items + test_items] == [{"episode", "fps", "steps", "plan"}] + [
            {"episode", "fps", "steps"}
        ] * 2
        return [row["spans"] for row in make_episodes(3)[1:]]

    assert (
        signal_protocol.run_trial(segment_and_check_columns, make_episodes(3), [0], timed=False)["accuracy"]
        == 1
    )


def test_gaussian_hsmm_baseline_segments_arm_episodes():
    assert (
        signal_protocol.run_trial(
            segment_with_gaussian_hsmm, list(arms.episodes(8, skills=10)), range(4), timed=True
        )["accuracy"]
        > 0.6
    )


def test_alfred_expert_trajectories_replay_successfully(public_data):
    public_data("alfred")
    trajectories = alfred_data.load_trajectories("valid_seen", 1)
    assert (
        household.HouseholdExperiment.from_trajectories(
            alfred_data.load_trajectories("train", 1, 16), trajectories
        ).replay_success_rate
        >= 0.95
    )
    assert set(alfred.build_episode_row(0, trajectories[0], False)) == {"episode", "goal", "actions", "plan"}


def test_segmenter_recovers_alfred_boundaries_from_plans_sorted_by_task(public_data):
    public_data("alfred")
    train_items = alfred_data.load_trajectories("train", 1, 4)
    test_items = alfred_data.load_trajectories("valid_seen", 1)
    rows = [
        alfred.build_episode_row(index, trajectory, index % 4 == 2)
        for index, trajectory in enumerate(train_items)
    ]
    predictions = (
        Segmenter(seed=10).fit(rows).predict(alfred.build_episode_row(0, test, False) for test in test_items)
    )
    is_exact = [
        [0, *(end for _, end, _ in row["spans"])] == test.boundaries
        for row, test in zip(predictions, test_items, strict=True)
    ]
    assert sum(is_exact) > 0.95 * len(is_exact)


def test_probe_images_and_snli_pairs_load_completely(public_data):
    for name in ("coco-panoptic-200", "coco-captions-80", "imagenet-sample-380", "snli-dev"):
        public_data(name)
    texts_by_image = probe_corpora.load_all_images()
    assert len(texts_by_image) == len({image.digest for image in texts_by_image}) == 660
    assert all(texts_by_image.values())
    assert [image.label for image in probe_corpora.load_imagenet_by_class() if "goldfish" in image.name] == [
        "1"
    ]
    assert len(probe_corpora.load_snli()) == 9_842


def test_coco_panoptic_masks_match_their_annotated_areas(public_data):
    public_data("coco-panoptic-200")
    directory, annotations = probe_corpora.get_panoptic_directories()
    annotation = json.loads((annotations / "panoptic_val2017.json").read_bytes())["annotations"][0]
    [image] = [image for image in list_image_sources(directory) if annotation["file_name"][:-4] in image.name]
    [[render_masks]] = read_masks([annotations], [image], "utf-8")
    [(segment_ids, concepts)] = render_masks(image.size, FULL_IMAGE_BOX)
    assert {segment_id: (segment_ids == segment_id).sum() for segment_id in concepts} == {
        segment["id"]: segment["area"] for segment in annotation["segments_info"]
    }
