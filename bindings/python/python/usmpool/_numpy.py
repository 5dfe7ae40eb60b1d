"""Serving NumPy's arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from ._native import Pool, numpy_handler, swap_numpy_handler


@contextmanager
def numpy_allocator(
    pool: Pool, kind: Literal["host", "shared"] = "host", device: int | None = None
) -> Iterator[Pool]:
    """Serve the arrays that this thread or task creates in the block from `pool`.

    The arrays may outlive the block and the pool, and any thread may free them.
    """
    previous = swap_numpy_handler(numpy_handler(pool, kind, device))
    try:
        yield pool
    finally:
        swap_numpy_handler(previous)
