"""The rules for one rank's arguments to AllGather + matmul."""

from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..errors import ArgumentError
from ..formats.packing import Packed, pack
from ..formats.table import E8M0, FLOATS, FORMATS, FP4, Format
from ..runtime.arrays import as_array, common_device, dense
from .all_gather import MODES, OPERAND_TYPES, AllGatherMatmul, check_mode, scale_shapes
from .weight_quant import QUANT_SCALE_TYPES, check_bias

_operator = lru_cache(maxsize=1024)(AllGatherMatmul)
_FORMATS_BY_DTYPE = {FORMATS[name].dtype: FORMATS[name] for name in OPERAND_TYPES if name != "hifloat8"}
_MX_SCALE_DTYPES = (FORMATS[E8M0].dtype, np.dtype(np.uint8))


class Bound(NamedTuple):
    """Checked arguments, with each array in the order of memory that the kernel reads."""

    op: AllGatherMatmul
    row_shape: tuple[int, ...]
    """The axes of x1 before k."""
    x1: np.ndarray
    x2: np.ndarray
    bias: np.ndarray | None
    x1_scale: np.ndarray | None
    x2_scale: np.ndarray | None


def _format_of(argument: str, array: np.ndarray) -> Format:
    if array.dtype not in _FORMATS_BY_DTYPE:
        raise ArgumentError(
            f"{argument} is {array.dtype}, but must be one of {', '.join(OPERAND_TYPES)}. "
            "Convert it, or wrap its bytes with Packed()."
        )
    return _FORMATS_BY_DTYPE[array.dtype]


def _rows(x1: Any) -> tuple[Format, tuple[int, ...], np.ndarray]:
    if isinstance(x1, Packed):
        if x1.layout != "nd":
            raise ArgumentError("x1 is FRACTAL_NZ, but must be ND. Pack it with layout='nd'.")
        return x1.format, x1.shape, (x1.with_layout("nd", False) if x1.transposed else x1).data
    array = as_array("x1", x1)
    if array.ndim < 2:
        raise ArgumentError(f"x1 has shape {array.shape}, but must be (m, k). Give it an axis of rows.")
    format, matrix = _format_of("x1", array), array.reshape(prod(array.shape[:-1]), array.shape[-1])
    return format, array.shape, pack(matrix, format.name, "nd").data if format.bits == 4 else matrix


def _weight(x2: Any, compiled: AllGatherMatmul | None) -> tuple[str, tuple[int, ...], str, bool, np.ndarray]:
    if not isinstance(x2, Packed):
        array = as_array("x2", x2)
        if array.ndim != 2:
            raise ArgumentError(f"x2 has shape {array.shape}, but must be (k, n). Reshape it to two axes.")
        format = _format_of("x2", array)
        if format.bits > 4:
            by_strides = not array.flags.c_contiguous and abs(array.strides[0]) < abs(array.strides[1])
            transposed = compiled.transposed if compiled else by_strides
            return format.name, array.shape, "nd", transposed, array.T if transposed else array
        x2 = pack(array, format.name)
    return x2.dtype, x2.shape, x2.layout, x2.transposed, x2.data


def mode_of(dtype: str, x1_scale: Any, x2_scale: Any) -> str:
    if dtype in MODES["per_token"] and x1_scale is not None:
        return "per_token"
    scale = x2_scale if x1_scale is None else x1_scale
    if dtype in MODES["per_block"] and scale is not None:
        if scale.itemsize == 1 and dtype in MODES["mx"]:
            return "mx"
        return "per_block" if scale.ndim == 2 else "per_tensor"
    return "mx" if dtype == FP4 else check_mode(dtype, None)


def _scale(argument: str, scale: np.ndarray | None, shape: Any, mode: str, words: bool, why: str) -> np.ndarray | None:
    if (scale is None) != (shape is None):
        needs = "takes none. Drop it." if shape is None else f"needs one of shape {shape}. Pass it."
        raise ArgumentError(f"{argument} is {'missing' if scale is None else 'given'}, but {mode} mode {needs}")
    if scale is None:
        return None
    if mode == "mx":
        if scale.dtype not in _MX_SCALE_DTYPES:
            checks.dtype_name(argument, scale.dtype, (E8M0, "uint8"))
    elif scale.dtype != np.float32:
        name = checks.dtype_name(argument, scale.dtype, (*FLOATS, *(QUANT_SCALE_TYPES if words else ())))
        scale = scale.astype(np.float32) if name in FLOATS else scale
    if scale.shape != shape:
        flat = {"per_tensor": (), "per_channel": (prod(shape),), "per_token": (prod(shape),)}.get(mode, shape)
        checks.shape(argument, scale, (shape, flat), f"{mode} mode with {why}", "Pass the scales for that mode.")
    return scale


def bind(
    x1: Any,
    x2: Any,
    bias: Any,
    x1_scale: Any,
    x2_scale: Any,
    out_dtype: Any,
    compiled: AllGatherMatmul | None = None,
    **numerics: bool,
) -> Bound:
    """`numerics` are the operator's fields that no argument shows. A `compiled` operator brings its own."""
    if compiled:
        numerics = {"local_scale": compiled.local_scale, "fast_accumulate": compiled.fast_accumulate}
    format, shape, rows = _rows(x1)
    checks.dtype_name("x1", format.name, OPERAND_TYPES)
    x2_type, (k, n), layout, transposed, weight = _weight(x2, compiled)
    if shape[-1] != k:
        raise ArgumentError(
            f"x1 has shape {shape}, but x2 of shape (k, n) = {k, n} needs (m, {k}). "
            "If x2 is stored as (n, k), pass its transposed view."
        )
    first = None if x1_scale is None else as_array("x1_scale", x1_scale)
    second = None if x2_scale is None else as_array("x2_scale", x2_scale)
    mode, m = mode_of(format.name, first, second), len(rows)
    first_shape, second_shape = scale_shapes(mode, m, k, n)
    first = _scale("x1_scale", first, first_shape, mode, False, f"m={m}, k={k}")
    second = _scale("x2_scale", second, second_shape, mode, format.integer, f"k={k}, n={n}")
    by_column = False
    if second is not None and mode == "mx":
        swapped = second.swapaxes(0, 1)
        by_column = (
            compiled.scale_transposed if compiled else swapped.flags.c_contiguous and not second.flags.c_contiguous
        )
        second = swapped if by_column else second
    bias = check_bias(bias, n)
    common_device({"x1": rows, "x2": weight, "bias": bias, "x1_scale": first, "x2_scale": second})
    packed = second is not None and second.itemsize == 8
    out = (
        out_dtype
        if out_dtype is None or isinstance(out_dtype, str)
        else checks.dtype_name("out_dtype", out_dtype, FLOATS)
    )
    bias_type = None if bias is None else bias.dtype
    op = _operator(k, n, format.name, x2_type, mode, out, bias_type, layout, transposed, packed, by_column, **numerics)
    return Bound(op, shape[:-1], dense(rows), dense(weight), bias, first, second)
