"""Limiting the threads of native libraries."""

import sys
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any


@lru_cache(maxsize=1)
def _find_thread_pools(module_count: int) -> Any:
    """`module_count` is the cache key, because an import may load another BLAS, as SciPy's does."""
    import numpy  # noqa: F401 (only libraries that are loaded are found)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def limit_blas_threads() -> AbstractContextManager[Any]:
    """Use one BLAS thread. On small matrices more gain nothing, and they change the order of sums."""
    limit: AbstractContextManager[Any] = _find_thread_pools(len(sys.modules)).limit(limits=1, user_api="blas")
    return limit
