import sys

import numpy as np
import pytest
import safetensors.torch
from cli_output import parse_output_rows
from PIL import Image
from planted import generate_images, list_signed_concepts, make_concept_table, save_tiny_resnet

import groundling
from groundling.worlds import shapes

OFFLINE_OPTIONS = ("--pretrained", "colours", "--encoder", "words")
NETWORK_OPTIONS = ("--network", "groundling.worlds.shapes:painted_network")
SHAPES_ARGUMENTS = ("photos", *NETWORK_OPTIONS, "--layer", "1", *OFFLINE_OPTIONS)


@pytest.fixture
def image_directory(working_directory):
    for index, scene in enumerate(shapes.scenes(80)):
        directory = working_directory / "photos" / str([*shapes.COLORS].index(scene.colour))
        directory.mkdir(parents=True, exist_ok=True)
        scene.picture.save(directory / f"<b>{index}.png")


@pytest.fixture
def concept_tables(working_directory):
    for name, seed in (("a", 0), ("b", 1)):
        rows, activations = make_concept_table(300, seed)
        groundling.write(rows, f"{name}.csv")
        np.save(f"{name}.npy", activations)


@pytest.mark.parametrize("output", ["units.csv", "units.parquet", "units.xlsx"])
def test_explain_fits_activation_files_and_applies_the_saved_model(cli, concept_tables, output):
    test_options = ("--test", "b.csv", "--test-activations", "b.npy")
    assert (
        "test\n"
        in cli(
            "explain", "--activations", "a.npy", "a.csv", "-o", output, "--save", "model", *test_options
        ).err
    )
    rows = list(groundling.read(output))
    assert [list_signed_concepts(rows[0]["formula"]), rows[1]["formula"], rows[2]["formula"]] == [
        ["-blue", "river", "water"],
        "sky",
        None,
    ]
    assert (
        parse_output_rows(cli("explain", "--model", "model", "--activations", "b.npy", "b.csv"))[0][
            "iou_held_out"
        ]
        == 1
    )
    assert "4 units" in cli("inspect", "a.npy").out
    assert "a model for explain" in cli("inspect", "model").out


def test_units_finds_removes_and_reports_described_units(cli, image_directory, working_directory):
    assert cli("describe", *SHAPES_ARGUMENTS, "--save", "words", "-o", "words.parquet").status == 0
    assert groundling.read("words.parquet")[4]["weights"].keys() == {"red", "blue"}
    assert (
        "flip_rate"
        in cli(
            "explain",
            *SHAPES_ARGUMENTS,
            "--save",
            "formulas",
            "--analyse",
            "--folds",
            2,
            "--report",
            "e.html",
        ).err
    )
    matching_rows = parse_output_rows(
        cli("units", "words", "formulas", "--find", "yellow", "--report", "units.html")
    )
    assert [(row["unit"], row["text"], row["formula"]) for row in matching_rows] == [(3, "yellow", "yellow")]
    html = (working_directory / "units.html").read_text()
    assert (html.count("<article"), "<b>" in html, str(working_directory) in html) == (6, False, False)
    removal_options = ("--remove", "--validation", "photos", "--export", "edited.safetensors")
    rows = parse_output_rows(cli("units", "words", "--find", "blue", *removal_options, *NETWORK_OPTIONS))
    assert {row["unit"]: row["removed"] for row in rows} == {2: False, 4: True}
    weights = safetensors.torch.load_file("edited.safetensors")["1.weight"]
    assert weights.any(1).flatten().tolist() == [1, 1, 1, 1, 0, 0]


