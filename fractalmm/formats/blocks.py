"""Work on a large matrix a block at a time, which keeps each in the cache through NumPy's passes over it."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

_MOST_THREADS = 4
"""More would only wait for the GIL, which each holds between passes."""
_BLOCKS_PER_THREAD = 4


def for_each[Block](blocks: Sequence[Block], work: Callable[[Block], None]) -> None:
    """On several threads, if there are many blocks. It raises the error of the first block that has one."""
    threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS, len(blocks) // _BLOCKS_PER_THREAD)
    if threads < 2:
        list(map(work, blocks))
        return
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, blocks))


def as_float32(block: np.ndarray) -> np.ndarray:
    """A C-ordered copy. A transposed block is copied in its own order first, and turned while it is in the cache."""
    if block.dtype.name == "bfloat16":  # NumPy moves and shifts integers faster than ml_dtypes converts
        return np.left_shift(_in_c_order(block.view(np.uint16), np.uint16), 16, dtype=np.uint32, order="C").view(
            np.float32
        )
    with np.errstate(over="ignore"):
        return _in_c_order(block, np.float32)


def _in_c_order(block: np.ndarray, dtype: type) -> np.ndarray:
    if abs(block.strides[0]) >= abs(block.strides[1]):
        return block.astype(dtype, order="C")
    # Lines a power of two apart would all compete for one cache set.
    turned: np.ndarray = np.empty((block.shape[1], len(block) + 32), dtype)[:, : len(block)]
    turned[...] = block.T
    return turned.T.copy()
