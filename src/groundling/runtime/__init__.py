"""Parallel work, hardware, compiled kernels and progress."""
