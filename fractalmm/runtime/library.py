"""Loads compiled libraries, and hands arrays to them."""

import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from .arrays import CACHE_LINE, data_address
from .process_state import import_without_hooks

Entry = Callable[..., None]
"""A kernel as a function of its scalars and arrays. It allocates a `workspace` unless given the address of one."""

UNSIGNED = {size: np.dtype(f"uint{8 * size}") for size in (1, 2, 4, 8)}
"""By item size. Kernels take every array as bits, since NumPy passes no ml_dtypes type through DLPack."""


def already_loaded(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name, os.RTLD_NOLOAD)
    except OSError:
        return None


def open_kernels(path: Path) -> ctypes.CDLL:
    # Kernels report errors through tvm-ffi. It imports PyTorch if it can, whose OpenMP must win over an older one.
    import_without_hooks("tvm_ffi")
    with suppress(OSError):
        ctypes.CDLL("libgomp.so.1")  # the system's, before the copy that an export carries
    return ctypes.CDLL(str(path))


def entry_point(library: ctypes.CDLL, name: str) -> Entry:
    """A kernel as a function of arrays. It releases the GIL."""
    import tvm_ffi

    address = ctypes.cast(library[f"__tvm_ffi_{name}"], ctypes.c_void_p).value
    return tvm_ffi.Function.__from_extern_c__(address, keep_alive_object=library)


class _Workspace(threading.local):
    size = address = 0
    memory: np.ndarray


_workspace = _Workspace()


def own_workspace(size: int) -> int:
    """The address of `size` bytes. Each thread keeps the largest that it has needed."""
    if _workspace.size < size:
        _workspace.memory = np.empty(size + CACHE_LINE, np.uint8)
        _workspace.size, _workspace.address = size, aligned_address(_workspace.memory)
    return _workspace.address


def aligned_address(memory: Any) -> int:
    """Of the first cache line that starts in `memory`."""
    return int(-(-address_of(memory) // CACHE_LINE) * CACHE_LINE)


class ByAddress:
    """A kernel's functions in C's convention. They check nothing, and release the GIL."""

    def __init__(self, library: ctypes.CDLL, collective: bool, name: str = "kernel") -> None:
        self._library, self.scalars = library, 5 if collective else 1
        """How many arguments come before the arrays."""
        self._workspace_size = library[f"{name}_workspace"]
        self._workspace_size.argtypes = ctypes.c_int64, ctypes.c_void_p
        self.function = cache(partial(_function_at, ctypes.cast(library[f"{name}_at"], ctypes.c_void_p).value))
        """From its number of arguments to the kernel."""

    def workspace_size(self, rows: int) -> int:
        size = ctypes.c_int64()
        self._workspace_size(rows, ctypes.byref(size))
        return size.value

    def run(self, arguments: Sequence[Any], *last: Any) -> None:
        """`arguments` are an `Entry`'s. After them go the workspace's address, and on a GPU a launcher."""
        addresses = (*arguments[: self.scalars], *map(address_of, arguments[self.scalars :]), *last)
        self.function(len(addresses))(*addresses)


class CpuEntry:
    """A kernel as an `Entry`, which checks the sizes of its arrays; and `by_address`, if the library has that."""

    def __init__(self, library: ctypes.CDLL, name: str, collective: bool) -> None:
        self._checking = entry_point(library, name)
        self.by_address = ByAddress(library, collective, name) if hasattr(library, f"{name}_at") else None

    def __call__(self, *arguments: Any, workspace: int = 0) -> None:
        if workspace and self.by_address:
            self.by_address.run(arguments, workspace)
        else:
            self._checking(*(_as_bits(value) if isinstance(value, np.ndarray) else value for value in arguments))


def _function_at(address: Any, arguments: int) -> Entry:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)(address)


def address_of(array: Any) -> Any:
    """Of a NumPy array, a `DeviceArray` or a tensor. An address stands for itself."""
    if isinstance(array, np.ndarray):
        return data_address(array)
    return array.pointer if hasattr(array, "pointer") else array.data_ptr() if hasattr(array, "data_ptr") else array


def _as_bits(array: np.ndarray) -> Any:
    """A flat view of a contiguous array, which may be read-only, as tvm-ffi takes it."""
    import tvm_ffi

    bits = array.ravel().view(UNSIGNED[array.itemsize])
    return bits if bits.flags.writeable else tvm_ffi.from_dlpack(bits.__dlpack__(max_version=(1, 0)))
