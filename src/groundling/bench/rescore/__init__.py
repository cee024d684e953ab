"""Benchmarks of the Rescorer."""
