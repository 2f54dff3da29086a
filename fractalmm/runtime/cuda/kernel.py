"""A compiled library's kernels: loaded on a GPU, checked there once, and launched on the caller's stream."""

import ctypes
import json
import threading
import warnings
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from ctypes import byref, c_int32, c_int64, c_size_t, c_void_p
from functools import partial
from typing import Any

import numpy as np

from ...errors import CompileError, DeviceError
from ...operators import AllGatherMatmul, Operator
from ..device_arrays import DeviceArray
from ..library import ByAddress, Entry
from . import driver, known_answer


class _Launcher(ctypes.Structure):
    """launcher, in launcher.h."""

    _fields_ = (
        ("launch", c_void_p),
        ("copy", c_void_p),
        ("kernels", ctypes.POINTER(c_void_p)),
        ("stream", c_void_p),
        ("status", c_int32),
        ("count", c_int32),
        ("values", c_int64 * 24),
        ("launch_with", c_void_p),
        ("encode_map", c_void_p),
        ("multiprocessors", c_int32),
        ("map_number", c_int32),
        ("map", c_int64 * 16),
    )


def _launcher_for(device: driver.Device, kernels: Any) -> _Launcher:
    """One to copy for each call. It keeps `kernels` alive."""
    return _Launcher(
        launch=driver.address_of("cuLaunchKernel"),
        copy=driver.address_of("cuMemcpyDtoDAsync_v2"),
        kernels=kernels,
        launch_with=driver.address_of("cuLaunchKernelEx"),
        encode_map=driver.address_of("cuTensorMapEncodeTiled"),
        multiprocessors=device.multiprocessors,
    )


class GpuLibrary:
    def __init__(self, library: ctypes.CDLL, op: Operator) -> None:
        self._library, self._op, self._lock = library, op, threading.Lock()
        self._description = json.loads(
            ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(library, "kernel_description")))
        )
        self.target: str = self._description["target"]
        self.by_address = ByAddress(library, isinstance(op, AllGatherMatmul))
        self._entries: dict[int, Entry] = {}

    def fits(self, device: driver.Device) -> bool:
        return device.runs(self.target) and max(self._description["kernels"].values(), default=0) <= device.shared_bytes

    def entry(self, device: driver.Device) -> Entry:
        """A function of a CPU kernel's arguments, with arrays on `device`. Raises DeviceError if it is wrong there."""
        with self._lock:
            if device.ordinal not in self._entries:
                with device.aside() as stream:
                    image = ctypes.addressof(ctypes.c_char.in_dll(self._library, "kernel_image"))
                    table = _launcher_for(device, driver.load_kernels(image, self._description["kernels"]))
                    first_rows = self._description["first_rows"]  # all that package 1 says
                    heights = known_answer.checked_rows(first_rows, self._description.get("tile_rows", first_rows))
                    try:
                        known_answer.check(self._op, partial(self._from_host, table, stream), heights)
                    except AssertionError as error:
                        raise DeviceError(f"the {self.target} kernel is wrong on {device.name}: {error}") from error
                self._entries[device.ordinal] = partial(self._run, device, table)
            return self._entries[device.ordinal]

    def _workspace_size(self, arguments: Sequence[Any]) -> int:
        return self.by_address.workspace_size(arguments[0] * (arguments[1] if self.by_address.scalars > 1 else 1))

    def _launch(self, table: _Launcher, stream: Any, arguments: Sequence[Any], workspace: Any) -> None:
        launcher = _Launcher.from_buffer_copy(table)
        launcher.stream = stream
        self.by_address.run(arguments, workspace, byref(launcher))
        driver.check("a kernel's launch", launcher.status)

    def _run(self, device: driver.Device, table: _Launcher, *arguments: Any, workspace: int = 0) -> None:
        y: DeviceArray = arguments[-1]
        if not workspace and (size := self._workspace_size(arguments)):
            pooled = y.empty((size,), np.uint8)  # the pool hands it out again only to later work on the same stream
            workspace = pooled.pointer
        with device:
            self._launch(table, y.stream, arguments, workspace)

    def _from_host(self, table: _Launcher, stream: c_void_p, *arguments: Any, workspace: int = 0) -> None:
        """`_run` for flat NumPy arrays, through memory of its own, the workspace included."""
        scalars, arrays = arguments[: self.by_address.scalars], arguments[self.by_address.scalars :]
        with ExitStack() as stack:
            sizes = [*(array.nbytes for array in arrays), self._workspace_size(scalars)]
            memory = [stack.enter_context(driver.allocated(size)) for size in sizes]
            for array, place in zip(arrays, memory, strict=False):
                driver.call("cuMemcpyHtoDAsync_v2", place, c_void_p(array.ctypes.data), c_size_t(array.nbytes), stream)
            y, result = arrays[-1], memory[-2]
            driver.call("cuMemsetD8Async", result, 0xFF, c_size_t(y.nbytes), stream)
            self._launch(table, stream, (*scalars, *memory[:-1]), memory[-1])
            driver.call("cuMemcpyDtoHAsync_v2", c_void_p(y.ctypes.data), result, c_size_t(y.nbytes), stream)
            driver.call("cuStreamSynchronize", stream)


def first_sound(libraries: Iterable[GpuLibrary], device_name: str) -> tuple[GpuLibrary, Entry]:
    """The first of `libraries` that fits the GPU `device_name`, and gives the known answers there; and its entry."""
    device, failure, unfit = driver.device_named(device_name), None, []
    for library in libraries:
        if not library.fits(device):
            unfit.append(library.target)
            continue
        try:
            entry = library.entry(device)
        except driver.OutOfMemory:  # no fault of the kernel's, and a later call may find room
            raise
        except DeviceError as error:
            failure = error
            continue
        if failure:
            warnings.warn(f"{failure} The {library.target} kernel takes its place.", RuntimeWarning, stacklevel=2)
        return library, entry
    raise failure or CompileError(
        f"the kernel is for {' or '.join(unfit)}, which {device.name} (sm_{device.capability}) cannot run. "
        "Compile it with target='cuda' on this machine."
    )
