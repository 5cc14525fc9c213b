"""Numerical work on all cores, with results that do not depend on how many there are.

BLAS's own threads cut a sum by their number, and spin while they wait for one that has lost its
core. So BLAS gets one thread, and ours take fixed tasks as they come free.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from threadpoolctl import ThreadpoolController

T = TypeVar("T")
R = TypeVar("R")

_pool: ContextVar[ThreadPoolExecutor | None] = ContextVar("pool", default=None)


@contextmanager
def workers() -> Iterator[None]:
    """As many as BLAS would have used, so `OPENBLAS_NUM_THREADS` limits them too."""
    blas = ThreadpoolController().select(user_api="blas")
    count = max((it["num_threads"] for it in blas.info()), default=1)
    with blas.limit(limits=1), ThreadPoolExecutor(count, "worker") as pool:
        token = _pool.set(pool if count > 1 else None)
        try:
            yield
        finally:
            _pool.reset(token)


def in_parallel(work: Callable[[T], R], tasks: Iterable[T]) -> list[R]:
    """The results in order. Outside `workers`, or within a task, one after another."""
    pool = _pool.get()
    return list(pool.map(work, tasks) if pool else map(work, tasks))
