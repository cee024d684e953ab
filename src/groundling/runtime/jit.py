"""Decorators that compile Numba kernels."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numpy as np
from numba import njit

from groundling.runtime.kernel_cache import KernelCache

# In a kernel, this keeps a literal or a bool from being compiled as a type of its own.
int64: Callable[[Any], int] = np.int64  # type: ignore[assignment]


def _compile_cached[Result](function: Callable[..., Result], **options: Any) -> Callable[..., Result]:
    kernel: Any = njit(nogil=True, error_model="numpy", **options)(function)
    with suppress(RuntimeError):  # no directory is writable, so every process compiles it
        kernel._cache = KernelCache(kernel)
    return cast("Callable[..., Result]", kernel)


def jit[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Compiled on first use and cached on disk. Numba checks the arguments' types, not mypy."""
    return _compile_cached(function)


def jit_fastmath[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """As `jit`, for a reduction over finite numbers, which may then be reordered."""
    return _compile_cached(function, fastmath=True)


def jit_no_alloc[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """As `jit`, for a function that allocates nothing, so that calls need not count references."""
    return _compile_cached(function, _nrt=False)


def jit_inline[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """A part of a `jit_no_alloc` kernel. Python cannot call it, which spares it much of its compile time."""
    options: Any = {"_nrt": False, "forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    kernel: Callable[..., Result] = njit(error_model="numpy", **options)(function)
    return kernel
