"""Benchmarks of the Segmenter."""
