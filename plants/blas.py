"""A limit of one thread on the BLAS libraries of NumPy and SciPy.

OpenBLAS runs some routines in threads at any size. On the small matrices of a process, they
busy-wait for longer than they work, and SLSQP's rounding then depends on the thread count.
"""

import functools
import importlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

lazy import threadpoolctl

_LOCK = threading.Lock()
_active_limits: list[Any] = []  # the first one restores the original thread counts


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Use one BLAS thread in this process, until the last concurrent limit ends."""
    with _LOCK:
        _active_limits.append(_find_blas_libraries().limit(limits=1))
    try:
        yield
    finally:
        with _LOCK:
            _active_limits.pop().restore_original_limits()


@functools.cache
def _find_blas_libraries() -> Any:
    importlib.import_module("scipy.linalg")  # only loaded libraries are found
    return threadpoolctl.ThreadpoolController().select(user_api="blas")
