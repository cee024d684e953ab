"""The SOAP optimizer, against Adam."""

import torch

from groundling.act.training.soap import SoapOptimizer


def fit_linear_layer(inputs, targets, make_step):
    layer = torch.nn.Linear(inputs.shape[1], targets.shape[1], bias=False)
    torch.nn.init.zeros_(layer.weight)
    step = make_step(layer)
    for _ in range(60):
        [layer.weight.grad] = torch.autograd.grad(((layer(inputs) - targets) ** 2).mean(), layer.weight)
        step()
    return layer(inputs).detach()


def create_soap_step(layer):
    optimizer = SoapOptimizer(layer)
    return lambda: optimizer.apply_gradient(layer.weight.grad.ravel(), 0.01)


def test_soap_equals_adam_without_preconditioned_axes():
    inputs, targets = torch.randn(2, 50, 4, generator=torch.Generator().manual_seed(0)) / 2
    adam_outputs = fit_linear_layer(
        inputs, targets, lambda layer: torch.optim.Adam(layer.parameters(), 0.01, (0.9, 0.99), 1e-7).step
    )
    torch.testing.assert_close(fit_linear_layer(inputs, targets, create_soap_step), adam_outputs)


def test_soap_is_invariant_to_input_rotation():
    inputs, true_weights, random_matrix = torch.randn(3, 12, 12, generator=torch.Generator().manual_seed(0))
    targets = inputs @ true_weights / 10
    outputs, rotated_outputs = (
        fit_linear_layer(features, targets, create_soap_step)
        for features in (inputs, inputs @ torch.linalg.qr(random_matrix)[0])
    )
    assert (outputs - rotated_outputs).norm() < 0.02 * targets.norm()
    assert (outputs - targets).norm() < 0.1 * targets.norm()
