"""The SOAP optimizer, on a flat parameter vector."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from groundling.nn.weights import get_stored_key

MAX_GRADIENT_NORM = 1.0
BETA_1 = 0.9
BETA_2 = 0.99
WEIGHT_DECAY = 0.03
# Strong decay keeps unneeded word-order weights at zero, where they add no noise to new phrases.
WORD_ORDER_WEIGHT_DECAY = 1.0
MIN_MATRIX_ROWS = 8
MAX_PRECONDITIONED_SIZE = 130
BASIS_UPDATE_INTERVAL = 20


def flatten_parameters(network: nn.Module) -> tuple[Tensor, Tensor]:
    """Make the parameters views of one vector and their gradients views of another, and return both."""
    parameters = list(network.parameters())
    weights = nn.utils.parameters_to_vector(parameters).detach()
    gradient = torch.zeros_like(weights)
    sizes = [parameter.numel() for parameter in parameters]
    for parameter, weight_view, gradient_view in zip(
        parameters, torch.split(weights, sizes), torch.split(gradient, sizes), strict=True
    ):
        parameter.data = weight_view.view(parameter.shape)
        parameter.grad = gradient_view.view(parameter.shape)
    return weights, gradient


class SoapOptimizer:
    """Adam in the eigenbasis of each weight matrix's gradient covariance (Vyas et al., 2024).

    On small layers the rotations are cheap, and save many steps. Axes longer than
    `MAX_PRECONDITIONED_SIZE` are not rotated.
    """

    def __init__(self, network: nn.Module) -> None:
        self.weights, _ = flatten_parameters(network)
        self.param_groups: list[dict[str, Any]] = [{"params": [self.weights]}]
        self.state: defaultdict[Tensor, Any] = defaultdict(dict)
        # Each is (a matrix's slice of the flat weights, its row count, the axis to precondition).
        self._preconditioned_axes: list[tuple[slice, int, int]] = []
        self._weight_decay = torch.zeros_like(self.weights)
        start = 0
        for path, parameter in network.named_parameters():
            key = get_stored_key(network, path)  # unlike `path`, it survives renaming an attribute
            span = slice(start, start + parameter.numel())
            start = span.stop
            if key.endswith("colouring"):  # `MissionEncoder.context_weights`
                self._weight_decay[span] = WORD_ORDER_WEIGHT_DECAY
            elif parameter.ndim > 1 and "embedding" not in key and len(parameter) > MIN_MATRIX_ROWS:
                self._weight_decay[span] = WEIGHT_DECAY
                shape = parameter.flatten(1).shape
                self._preconditioned_axes += [
                    (span, shape[0], axis) for axis in (0, 1) if shape[axis] <= MAX_PRECONDITIONED_SIZE
                ]

    def apply_gradient(self, gradient: Tensor, learning_rate: float) -> None:
        state = self.state[self.weights]
        if not state:
            state.update(
                count=torch.zeros(()), mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient)
            )
        step_count = int(state["count"].add_(1))
        gradient = gradient * (MAX_GRADIENT_NORM / max(float(gradient.norm()), MAX_GRADIENT_NORM))
        self._update_preconditioners(gradient, step_count)
        gradient_and_momentum = torch.stack([gradient, state["mean"].lerp_(gradient, 1 - BETA_1)])
        self._change_basis(gradient_and_momentum, inverse=False)
        rotated_gradient, rotated_momentum = gradient_and_momentum
        second_moment = state["square"].lerp_(rotated_gradient**2, 1 - BETA_2) / (1 - BETA_2**step_count)
        update = (rotated_momentum / second_moment.sqrt_().add_(1e-7))[None]
        self._change_basis(update, inverse=True)
        self.weights.addcmul_(self.weights, self._weight_decay, value=-learning_rate).sub_(
            update[0], alpha=learning_rate / (1 - BETA_1**step_count)
        )

    def _update_preconditioners(self, gradient: Tensor, step_count: int) -> None:
        """Update each axis's gradient covariance, and periodically its basis by one power iteration."""
        if step_count >= BASIS_UPDATE_INTERVAL and step_count % 2:
            return
        state = self.state[self.weights]
        for index, (span, row_count, axis) in enumerate(self._preconditioned_axes):
            matrix = gradient[span].view(row_count, -1).movedim(axis, 0)
            covariance_key = f"covariance{index}"
            basis_key = f"basis{index}"
            if step_count == 1:
                state[covariance_key] = matrix @ matrix.T
                state[basis_key] = (
                    torch.linalg.eigh(state[covariance_key].double())[1].flip(1).float().contiguous()
                )
            state[covariance_key].addmm_(matrix, matrix.T, beta=0.97)
            if step_count in (3, 6, 12) or step_count % BASIS_UPDATE_INTERVAL == 0:
                product = state[covariance_key] @ state[basis_key]
                second_moments = state["square"][span].view(row_count, -1)
                order = (state[basis_key] * product).sum(0).argsort(descending=True)
                second_moments.copy_(second_moments.index_select(axis, order))
                state[basis_key] = torch.linalg.qr(product[:, order])[0].contiguous()

    def _change_basis(self, vectors: Tensor, inverse: bool) -> None:
        state = self.state[self.weights]
        for index, (span, row_count, axis) in enumerate(self._preconditioned_axes):
            matrices = vectors[:, span].view(len(vectors), row_count, -1)
            basis = state[f"basis{index}"]
            basis = basis.T if inverse else basis
            matrices.copy_(matrices @ basis if axis else basis.T @ matrices)
