"""Reading demonstrations in the formats that users save."""

import io
import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from PIL import Image
from toy_envs import Doors

import groundling
from groundling import Agent, InputError
from groundling.act.envs.action_space import ActionSpec
from groundling.act.envs.demonstrations import Demonstrations
from groundling.act.envs.observations import ObservationSpec

SPECS = [
    ObservationSpec(["arm", "pose"], "numbers", [2]),
    ObservationSpec(["image"], "picture", [32, 32, 3], 0, 255),
]


EPISODES = {"go left": [0, 1, 2], "go right": [2, 0]}


def create_observation(mission, step):
    return {
        "mission": mission,
        "arm": {"pose": [step, 0.5]},
        "image": np.full((32, 32, 3), 50 * step, np.uint8),
    }


def check_demonstrations(data):
    demonstrations = Demonstrations.from_data(
        data, SPECS, "mission", ActionSpec.from_space(spaces.Discrete(3))
    )
    assert (demonstrations.actions.tolist(), demonstrations.episode_offsets.tolist()) == (
        [0, 1, 2, 2, 0],
        [0, 3, 5],
    )
    observations = demonstrations.get_observations(np.array([2, 4]))
    assert (list(observations["mission"]), observations["arm"]["pose"].tolist()) == (
        list(EPISODES),
        [[2, 0.5], [1, 0.5]],
    )
    assert observations["image"].mean(axis=(1, 2, 3)).tolist() == pytest.approx([100, 50], abs=2)


def create_step_rows():
    return [
        {"episode": mission, "step": step, "observation": create_observation(mission, step), "action": action}
        for mission, actions in EPISODES.items()
        for step, action in enumerate([*actions, None])
    ]


def test_rows_may_be_nested_or_flat_and_in_any_order(working_directory):
    check_demonstrations(create_step_rows())
    check_demonstrations(sorted(create_step_rows(), key=lambda row: -row["step"]))
    flat_rows = [
        {
            "episode": row["episode"],
            "mission": None if row["step"] else row["episode"],
            "action": row["action"],
        }
        | {"arm.pose": row["observation"]["arm"]["pose"], "image": row["observation"]["image"].tolist()}
        for row in create_step_rows()
    ]
    for name in ("steps.csv", "steps.parquet", "steps.jsonl", "steps.xlsx"):
        groundling.write(flat_rows, name)
        check_demonstrations(name)


def encode_jpeg(image):
    Image.fromarray(image).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


@pytest.mark.parametrize("storage", ["hdf5", "parquet"])
def test_minari_dataset_with_jpeg_images_is_read(storage, working_directory):
    (working_directory / "data").mkdir()
    (working_directory / "data/metadata.json").write_text(json.dumps({"data_format": storage}))
    for episode_index, (mission, actions) in enumerate(EPISODES.items()):
        observations = [create_observation(mission, step) for step in range(len(actions) + 1)]
        if storage == "parquet":
            (working_directory / f"data/{episode_index}").mkdir()
            table = pa.table(
                {
                    "observations": [
                        observation | {"image": encode_jpeg(observation["image"])}
                        for observation in observations
                    ],
                    "actions": [*actions, 0],
                }
            )
            pq.write_table(table, working_directory / f"data/{episode_index}/part-0.parquet")
            continue
        with h5py.File(working_directory / "data/main_data.hdf5", "a") as file:
            group = file.create_group(f"episode_{episode_index}")
            group["actions"] = actions
            group["observations/mission"] = [mission] * len(observations)
            group["observations/arm/pose"] = [observation["arm"]["pose"] for observation in observations]
            images = group.create_dataset(
                "observations/image", (len(observations),), h5py.vlen_dtype(np.uint8)
            )
            for index, observation in enumerate(observations):
                images[index] = np.frombuffer(encode_jpeg(observation["image"]), np.uint8)
    check_demonstrations(working_directory)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action": 7}, "row 1: this episode's action 7 is not in the action space"),
        ({"action": "left"}, "row 2: column 'action' holds numbers, but has 'left'"),
        ({"action": None}, "row 2: it has no action"),
        ({"noise": [1, 2, 3]}, r"row 2: noise is \[1, 2, 3\]"),
        ({"noise": None}, "row 2: it has no noise"),
    ],
)
def test_invalid_step_error_names_its_row(change, message):
    step = {"episode": 1, "mission": "go", "noise": [0, 0], "action": 1}
    with pytest.raises(InputError, match=message):
        Agent().fit(Doors, demos=[step, step | change, step])


def test_csv_with_title_semicolons_and_decimal_commas_is_read(working_directory):
    (working_directory / "steps.csv").write_text(
        "Recorded on Monday\nEpisode;Mission;Grip;Action\n\n1;go, now;0,25;-0,5\n;;1;1\n"
    )
    demonstrations = Demonstrations.from_data(
        "steps.csv",
        [ObservationSpec(["grip"], "numbers", [1])],
        "mission",
        ActionSpec.from_space(spaces.Box(-1, 1)),
    )
    assert (
        demonstrations.missions,
        demonstrations.columns["grip",].tolist(),
        demonstrations.actions.tolist(),
    ) == (
        ["go, now"],
        [[0.25], [1]],
        [[-0.5], [1]],
    )
