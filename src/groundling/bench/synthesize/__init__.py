"""Benchmarks of the Synthesizer and of library ranking."""
