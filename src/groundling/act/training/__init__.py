"""Rollout collection, loss functions, the optimizer and the training loop."""
