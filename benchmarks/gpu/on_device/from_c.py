"""Calls of an export's C interface, on memory and a stream that come from the driver alone."""

import ctypes
import platform
from contextlib import ExitStack
from ctypes import byref, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from fractalmm.formats.packing import Packed
from fractalmm.formats.table import FORMATS
from fractalmm.operators import Operator, samples
from fractalmm.runtime.cuda import driver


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
        size, executor, self._transport = c_uint64(), (c_int64 * 19)(), (c_int64 * 6)(1, 0, 1)
        more = (c_int64(1), c_int64(0), c_int64(0), self._transport) if hasattr(self._op, "x1") else ()
        self._call("kernels_run_get_workspace_size", *addresses, c_int64(m), *more, byref(size), executor)
        return size, executor

    def verify(self, m: int) -> None:
        given = samples.random_arguments(self._op, m, np.random.default_rng(m))
        y = np.zeros((m, self._op.n), FORMATS[self._op.out].dtype)
        if "x" in given:
            w = given["w"]
            order = given["x"], *w.arrays, w.order, given["bias"], given["quant_scale"], given["quant_offset"], y
        else:
            order = *(given[name] for name in ("x1", "x2", "bias", "x1_scale", "x2_scale")), y, given["x1"]
        arrays = [each.data if isinstance(each, Packed) else each for each in order if each is not None]
        with driver.device(0).aside() as stream, ExitStack() as stack:
            places = [stack.enter_context(driver.allocated(array.nbytes)) for array in arrays]
            for place, array in zip(places, arrays, strict=True):
                driver.call("cuMemcpyHtoDAsync_v2", place, c_void_p(array.ctypes.data), c_size_t(array.nbytes), stream)
            size, executor = self.first_phase(places, m)
            self._call("kernels_run", stack.enter_context(driver.allocated(size.value)), size, executor, stream)
            result = places[-1 if "x" in given else -2]
            driver.call("cuMemcpyDtoHAsync_v2", c_void_p(y.ctypes.data), result, c_size_t(y.nbytes), stream)
            driver.call("cuStreamSynchronize", stream)
        samples.expected_for(self._op, [given]).check(y)
