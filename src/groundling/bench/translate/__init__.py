"""Benchmarks of the Translator and of the structure metrics."""
