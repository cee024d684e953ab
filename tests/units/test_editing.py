import numpy as np
import pytest
import safetensors.torch
import torch
from planted import OFFLINE, generate_images, get_painted_settings, save_tiny_resnet
from torch import nn

import groundling
from groundling import Describer, InputError
from groundling.data.images.sources import ImageSource
from groundling.units.network import open_network
from groundling.worlds import shapes

COLOR_NAMES = list(shapes.COLORS)


@pytest.fixture(scope="module")
def describer():
    return Describer(**get_painted_settings(crops=0)).fit(generate_images(120))


def make_labeled_images(count, seed=1):
    return [
        ImageSource(f"{COLOR_NAMES.index(scene.colour)}/{index}", scene.picture)
        for index, scene in enumerate(shapes.scenes(count, seed))
    ]


def test_choose_respects_max_loss_and_leaves_network_unchanged(describer):
    editor = describer.editor(describer.find(["green", "blue"]))
    images = make_labeled_images(80)
    assert editor.choose(images).units == [("1", 4)]  # the only one that the head does not read
    assert len(editor.choose(images, max_loss=1).units) == 3
    blue_fraction = sum(image.label == "2" for image in images) / 80
    assert editor.compute_ablation_accuracies(images, [[("1", 2)], []]) == pytest.approx(
        [1 - blue_fraction, 1]
    )
    assert not any(
        "forward" in vars(module) or module._forward_hooks for module in editor.network.module.modules()
    )


def test_choose_with_challenge_selects_only_misleading_units(describer):
    def add_yellow_stripe(image):
        edited = image.load_crop((48, 48))
        edited.paste(shapes.COLORS["yellow"], (0, 0, 48, 6))
        return ImageSource(image.name, edited)

    clean = [image for image in make_labeled_images(80) if image.label != "3"]
    assert describer.editor(describer.rows).choose(clean, [*map(add_yellow_stripe, clean)]).units == [
        ("1", 3)
    ]


@pytest.mark.parametrize(
    "layer", ["resnet.encoder.stages.1", "resnet.embedder", "resnet.embedder.embedder.convolution"]
)
def test_exported_weights_match_hook_ablation(tmp_path, layer):
    images = generate_images(12)
    batch = torch.randn(5, 3, 32, 32)
    describer = Describer(
        network=save_tiny_resnet(tmp_path / "model", depth=12), layer=layer, crops=0, **OFFLINE
    ).fit(images)
    editor = describer.editor(describer.rows[:2])
    editor.export(tmp_path / "edited", images)
    before = editor.network(batch)
    with editor.off():
        expected = editor.network(batch)
    assert not torch.allclose(before, expected)
    assert torch.allclose(open_network(tmp_path / "edited")(batch), expected, atol=1e-5)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Conv2d(3, 3, 1)

    def forward(self, pixels):
        return pixels + self.branch(pixels)


def test_export_of_residual_stream_units_raises_input_error(tmp_path):
    describer = Describer(network=nn.Sequential(Residual()), layer="0", crops=0, **OFFLINE).fit(
        generate_images(12)
    )
    with pytest.raises(InputError, match="no weight can switch off"):
        describer.editor(describer.rows[:1]).export(tmp_path / "weights.safetensors", generate_images(4))
    assert not list(tmp_path.iterdir())


def test_editor_of_loaded_model_requires_matching_weights(describer, tmp_path):
    describer.save(tmp_path / "model")
    loaded = groundling.load(tmp_path / "model")
    with pytest.raises(InputError, match="no network was given"):
        loaded.editor([])
    loaded.network = shapes.painted_network()
    loaded.editor(loaded.find("yellow")).export(tmp_path / "weights.safetensors", generate_images(4))
    loaded.network.load_state_dict(safetensors.torch.load_file(tmp_path / "weights.safetensors"))
    assert not loaded.network[1].weight[3].any()
    with pytest.raises(InputError, match="weights are not those"):
        loaded.editor([])


def test_generate_activates_described_units_in_a_region():
    output_layer = nn.Conv2d(3, 3, 1)
    output_layer.load_state_dict({"weight": 2 * torch.eye(3)[..., None, None], "bias": -torch.ones(3)})
    network = nn.Sequential(nn.Unflatten(1, (3, 4, 4)), nn.Upsample(scale_factor=4), output_layer)
    rng = np.random.default_rng(0)
    latents = (np.eye(3)[rng.integers(3, size=90), :, None] * (rng.random((90, 1, 16)) < 0.5)).reshape(90, -1)
    describer = Describer(network=network, layer="0", **OFFLINE).fit(latents)
    assert [row["text"] for row in describer.rows] == ["red", "green", "blue"]
    before, after = describer.editor(describer.find("green")).generate(latents[:5], (0, 0, 0.5, 0.25))
    before[:, :4, :8, 1] = 255
    assert (after == before).all()
