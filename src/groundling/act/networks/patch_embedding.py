"""The first layer on pixels, relu(patches @ weights + bias) for uint8 patches, and its gradient.

A general matrix product would first convert every pixel to a float, and runs at a quarter of its peak
speed on so few output columns. These kernels convert one block at a time, and keep four rows of sums in
registers.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from groundling.act.networks.simd import SIMD_WIDTH, add_scaled, load_vector, store_vector
from groundling.data.array_types import Float32Array
from groundling.runtime.jit import jit_fastmath, jit_inline

PATCH_BLOCK_SIZE = 64  # patches


@jit_inline
def _accumulate_product(totals: Any, left: Any, right: Any) -> None:
    """totals += left @ right. `right` has `SIMD_WIDTH` columns, and len(left) is a multiple of 4."""
    for row in range(0, len(left), 4):
        sum_0 = load_vector(totals, row)
        sum_1 = load_vector(totals, row + 1)
        sum_2 = load_vector(totals, row + 2)
        sum_3 = load_vector(totals, row + 3)
        first_row = np.uint64(row)
        for index in range(len(right)):
            vector = load_vector(right, index)
            sum_0 = add_scaled(sum_0, left[first_row, index], vector)
            sum_1 = add_scaled(sum_1, left[first_row + np.uint64(1), index], vector)
            sum_2 = add_scaled(sum_2, left[first_row + np.uint64(2), index], vector)
            sum_3 = add_scaled(sum_3, left[first_row + np.uint64(3), index], vector)
        store_vector(totals, row, sum_0)
        store_vector(totals, row + 1, sum_1)
        store_vector(totals, row + 2, sum_2)
        store_vector(totals, row + 3, sum_3)


@jit_inline
def _copy_as_floats(source: Any, target: Any) -> None:
    for index in range(len(source)):
        target[index] = source[index]


@jit_fastmath
def _compute_forward(
    patches: NDArray[np.uint8], weights: Float32Array, bias: Float32Array, outputs: Float32Array
) -> None:
    block = np.zeros((PATCH_BLOCK_SIZE, len(weights)), np.float32)
    sums = np.empty((PATCH_BLOCK_SIZE, SIMD_WIDTH), np.float32)
    for start in range(0, len(patches), PATCH_BLOCK_SIZE):
        _copy_as_floats(patches[start : start + PATCH_BLOCK_SIZE].ravel(), block.ravel())
        for row in range(PATCH_BLOCK_SIZE):
            store_vector(sums, row, load_vector(bias, 0))
        _accumulate_product(sums, block, weights)
        target = outputs[start : start + PATCH_BLOCK_SIZE].ravel()
        flat_sums = sums.ravel()
        for index in range(len(target)):
            target[index] = max(flat_sums[index], np.float32(0))


@jit_fastmath
def _compute_backward(
    patches: NDArray[np.uint8], outputs: Float32Array, output_grads: Float32Array
) -> tuple[Float32Array, Float32Array]:
    """Return the weight gradient, and partial sums of the bias gradient to be added along axis 0."""
    block = np.zeros((PATCH_BLOCK_SIZE, patches.shape[1]), np.float32)
    relu_grads = np.empty((PATCH_BLOCK_SIZE, SIMD_WIDTH), np.float32)
    weight_grad = np.zeros((patches.shape[1], SIMD_WIDTH), np.float32)
    bias_grad = np.zeros(PATCH_BLOCK_SIZE * SIMD_WIDTH, np.float32)
    for start in range(0, len(patches), PATCH_BLOCK_SIZE):
        _copy_as_floats(patches[start : start + PATCH_BLOCK_SIZE].ravel(), block.ravel())
        block_outputs = outputs[start : start + PATCH_BLOCK_SIZE].ravel()
        block_grads = output_grads[start : start + PATCH_BLOCK_SIZE].ravel()
        flat_relu_grads = relu_grads.ravel()
        for index in range(len(block_outputs)):
            flat_relu_grads[index] = block_grads[index] * np.float32(block_outputs[index] > 0)
            bias_grad[index] += flat_relu_grads[index]
        _accumulate_product(weight_grad, block.T, relu_grads[: len(block_outputs) // SIMD_WIDTH])
    return weight_grad, bias_grad.reshape(PATCH_BLOCK_SIZE, SIMD_WIDTH)


class _PatchEmbeddingFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, patches: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
        outputs = torch.empty(len(patches), SIMD_WIDTH)
        _compute_forward(
            patches.numpy(),
            weights.detach().contiguous().numpy(),
            bias.detach().numpy()[None],
            outputs.numpy(),
        )
        context.save_for_backward(patches, outputs)
        return outputs

    @staticmethod
    def backward(context: Any, *output_grads: Tensor) -> tuple[None, Tensor, Tensor]:
        arrays = (tensor.detach().contiguous().numpy() for tensor in (*context.saved_tensors, *output_grads))
        weight_grad, bias_grad = _compute_backward(*arrays)
        return None, torch.from_numpy(weight_grad), torch.from_numpy(bias_grad.sum(0))


def embed_patches(patches: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    """Return `SIMD_WIDTH` features per row of `patches`: uint8 or floats, with a multiple of 4 columns."""
    if not patches.is_cpu or patches.dtype != torch.uint8:
        return torch.addmm(bias, patches.float(), weights).relu_()
    outputs: Tensor = _PatchEmbeddingFunction.apply(patches.contiguous(), weights, bias)
    return outputs
