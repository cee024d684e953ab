"""The patch kernels, against PyTorch."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from groundling.act.networks.patch_embedding import embed_patches

seeds = st.integers(0, 2**31)


@given(seeds, st.integers(1, 200), st.sampled_from([16, 48, 64]))
def test_embed_patches_and_its_gradient_match_pytorch(seed, count, width):
    generator = torch.Generator().manual_seed(seed)
    patches = torch.randint(256, (count, width), generator=generator, dtype=torch.uint8)
    weights, bias, output_grads = (
        torch.randint(-9, 9, shape, generator=generator) / 8 for shape in ((width, 16), (16,), (count, 16))
    )
    parameters = (weights.requires_grad_(), bias.requires_grad_())
    actual = embed_patches(patches, *parameters)
    expected = torch.relu(patches.float() @ weights + bias)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(outputs, parameters, output_grads) for outputs in (actual, expected))
    )
