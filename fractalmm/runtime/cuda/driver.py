"""The few calls of CUDA's driver API that kernels need."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

from ...errors import CompileError, DeviceError

_MULTIPROCESSORS, _MAJOR, _MINOR, _MOST_SHARED_BYTES = 16, 75, 76, 97
_DYNAMIC_SHARED_BYTES = 8
_RELAXED_CAPTURE = 2
_NON_BLOCKING = 1
_OUT_OF_MEMORY, _NO_DEVICE = 2, 100


class OutOfMemory(DeviceError, MemoryError):
    pass


@cache
def library() -> ctypes.CDLL:
    way_out = "To build without a GPU, name an architecture, such as target='cuda:sm_90a'."
    try:
        found = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise CompileError(f"NVIDIA's driver is not installed ({error}). {way_out}") from error
    if status := found.cuInit(0):
        cause = "it found no GPU" if status == _NO_DEVICE else _describe(found, status)
        raise CompileError(f"NVIDIA's driver did not start: {cause}. {way_out}")
    return found


def _describe(driver: ctypes.CDLL, status: int) -> str:
    text = c_char_p(b"")
    driver.cuGetErrorString(status, byref(text))
    return f"{(text.value or b'').decode()} (CUDA error {status})"


def check(activity: str, status: int) -> None:
    if status:
        kind = OutOfMemory if status == _OUT_OF_MEMORY else DeviceError
        raise kind(f"{activity} failed: {_describe(library(), status)}.")


def call(name: str, *arguments: Any) -> None:
    check(name, getattr(library(), name)(*arguments))


def _result(kind: Any, name: str, *arguments: Any) -> Any:
    value = kind()
    call(name, byref(value), *arguments)
    return value


def address_of(name: str) -> int | None:
    return ctypes.cast(getattr(library(), name), c_void_p).value


class Device:
    """A GPU. Within `with`, its primary context is current: the one that PyTorch and CuPy use."""

    def __init__(self, ordinal: int) -> None:
        handle, name = _result(c_int, "cuDeviceGet", ordinal), ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), handle)
        self.multiprocessors, major, minor, self.shared_bytes = (
            _result(c_int, "cuDeviceGetAttribute", which, handle).value
            for which in (_MULTIPROCESSORS, _MAJOR, _MINOR, _MOST_SHARED_BYTES)
        )
        self.ordinal, self.name, self.capability = ordinal, name.value.decode(), 10 * major + minor
        self._context = _result(c_void_p, "cuDevicePrimaryCtxRetain", handle)

    def __enter__(self) -> None:
        call("cuCtxPushCurrent_v2", self._context)

    def __exit__(self, *error: object) -> None:
        _result(c_void_p, "cuCtxPopCurrent_v2")

    def runs(self, target: str) -> bool:
        """Whether it can run code for a target such as "cuda:sm_80"."""
        wanted = int(target.removeprefix("cuda:sm_").removesuffix("a"))
        return self.capability == wanted if target.endswith("a") else self.capability >= wanted

    @contextmanager
    def aside(self) -> Iterator[c_void_p]:
        """A stream of its own, for loading and checking, which leave alone any graph that is being captured."""
        with self:
            mode = c_int(_RELAXED_CAPTURE)
            call("cuThreadExchangeStreamCaptureMode", byref(mode))
            stream = _result(c_void_p, "cuStreamCreate", _NON_BLOCKING)
            try:
                yield stream
            finally:
                library().cuStreamDestroy_v2(stream)
                library().cuThreadExchangeStreamCaptureMode(byref(mode))


device = cache(Device)


def device_named(name: str) -> Device:
    return device(int(name.removeprefix("cuda:")))


def current_device() -> Device:
    """That of the calling thread's context, or else the first."""
    ordinal = c_int(0)
    library().cuCtxGetDevice(byref(ordinal))
    return device(ordinal.value)


def load_kernels(image: int, shared_bytes: dict[str, int]) -> Any:
    """An array of the named kernels of the fatbin at `image`, in the current context."""
    module = _result(c_void_p, "cuModuleLoadData", c_void_p(image)) if shared_bytes else None
    kernels = [_result(c_void_p, "cuModuleGetFunction", module, name.encode()) for name in shared_bytes]
    for kernel, size in zip(kernels, shared_bytes.values(), strict=True):
        call("cuFuncSetAttribute", kernel, _DYNAMIC_SHARED_BYTES, size)
    return (c_void_p * len(kernels))(*kernels)


@contextmanager
def allocated(size: int) -> Iterator[c_void_p]:
    memory = _result(c_void_p, "cuMemAlloc_v2", c_size_t(max(size, 1)))
    try:
        yield memory
    finally:
        library().cuMemFree_v2(memory)
