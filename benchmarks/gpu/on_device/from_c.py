"""Calls of an export's C interface, on memory and a stream that come from the driver alone."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from fractalmm.operators import Operator


def _cuda(name: str, *arguments: Any) -> None:
    if status := getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments):
        raise RuntimeError(f"{name} gave CUDA error {status}")


@contextmanager
def _in_context() -> Iterator[None]:
    _cuda("cuInit", 0)
    _cuda("cuDevicePrimaryCtxRetain", byref(context := c_void_p()), 0)
    _cuda("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _cuda("cuCtxPopCurrent_v2", byref(context))


@contextmanager
def allocated(size: int) -> Iterator[c_void_p]:
    _cuda("cuMemAlloc_v2", byref(memory := c_void_p()), c_size_t(max(size, 1)))
    try:
        yield memory
    finally:
        _cuda("cuMemFree_v2", memory)


class Refused(Exception):
    """With the status, and the library's reason."""


class CFunction:
    """The operator `run` of the package `kernels`, in `folder`."""

    def __init__(self, folder: Path, op: Operator) -> None:
        self._op, self._library = op, ctypes.CDLL(str(folder / "lib" / platform.machine() / "libkernels.so"))
        self._library.kernels_get_recent_err_msg.restype = ctypes.c_char_p

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise Refused(status, self._library.kernels_get_recent_err_msg().decode())

    def first_phase(self, addresses: list[c_void_p], m: int) -> tuple[c_uint64, Any]:
        """The workspace's size, and the executor. A collective has one rank, and a transport that it never calls."""
        size, executor, self._transport = c_uint64(), (c_int64 * 19)(), (c_int64 * 7)(1, 0, 1, 0, 0, 0, 1)
        more = (c_int64(1), c_int64(0), c_int64(0), self._transport) if self._op.is_collective() else ()
        self._call("kernels_run_get_workspace_size", *addresses, c_int64(m), *more, byref(size), executor)
        return size, executor

    def verify(self, m: int) -> None:
        op, given = self._op, self._op.random_arguments(m, np.random.default_rng(m))
        inputs = [array for array in op.bind(op, **given).inputs if array is not None]
        expected = op.expected([given])
        y = np.zeros(expected.value.shape, expected.dtype)
        others = [np.zeros(op.tensors[each.name].bytes_for(m), np.uint8) for each in op.public_parameters]
        arrays = [*inputs, y, *others[len(inputs) + 1 :]]
        with _in_context(), ExitStack() as stack:
            _cuda("cuStreamCreate", byref(stream := c_void_p()), 1)
            places = [stack.enter_context(allocated(array.nbytes)) for array in arrays]
            for place, array in zip(places, arrays, strict=True):
                _cuda("cuMemcpyHtoDAsync_v2", place, c_void_p(array.ctypes.data), c_size_t(array.nbytes), stream)
            size, executor = self.first_phase(places, m)
            self._call("kernels_run", stack.enter_context(allocated(size.value)), size, executor, stream)
            _cuda("cuMemcpyDtoHAsync_v2", c_void_p(y.ctypes.data), places[len(inputs)], c_size_t(y.nbytes), stream)
            _cuda("cuStreamSynchronize", stream)
            _cuda("cuStreamDestroy_v2", stream)
        expected.check(y)
