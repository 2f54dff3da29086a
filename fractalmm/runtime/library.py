"""Loads compiled libraries, and hands arrays to them."""

import ctypes
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import dense

Entry = Callable[..., None]

UNSIGNED = {size: np.dtype(f"uint{8 * size}") for size in (1, 2, 4, 8)}
"""By item size. Kernels take every array as bits, since NumPy passes no ml_dtypes type through DLPack."""


def already_loaded(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name, os.RTLD_NOLOAD)
    except OSError:
        return None


def open_kernels(path: Path) -> ctypes.CDLL:
    # Kernels report errors through tvm-ffi. It imports PyTorch if it can, whose OpenMP must win over an older one.
    import tvm_ffi  # noqa: F401

    with suppress(OSError):
        ctypes.CDLL("libgomp.so.1")  # the system's, before the copy that an export carries
    return ctypes.CDLL(str(path))


def entry_point(library: ctypes.CDLL, name: str) -> Entry:
    """A kernel as a function of arrays. It releases the GIL."""
    import tvm_ffi

    address = ctypes.cast(library[f"__tvm_ffi_{name}"], ctypes.c_void_p).value
    return tvm_ffi.Function.__from_extern_c__(address, keep_alive_object=library)


def as_tensor(bits: np.ndarray) -> Any:
    """A tvm-ffi view of an array, which may be read-only."""
    import tvm_ffi

    return tvm_ffi.from_dlpack(bits.__dlpack__(max_version=(1, 0)))


def flat_bits(array: Any) -> Any:
    """A view of a contiguous array as kernels take it. On a GPU they take only its address."""
    return array.ravel().view(UNSIGNED[array.itemsize]) if isinstance(array, np.ndarray) else array


def as_input(array: np.ndarray) -> Any:
    bits = flat_bits(dense(array))
    return bits if bits.flags.writeable else as_tensor(bits)
