"""Benchmarks of the Matcher."""
