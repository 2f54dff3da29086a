"""Callers' arrays as NumPy views, and results in the caller's kind of array. Arrays on a GPU stay there."""

import ctypes
import importlib
import sys
from collections.abc import Mapping
from math import prod
from typing import Any

import ml_dtypes
import numpy as np

from ..errors import ArgumentError, UnsupportedDevice
from .device_arrays import DeviceArray, numpy_dtype, on_gpu
from .tensor_memory import view_of

CACHE_LINE = 64
_DLPACK_CPU = 1
_DLPACK_UINT = 1
_DLPACK_CODES = {
    np.dtype(ml_dtypes.bfloat16): 4,
    np.dtype(ml_dtypes.float8_e4m3fn): 10,
    np.dtype(ml_dtypes.float8_e5m2): 12,
    np.dtype(ml_dtypes.float8_e8m0fnu): 14,
}
"""The types that NumPy does not pass through DLPack. They cross as unsigned integers."""
_DTYPES_BY_CODE = {code: dtype for dtype, code in _DLPACK_CODES.items()}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_word_at, _HEADER_BYTES = ctypes.c_size_t.from_address, object.__basicsize__


class _Relabelled:
    """A DLPack producer whose type code is swapped on the way out."""

    def __init__(self, source: Any, codes: dict[int, int]) -> None:
        self._source, self._codes = source, codes
        self.original_code = -1

    def __dlpack_device__(self) -> Any:
        return self._source.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._source.__dlpack__(**options)
        name = _capsule_name(capsule)
        tensor = _capsule_pointer(capsule, name) + (32 if name == b"dltensor_versioned" else 0)
        code = ctypes.c_uint8.from_address(tensor + 20)  # DLTensor.dtype.code
        self.original_code = code.value
        code.value = self._codes.get(code.value, code.value)
        return capsule


def _is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def as_numpy(argument: str, value: Any, *, constant: bool = False) -> np.ndarray:
    """A view of `value`. Unless it is a `constant`, a tensor that PyTorch wants a gradient for is refused."""
    if isinstance(value, np.ndarray):
        if isinstance(value, np.ma.MaskedArray):
            raise ArgumentError(f"{argument} is a masked array, whose mask would be ignored. Pass its filled().")
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        raise ArgumentError(
            f"{argument} is a {type(value).__name__}, but must be a NumPy or DLPack array. Wrap it with np.array()."
        )
    try:
        if _is_torch(value):
            if value.is_cpu:
                return _from_torch(argument, value, constant)
        elif value.__dlpack_device__()[0] == _DLPACK_CPU:
            return _from_dlpack(value)
    except (BufferError, RuntimeError, TypeError) as error:
        raise ArgumentError(f"{argument} cannot be read as a dense array ({error}). Convert it to one.") from error
    raise UnsupportedDevice(
        f"{argument} is on {getattr(value, 'device', 'a device')}, but must be on the CPU. Move it there."
    )


def as_array(argument: str, value: Any, *, constant: bool = False) -> Any:
    """`as_numpy`, or a `DeviceArray` if `value` is on a GPU."""
    if type(value) is np.ndarray or getattr(value, "is_cpu", False):
        return as_numpy(argument, value, constant=constant)
    try:
        found = on_gpu(_without_gradient(argument, value, constant) if _is_torch(value) else value)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"{argument} cannot be read as a dense array ({error}). Convert it to one.") from error
    return as_numpy(argument, value, constant=constant) if found is None else found


def common_device(arrays: Mapping[str, Any]) -> str:
    """ "cpu", or a name such as "cuda:0". Those that are None do not count."""
    (first, device), *others = ((name, array.device) for name, array in arrays.items() if array is not None)
    for name, other in others:
        if other != device:
            raise ArgumentError(f"{name} is on {other}, but {first} is on {device}. Move it there, with its to().")
    return str(device)


def to_host(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.to_host()


def moved(array: Any, where: Any) -> Any:
    """`array` beside `where`, which is another array, "cpu", or one of PyTorch's devices or its name."""
    if not hasattr(where, "shape") and str(where) != "cpu":
        try:
            where = importlib.import_module("torch").empty(0, device=where)
        except (AssertionError, ImportError, RuntimeError, TypeError) as error:
            raise ArgumentError(
                f"where is {where!r}, which PyTorch cannot reach ({error}). Pass an array on a GPU."
            ) from error
    beside = as_array("where", where, constant=True) if hasattr(where, "shape") else None
    if not isinstance(beside, DeviceArray):
        return to_host(array)
    return array if type(array) is type(beside) and array.device == beside.device else beside.holding(to_host(array))


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """It starts on a cache line. A vector that straddles two takes twice as long to load."""
    size = prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    return memory[-data_address(memory) % CACHE_LINE :][:size].view(dtype).reshape(shape)


def empty_beside(array: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    return np.empty(shape, dtype) if isinstance(array, np.ndarray) else array.empty(shape, dtype)


def _from_dlpack(value: Any) -> np.ndarray:
    source = _Relabelled(value, dict.fromkeys(_DTYPES_BY_CODE, _DLPACK_UINT))
    array = np.from_dlpack(source)
    return array.view(_DTYPES_BY_CODE.get(source.original_code, array.dtype))


def _without_gradient(argument: str, tensor: Any, constant: bool) -> Any:
    if not tensor.requires_grad:
        return tensor
    if not constant and sys.modules["torch"].is_grad_enabled():
        raise ArgumentError(
            f"{argument} requires a gradient, which fractalmm does not compute. Detach it, or use torch.no_grad()."
        )
    return tensor.detach()


def _from_torch(argument: str, tensor: Any, constant: bool) -> np.ndarray:
    tensor = _without_gradient(argument, tensor, constant)
    if tensor._python_dispatch:  # it has no memory of its own, though it may stand for packed bytes
        if not hasattr(tensor, "dense"):
            raise TypeError(f"it is a {type(tensor).__name__}")
        values = _from_torch(argument, tensor.dense(), constant)
        values.flags.writeable = False
        return values
    if tensor.is_nested or str(tensor.layout) != "torch.strided" or tensor.is_neg():
        raise TypeError("it is nested, sparse, or a lazily negated view")
    return view_of(tensor, numpy_dtype(tensor.dtype))


def like(result: Any, template: Any) -> Any:
    """`result` as an array of the library that `template` is from, or as it is if that has no `from_dlpack`."""
    if isinstance(result, DeviceArray):
        return result.native
    if isinstance(template, np.ndarray):
        return result
    code = _DLPACK_CODES.get(result.dtype)
    plain = result if code is None else result.view(f"uint{8 * result.itemsize}")
    if _is_torch(template):
        torch = sys.modules["torch"]
        return (
            torch.from_numpy(plain) if code is None else torch.from_numpy(plain).view(getattr(torch, result.dtype.name))
        )
    if hasattr(template, "__array_namespace__"):
        libraries = [template.__array_namespace__()]
    else:
        libraries = [sys.modules.get(kind.__module__.partition(".")[0]) for kind in type(template).__mro__]
    for library in libraries:
        if hasattr(library, "from_dlpack"):
            return library.from_dlpack(plain if code is None else _Relabelled(plain, {_DLPACK_UINT: code}))
    return result


def dense(array: np.ndarray) -> np.ndarray:
    """`array` if kernels can read it in place, or else a copy that they can."""
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def data_address(array: np.ndarray) -> int:
    """What `PyArray_DATA` reads, the first field after the object's header. `array.ctypes` takes ten times as long."""
    return _word_at(id(array) + _HEADER_BYTES).value
