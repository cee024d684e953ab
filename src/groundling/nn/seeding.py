"""Reproducible training of small networks, whatever the caller's own PyTorch settings."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def limit_torch_threads() -> Iterator[None]:
    """Use one thread, and flush subnormal numbers to zero.

    More threads gain little on small layers, and their number changes the order of sums. A saturated
    network produces many subnormals, which halve its speed.
    """
    threads, was_flushing = torch.get_num_threads(), sys.float_info.min / 2 == 0
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(was_flushing)


@contextmanager
def use_seed(*seeds: int) -> Iterator[None]:
    """Seed PyTorch's CPU generator from `seeds` and use one thread. Both are restored afterwards."""
    with limit_torch_threads(), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seeds[0] if len(seeds) == 1 else hash(seeds))
        yield
