"""Keeping NumPy's and SciPy's linear algebra to one thread, for work on many small matrices."""

from collections.abc import Iterator
from contextlib import contextmanager

from threadpoolctl import threadpool_limits


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """After each product, a pool's idle threads would spin on the cores that the work needs."""
    with threadpool_limits(1, user_api="blas"):
        yield
