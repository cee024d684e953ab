"""Benchmarks of the Agent."""
