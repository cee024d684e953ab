import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from planted import OFFLINE, capture_activations, capture_layer, generate_images, stack_pixels
from torch import nn

from groundling import Explainer, InputError

SIZES = {
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 48,
    "patch_size": 8,
}


class PatchNetwork(nn.Module):
    """`early` gets the patches through `arrange`, and `late` gets those through `rearrange`."""

    def __init__(self, arrange, rearrange=lambda tokens: tokens):
        super().__init__()
        torch.manual_seed(0)
        self.projection = nn.Conv2d(3, 8, 8, 8)
        self.early = nn.Identity()
        self.late = nn.Identity()
        self.arrange = arrange
        self.rearrange = rearrange

    def forward(self, pixels):
        return self.late(self.rearrange(self.early(self.arrange(self.projection(pixels).flatten(2).mT))))


def insert_registers(tokens, index, count):
    return torch.cat([tokens[:, :index], torch.ones(len(tokens), count, 8), tokens[:, index:]], 1)


def assert_gives_patch_map(network, images):
    expected = network.projection(stack_pixels(images)).detach()
    assert np.allclose(capture_activations(network, "late", images), expected, atol=1e-6)


@pytest.mark.parametrize("size", [(48, 48), (64, 32), (44, 60)])
@pytest.mark.parametrize(("index", "count"), [(0, 0), (0, 1), (99, 4), (16, 1), (0, 13)])
def test_register_tokens_are_excluded_at_any_position(index, count, size):
    network = PatchNetwork(lambda tokens: insert_registers(tokens, index, count))
    assert_gives_patch_map(network, [image.resize(size) for image in generate_images(3)])


@settings(max_examples=8)
@given(st.integers(0, 1_000), st.booleans())
def test_any_fixed_permutation_is_undone(seed, is_late):
    order = np.random.default_rng(seed).permutation(38)
    steps = [lambda tokens: insert_registers(tokens, 0, 2), lambda tokens: tokens[:, order]]
    network = PatchNetwork(*steps) if is_late else PatchNetwork(lambda tokens: steps[1](steps[0](tokens)))
    assert_gives_patch_map(network, generate_images(3))


@pytest.mark.parametrize(
    "rearrange",
    [
        lambda tokens: tokens.mT,
        lambda tokens: tokens.transpose(0, 1),
        lambda tokens: tokens.flatten(0, 1),
        lambda tokens: tokens.unflatten(2, (2, 4)).transpose(1, 2),
        lambda tokens: tokens.unflatten(1, (4, 8)),
    ],
    ids=["features_first", "steps_first", "flattened", "heads", "channels_last"],
)
def test_other_axis_orders_give_the_same_map(rearrange):
    images = [image.resize((64, 32)) for image in generate_images(3)]
    assert_gives_patch_map(PatchNetwork(lambda tokens: tokens, rearrange), images)


@pytest.mark.parametrize(
    ("name", "marker_count"), [("ViT", 1), ("Dinov2WithRegisters", 5), ("SiglipVision", 0)]
)
def test_last_layer_of_a_transformer_keeps_the_order_of_its_patches(name, marker_count):
    torch.manual_seed(0)
    network = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**SIZES)).eval()
    images = generate_images(3)
    layer = "post_layernorm" if name == "SiglipVision" else "layernorm"
    expected = network(stack_pixels(images)).last_hidden_state.detach()[:, marker_count:].mT
    assert np.allclose(capture_activations(network, layer, images), expected.unflatten(2, (6, 6)), atol=1e-5)


@pytest.mark.parametrize("mask_ratio", [0.0, 0.75])
def test_randomly_shuffled_patches_raise_input_error(mask_ratio):
    network = transformers.ViTMAEModel(transformers.ViTMAEConfig(mask_ratio=mask_ratio, **SIZES))
    with pytest.raises(InputError, match=r"layer layernorm cannot be studied.*shuffles"):
        capture_layer(network, "layernorm", generate_images(3))


def test_patches_sorted_by_content_raise_input_error():
    def sort_tokens(tokens):
        return tokens.take_along_dim(tokens[..., :1].argsort(1), 1)

    with pytest.raises(InputError, match="no fixed positions"):
        capture_layer(PatchNetwork(lambda tokens: tokens, sort_tokens), "late", generate_images(3))


def test_queries_are_not_mistaken_for_a_grid():
    weights = torch.rand(16, 36, generator=torch.Generator().manual_seed(0))
    network = PatchNetwork(lambda tokens: tokens, lambda tokens: weights @ tokens)
    images = generate_images(3)
    layer = capture_layer(network, "late", images)
    assert layer.activations.is_flat and "maximum" in layer.probe.notes[0]


def test_region_of_an_edit_follows_the_patch_order():
    network = PatchNetwork(lambda tokens: insert_registers(tokens.flip(1), 99, 4))
    images = generate_images(12)
    job = Explainer(network=network, layer="late", **OFFLINE).fit(images)
    expected = network(stack_pixels(images))
    with job.editor(job.rows[:1]).on((0, 0, 1, 0.5)):
        is_changed = (network(stack_pixels(images)) != expected).any(0)
    assert is_changed.nonzero().tolist() == [[token, 0] for token in range(18, 36)]