def test_force_on_steers_a_generator_from_the_working_directory(cli, working_directory, monkeypatch):
    monkeypatch.delitem(sys.modules, "painter", raising=False)
    (working_directory / "painter.py").write_text(
        "from torch import nn\nnet = nn.Sequential(nn.Unflatten(1, (3, 4, 4)), nn.ReLU())"
    )
    rng = np.random.default_rng(0)
    np.save(
        "z.npy",
        (np.eye(3)[rng.integers(3, size=60), :, None] * (rng.random((60, 1, 16)) < 0.5)).reshape(60, -1),
    )
    assert (
        cli(
            "describe",
            "z.npy",
            "--network",
            "painter:net",
            "--layer",
            "0",
            "--save",
            "model",
            *OFFLINE_OPTIONS,
        ).status
        == 0
    )
    steering_options = ("--force-on", "--inputs", "z.npy", "--region", "0,0,1,0.5", "--export", "out.png")
    assert (
        len(
            parse_output_rows(
                cli("units", "model", "--find", "blue", "--network", "painter:net", *steering_options)
            )
        )
        == 1
    )
    before, after = np.split(np.array(Image.open("out.png")), 2)
    before[:2, :, 2] = 255
    assert (before == after).all()


def test_local_network_lists_its_layers_and_uses_class_names_as_labels(cli, working_directory):
    save_tiny_resnet(working_directory / "net")
    assert "ResNetStage  16 x 4 x 4" in cli("inspect", "--network", "net").out
    for index, image in enumerate(generate_images(12)):
        directory = working_directory / "photos" / ("Crimson", "blue")[index % 2]
        directory.mkdir(parents=True, exist_ok=True)
        image.save(directory / f"{index}.jpg")
    assert (
        "resnet.encoder.stages.1,"
        in cli("explain", "photos", "--network", "net", "--layer", "stages.1", *OFFLINE_OPTIONS).err
    )
    outcome = cli(
        "explain", "photos", "--network", "net", "--layer", "resnet.pooler", "--analyse", *OFFLINE_OPTIONS
    )
    assert len(parse_output_rows(outcome)) == 16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("explain", "photos"), "no network was given"),
        (("explain", "photos", *NETWORK_OPTIONS), "no layer was given"),
        (("explain", "nowhere", *NETWORK_OPTIONS), "no such file or folder"),
        (("explain", *SHAPES_ARGUMENTS, "--activations", "a.npy"), "both a network and activations"),
        (("explain", *SHAPES_ARGUMENTS, "-o", "photos/units.csv"), "would overwrite or alter"),
        (
            ("explain", "a.csv", "--activations", "a.npy", "--report", "a.npy", "--force"),
            "would overwrite or alter",
        ),
        (("explain", *SHAPES_ARGUMENTS, "--concepts", "a.csv"), "do not match the 80 photos"),
        (("explain", *SHAPES_ARGUMENTS, "--method", "optimal", "--length", 9), "give 1 to 4"),
        (("explain", "photos", "--network", "absent:net", "--layer", "1"), "no module 'absent'"),
        (("explain", "photos", "--network", "photos", "--layer", "1"), "cannot be loaded"),
        (("describe", "a.csv", "--activations", "a.npy"), "needs a folder of photos"),
        (("describe", *SHAPES_ARGUMENTS, "--method", "milan"), "--descriptions or --captioner"),
        (("units", "photos"), "there is no model here"),
        (("units", "model", "--find", "x", "--remove"), "--validation"),
        (("inspect",), "either a path, --network or --domain"),
    ],
)
def test_invalid_arguments_print_one_line(cli, image_directory, concept_tables, arguments, message):
    outcome = cli(*arguments)
    assert (outcome.status, outcome.err.count("\n")) == (2, 1)
    assert message in outcome.err


def test_error_names_the_unreadable_image(cli, image_directory, working_directory):
    (working_directory / "photos/2/broken.jpg").write_bytes(b"no")
    for arguments in (("describe", *SHAPES_ARGUMENTS), ("inspect", "photos")):
        assert "broken.jpg: this cannot be read" in cli(*arguments).err


@pytest.mark.parametrize("job", ["explain", "describe"])
def test_demo_recovers_the_ground_truth_units(cli, job):
    lines = [line.split() for line in cli("demo", job).out.splitlines()]
    assert all([str(unit), color] in [line[:2] for line in lines] for unit, color in enumerate(shapes.COLORS))
