"""Benchmarks of the Describer and of unit editing."""
