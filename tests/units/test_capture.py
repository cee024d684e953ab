import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from planted import capture_activations, generate_images, make_convolutions, save_tiny_resnet, stack_pixels
from torch import nn

from groundling import InputError
from groundling.units.batch_sources import find_visible_box
from groundling.units.network import Network, open_network


def test_in_place_relu_does_not_alter_captured_activations():
    network = make_convolutions()
    images = generate_images(70)
    expected = network[0](stack_pixels(images)).detach().numpy()
    assert expected.min() < 0
    assert np.allclose(capture_activations(network, "0", images), expected, atol=1e-6)


@pytest.mark.parametrize("fails", [False, True])
def test_capture_restores_modes_hooks_weights_and_rng_state(fails):
    network = make_convolutions().train()
    network[3].eval()
    original_state = {name: value.clone() for name, value in network.state_dict().items()}
    rng_state = torch.get_rng_state()
    if fails:
        network[4].forward = lambda _: 1 / 0
        with pytest.raises(ZeroDivisionError):
            capture_activations(network, "2", generate_images(8))
    else:
        capture_activations(network, "2", generate_images(8))
    assert [module.training for module in network] == [True, True, True, False, True]
    assert not any(module._forward_hooks for module in network.modules())
    assert all(torch.equal(value, original_state[name]) for name, value in network.state_dict().items())
    assert torch.equal(rng_state, torch.get_rng_state())


class IrregularNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = nn.Linear(3, 2)
        self.twice = nn.ReLU()
        self.never = nn.ReLU()
        self.steps = nn.GRU(2, 7)
        self.root = nn.Identity()

    def forward(self, image):
        self.root(image.sub(0.15).sqrt())
        return self.steps(
            self.twice(self.twice(self.last(image.permute(0, 2, 3, 1))))[:, 0, :20].transpose(0, 1)
        )


def test_unit_axis_is_detected_for_channels_last_and_steps_first():
    assert capture_activations(IrregularNetwork(), "last", generate_images(4)).shape == (4, 2, 48, 48)
    assert capture_activations(IrregularNetwork(), "steps", generate_images(4)).shape[:2] == (4, 7)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("twice", "runs 2 times"),
        ("never", "never called"),
        ("step", "the nearest are steps, "),
        ("root", r"photo \d, root: unit \d is nan"),
    ],
)
def test_unusable_layer_raises_input_error(layer, message):
    with pytest.raises(InputError, match=message):
        capture_activations(IrregularNetwork(), layer, generate_images(8))


def test_find_visible_box_detects_crop_and_rejects_random_preprocessing(tmp_path):
    assert find_visible_box(open_network(save_tiny_resnet(tmp_path)), (64, 64)) == pytest.approx(
        (1 / 8, 1 / 8, 7 / 8, 7 / 8), abs=0.02
    )
    corner = Network(nn.Identity(), lambda image: torch.tensor(np.array(image)[10:, :30]))
    assert find_visible_box(corner, (60, 40)) == (0, 0.25, 0.5, 1)
    with pytest.raises(InputError, match="preprocessing is random"):
        find_visible_box(Network(nn.Identity(), lambda _: torch.rand(3, 8, 8)), (8, 8))


def test_incompatible_input_raises_input_error():
    with pytest.raises(InputError, match="the network fails on this input"):
        capture_activations(nn.Sequential(nn.Conv2d(1, 2, 1)), "0", [Image.new("RGB", (8, 8))] * 4)


def test_remote_code_runs_only_with_trust_remote_code(tmp_path, monkeypatch, cli):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    directory = save_tiny_resnet(tmp_path / "model")
    custom_config = '"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}'
    (directory / "config.json").write_text(
        (directory / "config.json").read_text().replace('"model_type": "resnet"', custom_config)
    )
    (directory / "own.py").write_text(
        "import pathlib, transformers\npathlib.Path('ran').touch()\nclass "
        "Config(transformers.ResNetConfig): pass\n"
    )
    result = cli("inspect", "--network", directory)
    assert result.status == 2
    assert "--trust-remote-code" in result.err
    assert not (tmp_path / "ran").exists()
    assert "resnet.encoder.stages.1 " in cli("inspect", "--network", directory, "--trust-remote-code").out
    assert (tmp_path / "ran").exists()
