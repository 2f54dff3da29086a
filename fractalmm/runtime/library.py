"""Loads compiled libraries, and hands arrays to them."""

import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import dense

Entry = Callable[..., None]
CACHE_LINE = 64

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


class _Workspace(threading.local):
    """Each thread keeps the largest that it has needed."""

    size = address = 0

    def grow(self, size: int) -> None:
        self._memory = np.empty(size + CACHE_LINE, np.uint8)
        self.size, self.address = size, self._memory.ctypes.data // CACHE_LINE * CACHE_LINE + CACHE_LINE


_workspace = _Workspace()


class ByAddress:
    """A kernel's functions in C's convention. They check nothing, and release the GIL."""

    def __init__(self, library: ctypes.CDLL, collective: bool) -> None:
        self._library, self.scalars = library, 5 if collective else 1
        """How many arguments come before the arrays."""
        library.kernel_workspace.argtypes = ctypes.c_int64, ctypes.c_void_p
        self._address = ctypes.cast(library.kernel_at, ctypes.c_void_p).value

    def workspace_size(self, rows: int) -> int:
        size = ctypes.c_int64()
        self._library.kernel_workspace(rows, ctypes.byref(size))
        return size.value

    def function(self, arguments: int) -> Entry:
        return _prototype(arguments)(self._address)

    def unchecked(self, arrays: int) -> Entry:
        """A weight-quantised matmul on the CPU, as a function of m and the addresses of its arrays."""
        function, size_for = self.function(arrays + 2), lru_cache(64)(self.workspace_size)

        def call(rows: int, *addresses: int) -> None:
            if _workspace.size < size_for(rows):
                _workspace.grow(size_for(rows))
            function(rows, *addresses, _workspace.address)

        return call

    def run(self, arguments: Sequence[Any], *last: Any) -> None:
        """`arguments` are an `Entry`'s. After them go the workspace's address, and on a GPU a launcher."""
        addresses = (*arguments[: self.scalars], *map(address_of, arguments[self.scalars :]), *last)
        self.function(len(addresses))(*addresses)


@cache
def _prototype(arguments: int) -> Any:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)


def address_of(array: Any) -> Any:
    """Of a NumPy array, a `DeviceArray` or a tvm-ffi tensor. An address stands for itself."""
    if isinstance(array, np.ndarray):
        return array.ctypes.data
    return array.pointer if hasattr(array, "pointer") else array.data_ptr() if hasattr(array, "data_ptr") else array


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
