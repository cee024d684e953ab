import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from planted import (
    OFFLINE,
    capture_activations,
    generate_images,
    make_convolutions,
    save_tiny_resnet,
    stack_pixels,
)
from torch import nn

from groundling import Explainer
from groundling.data.images.sources import ImageSource
from groundling.units import activation_cache, capture
from groundling.units.activation_cache import ActivationCache
from groundling.worlds import shapes

# The first examples are black, so no change below affects them.
IMAGES = [Image.new("RGB", generate_images(1)[0].size)] * 4 + generate_images(12)


@pytest.fixture(autouse=True)
def written_counts(monkeypatch, tmp_path):
    """The number of examples in each chunk that was computed."""
    monkeypatch.setenv("GROUNDLING_CACHE", str(tmp_path / "cache"))
    counts = []
    write_chunk = ActivationCache.write_chunk

    def record_chunk(self, key, values):
        counts.append(values.shape[1])
        return write_chunk(self, key, values)

    monkeypatch.setattr(ActivationCache, "write_chunk", record_chunk)
    return counts


def make_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 5, 3, 4, bias=False), nn.LeakyReLU(), nn.Identity())


def assert_is_current(network, images=IMAGES):
    expected = network(stack_pixels(images)).detach()
    assert np.allclose(capture_activations(network, "2", images), expected, atol=1e-6)


def test_unchanged_network_and_inputs_reuse_activations(written_counts):
    assert_is_current(make_network())
    assert_is_current(make_network())
    assert written_counts == [16]
    assert_is_current(make_network(), [*IMAGES[:-1], *generate_images(1, seed=9)])
    assert written_counts == [16, 16]


def test_another_process_reuses_activations(tmp_path):
    script = "import planted, sys\n"
    script += "planted.capture_layer(sys.argv[1], 'resnet.encoder', planted.generate_images(8))"
    directory = save_tiny_resnet(tmp_path / "model")
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.run([sys.executable, "-c", script, directory], env=environment, check=True)
    assert len([*(tmp_path / "cache" / "activations").iterdir()]) == 1


def scale_output(module, _inputs, output):
    return 2 * output if isinstance(module, nn.LeakyReLU) else output


@pytest.mark.parametrize(
    "change",
    [
        lambda network, _: network[0].weight.data.mul_(2),
        lambda network, _: setattr(network[1], "negative_slope", 0.5),
        lambda network, _: setattr(network[1], "forward", torch.tanh),
        lambda network, _: network[1].register_forward_hook(scale_output),
        lambda network, _: network[1].register_forward_pre_hook(lambda _module, inputs: 2 * inputs[0]),
        lambda _, patch: patch.setattr(nn.LeakyReLU, "forward", lambda _self, inputs: inputs.abs()),
        lambda _, patch: patch.setattr(nn.functional, "leaky_relu", lambda inputs, *_options: inputs.abs()),
    ],
    ids=["weights", "attribute", "forward", "hook", "pre_hook", "class", "function"],
)
def test_changed_network_is_run_again_and_does_not_pollute_the_cache(change):
    assert_is_current(network := make_network())
    with pytest.MonkeyPatch.context() as patch:
        change(network, patch)
        assert_is_current(network)
    assert_is_current(make_network())


def test_global_hook_disables_the_cache():
    assert_is_current(network := make_network())
    with nn.modules.module.register_module_forward_hook(scale_output):
        assert_is_current(network)
    assert_is_current(network)


def test_user_module_is_never_cached_and_leaves_no_file(tmp_path):
    settings = {"scale": 1}

    class Scale(nn.Module):
        def forward(self, inputs):
            return settings["scale"] * inputs

    network = make_network()
    network[1] = Scale()
    assert_is_current(network)
    settings["scale"] = 3
    assert_is_current(network)
    assert not [*(tmp_path / "cache" / "activations").iterdir()]


def test_changed_preprocessing_is_run_again():
    network = make_network()
    first, second = (
        capture_activations(
            (network, lambda image, scale=scale: scale * stack_pixels([image])[0]), "2", IMAGES
        )
        for scale in (1, 2)
    )
    assert first.any() and np.allclose(second, 2 * first, atol=1e-6)


def test_edit_applies_inside_its_block_only():
    network = shapes.painted_network()
    images = IMAGES[:4] + generate_images(60)
    upstream = Explainer(network=network, layer="0", **OFFLINE).fit(images)

    def explain_green_unit():
        return Explainer(network=network, layer="1", **OFFLINE).fit(images).rows[1]["formula"]

    assert explain_green_unit() == "green"
    with upstream.editor([upstream.rows[1]]).off():
        assert explain_green_unit() is None
    assert explain_green_unit() == "green"


def test_second_fit_loads_the_changed_files_of_a_model_directory(tmp_path):
    job = Explainer(network=save_tiny_resnet(tmp_path / "model"), layer="resnet.encoder", **OFFLINE)
    first_rows = job.fit(IMAGES).rows
    expected = Explainer(
        network=save_tiny_resnet(tmp_path / "model", depth=3), layer="resnet.encoder", **OFFLINE
    )
    assert job.fit(IMAGES).rows == expected.fit(IMAGES).rows != first_rows


def test_noise_does_not_depend_on_which_chunks_are_cached(monkeypatch, tmp_path):
    monkeypatch.setattr(capture, "MAX_CHUNK_EXAMPLES", 64)
    network = nn.Sequential(nn.FractionalMaxPool2d(2, output_size=9))
    images = generate_images(150)
    expected = capture_activations(network, "0", images)
    paths = sorted((tmp_path / "cache" / "activations").iterdir(), key=lambda path: path.stat().st_size)
    paths[0].unlink()
    assert np.array_equal(capture_activations(network, "0", images), expected)


def test_interrupted_capture_resumes_and_old_files_are_evicted(monkeypatch, tmp_path, written_counts):
    monkeypatch.setattr(capture, "MAX_CHUNK_EXAMPLES", 64)
    network = make_convolutions()
    images = generate_images(150)

    def interrupt_second_chunk(image):
        if written_counts == [64]:
            raise KeyboardInterrupt
        return stack_pixels([image])[0]

    with pytest.raises(KeyboardInterrupt):
        capture_activations((network, interrupt_second_chunk), "0", images)
    capture_activations(network, "0", images)
    assert written_counts == [64, 64, 22]
    assert (tmp_path / "cache" / "activations").stat().st_mode & 0o077 == 0
    monkeypatch.setattr(activation_cache, "MAX_CACHE_BYTES", 0)
    capture_activations(network, "1", images[:10])
    assert len([*(tmp_path / "cache" / "activations").iterdir()]) == 1


def test_digest_of_an_image_in_memory_includes_its_orientation():
    upright = generate_images(1)[0]
    rotated = generate_images(1)[0]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    rotated.info["exif"] = exif.tobytes()
    assert ImageSource("", upright).digest != ImageSource("", rotated).digest
