"""Callers' arrays as NumPy views, and results in the caller's kind of array. Arrays on a GPU stay there."""

import importlib
import sys
from collections.abc import Mapping
from math import prod
from typing import Any

import ml_dtypes  # noqa: F401  it teaches NumPy's DLPack its types
import numpy as np

from ..errors import ArgumentError, UnsupportedDevice
from .device_arrays import DeviceArray, numpy_dtype, on_gpu, torch_dtype
from .tensor_memory import view_of
from .watching import check_unwatched

CACHE_LINE = 64
_DLPACK_CPU = 1


def _is_torch(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_numpy(argument: str, value: Any, *, constant: bool = False) -> np.ndarray:
    """A view of `value`. Unless it is a `constant`, a tensor that PyTorch differentiates or traces is refused."""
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
            return np.from_dlpack(value)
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


def empty_beside(array: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    return array.empty(shape, dtype) if isinstance(array, DeviceArray) else np.empty(shape, dtype)


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """It starts on a cache line. A vector that straddles two takes twice as long to load."""
    size = prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][:size].view(dtype).reshape(shape)


def _without_gradient(argument: str, tensor: Any, constant: bool) -> Any:
    if not constant:
        check_unwatched(argument, tensor)
    return tensor.detach() if tensor.requires_grad else tensor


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
    if _is_torch(template):
        torch = sys.modules["torch"]
        if result.dtype.isbuiltin == 1:
            return torch.from_numpy(result)
        return torch.from_numpy(result.view(f"u{result.itemsize}")).view(torch_dtype(result.dtype))
    if hasattr(template, "__array_namespace__"):
        libraries = [template.__array_namespace__()]
    else:
        libraries = [sys.modules.get(kind.__module__.partition(".")[0]) for kind in type(template).__mro__]
    for library in libraries:
        if hasattr(library, "from_dlpack"):
            return library.from_dlpack(_on_a_cache_line(result))
    return result


def _on_a_cache_line(array: np.ndarray) -> np.ndarray:
    """TVM's own kernels take that for granted."""
    if array.ctypes.data % CACHE_LINE == 0:
        return array
    (copy := aligned_zeros(array.shape, array.dtype))[...] = array
    return copy


def dense(array: np.ndarray) -> np.ndarray:
    """`array` if kernels can read it in place, or else a copy that they can."""
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()
