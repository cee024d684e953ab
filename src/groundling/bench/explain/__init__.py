"""Benchmarks of the Explainer."""
