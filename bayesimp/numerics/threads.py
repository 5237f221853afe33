"""Using the cores, with BLAS kept to one thread.

The order in which BLAS adds depends on its threads, so draws would differ between machines, and
the chains use the cores anyway.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np
import scipy.linalg  # noqa: F401  (its BLAS has to be loaded to be found)
from threadpoolctl import ThreadpoolController

from bayesimp.progress.tracking import track_items
from bayesimp.resource_limits import get_cpu_count

# On a shorter table, threads would only contend for the interpreter.
MIN_THREADED_ROWS = 100_000
MAX_THREADS = 8
# A task takes up to 1 kB for each row, so more than two run at once only on this many in total.
MAX_CONCURRENT_ROWS = 2_000_000

_get_controller = cache(ThreadpoolController)
_lock = threading.Lock()
_limit_stack = ExitStack()
_limit_owners = set[object]()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """The limit is process-wide, so it lasts until the last of several fits has ended."""
    owner = object()
    # Having freed a block this large, glibc keeps smaller ones instead of returning each to the
    # system, whose page faults would double the time of the arithmetic that follows.
    np.empty(31 << 20, np.uint8)
    with _lock:
        if not _limit_owners:
            _limit_stack.enter_context(_get_controller().limit(limits=1, user_api="blas"))
        _limit_owners.add(owner)
    try:
        yield
    finally:
        with _lock:
            _limit_owners.remove(owner)
            if not _limit_owners:
                _limit_stack.close()


def map_in_threads[T, R](
    function: Callable[[T], R], items: Sequence[T], max_threads: int = MAX_THREADS
) -> list[R]:
    """Map over threads, for work that NumPy does outside the interpreter's lock."""
    with limit_blas_threads():
        if len(items) == 1:
            return [function(items[0])]
        pool = ThreadPoolExecutor(min(get_cpu_count(), max_threads))
        try:
            futures = [pool.submit(function, item) for item in items]
            return [future.result() for future in track_items(futures, "batches")]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def map_by_table_size[T, R](
    function: Callable[[T], R], items: Sequence[T], row_count: int, chunk_count: int = 1
) -> list[R]:
    """Map over threads if `function` works on a long table, and otherwise in this thread.

    Each item reads one of `chunk_count` equal parts of the `row_count` rows.
    """
    if row_count < MIN_THREADED_ROWS:
        return list(map(function, items))
    max_threads = min(max(MAX_CONCURRENT_ROWS * chunk_count // row_count, 2), MAX_THREADS)
    return map_in_threads(function, items, max_threads)
