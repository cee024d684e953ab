"""Benchmarks of the Follower."""
