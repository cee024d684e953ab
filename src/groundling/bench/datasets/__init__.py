"""Loaders and generators of the benchmarks' data sets."""
