"""Arrays that callers give for results."""

from typing import Any

import numpy as np

from .. import checks
from ..errors import ArgumentError
from .arrays import as_array, common_device


def check_out(argument: str, out: Any, shape: tuple[int, ...], dtype: np.dtype[Any], x: Any) -> np.ndarray:
    array = as_array(argument, out)
    common_device({"x": x, argument: array})
    if array.dtype != dtype:
        checks.dtype_name(argument, array.dtype, (dtype.name,))
    checks.shape(argument, array, (shape,), "the result", "Pass an array of that shape.")
    if not array.flags.writeable:
        raise ArgumentError(f"{argument} is read-only, but must be writable. Pass another array.")
    if array.size and _may_overlap_itself(array):
        raise ArgumentError(
            f"{argument} has strides {array.strides}, so its elements share memory. Pass a dense array."
        )
    return array


def _may_overlap_itself(array: Any) -> bool:
    span = array.itemsize
    for stride, extent in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if extent > 1 and stride < span:
            return True
        span += stride * (extent - 1)
    return False


def can_write_directly(out: Any, inputs: tuple[np.ndarray | None, ...]) -> bool:
    flags = out.flags
    if not (flags.c_contiguous and flags.aligned):
        return False
    overlaps = np.may_share_memory if isinstance(out, np.ndarray) else type(out).may_share_memory
    return not any(array is not None and overlaps(out, array) for array in inputs)
