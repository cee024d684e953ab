"""Benchmarks that span several jobs: composition, speed and parallel scaling."""
