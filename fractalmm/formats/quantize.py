"""Round-to-nearest quantisation of a dense weight."""

from itertools import pairwise
from typing import Any

import numpy as np

from .. import checks
from ..errors import ArgumentError
from .blocks import as_float32, for_each
from .packing import as_matrix, pack_codes
from .table import E8M0, FLOATS, FORMATS, FP4, Format, cdiv
from .weights import DEFAULT_GROUP, MX_GROUP, WEIGHT_TYPES, QuantizedWeight, check_scaling

_SMALLEST_BLOCK, _LARGEST_BLOCK = 1 << 17, 1 << 19
"""In elements. Large blocks leave the GIL free for longer, but the memory that they take should stay a small share."""


def quantize(
    dense: Any,
    dtype: Any,
    group_size: int | None = None,
    offset: bool = False,
    scale_dtype: Any = None,
    transposed: bool = False,
) -> QuantizedWeight:
    """Rounds a weight to the nearest values of a narrow type, and gives a `QuantizedWeight`.

    Args:
        dense: A matrix of shape (k, n). For a PyTorch layer, pass `weight.T`.
        dtype: "int8", "int4", "float4_e2m1fn", "mxfp4", "float8_e4m3fn" or "float8_e5m2".
        group_size: How many weights down a column share a scale; 0 for all. It defaults to 0 for 8 bits, 32 for
            mxfp4, and otherwise 128.
        offset: Whether each group of integers has an offset, and so need not be centred on zero.
        scale_dtype: bfloat16 by default. mxfp4's scales are E8M0.
        transposed: Whether to store the (n, k) matrix, which is slower for few rows.
    """
    name = checks.dtype_name("dtype", dtype, (*WEIGHT_TYPES, "mxfp4"))
    scale_types = (E8M0,) if name == "mxfp4" else ("bfloat16", *FLOATS)
    scale_type = FORMATS[checks.dtype_name("scale_dtype", scale_dtype or scale_types[0], scale_types)]
    format = FORMATS[FP4 if name == "mxfp4" else name]
    if group_size is None:
        group_size = MX_GROUP if name == "mxfp4" else DEFAULT_GROUP * (format.bits == 4)
    offset_type = scale_type.name if checks.flag("offset", offset) else None
    group_size = check_scaling(format.name, scale_type.name, offset_type, group_size)
    matrix = as_matrix("dense", dense)
    k, n = matrix.shape
    if matrix.size == 0:
        raise ArgumentError(f"dense has shape {matrix.shape}, but k and n must be at least 1.")

    group = min(group_size or k, k)
    codes = np.empty((k, n), np.uint8)
    scales, offsets = (np.empty((cdiv(k, group), n), scale_type.dtype) for _ in range(2))
    elements = min(max(matrix.size // 32, _SMALLEST_BLOCK), _LARGEST_BLOCK)
    width = min(n, max(64, elements // max(group, 256)))
    height = max(1, elements // (width * group)) * group
    whole = k // group * group
    starts = [*range(0, whole, height), *([whole] if whole < k else [])]

    def round_block(where: tuple[slice, slice]) -> None:
        groups, block = slice(where[0].start // group, cdiv(where[0].stop, group)), as_float32(matrix[where])
        grouped = block.reshape(groups.stop - groups.start, -1, block.shape[1])
        low, high = finite_range("dense", grouped, axis=1)
        scale, shift = _parameters(low, high, format, scale_type, offset)
        scales[groups, where[1]], offsets[groups, where[1]] = scale[:, 0], shift[:, 0]
        codes[where] = round_scaled(grouped, scale, format, shift if offset else None).reshape(block.shape)

    bands = [slice(*edges) for edges in pairwise([*starts, k])]
    for_each([(band, slice(first, first + width)) for band in bands for first in range(0, n, width)], round_block)
    packed = pack_codes(codes, format, "nz", checks.flag("transposed", transposed))
    rows = slice(None) if group_size else 0
    return QuantizedWeight(packed, scales[rows], offsets[rows] if offset else None, group_size)


def checked_options(
    dtype: Any, group_size: Any = None, offset: Any = False, scale_dtype: Any = None, transposed: Any = False
) -> dict[str, Any]:
    """`quantize`'s options as JSON holds them, checked before a long job starts."""
    name = checks.dtype_name("dtype", dtype, (*WEIGHT_TYPES, "mxfp4"))
    sample = quantize(np.ones((1, 1)), name, group_size, offset, scale_dtype, transposed)
    return {
        "dtype": name,
        "group_size": sample.group_size,
        "offset": sample.offset is not None,
        "scale_dtype": sample.scale.dtype.name,
        "transposed": sample.packed.transposed,
    }


def finite_range(argument: str, values: np.ndarray, axis: Any) -> tuple[np.ndarray, np.ndarray]:
    """The least and greatest values along `axis`, widened to include zero."""
    low, high = values.min(axis, keepdims=True, initial=0), values.max(axis, keepdims=True, initial=0)
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        raise ArgumentError(
            f"{argument} holds {values[~np.isfinite(values)][0]}, but only finite float32 values can be quantised. "
            "Replace NaN and infinity first."
        )
    return low.astype(np.float64), high.astype(np.float64)


def reach(format: Format, scale_type: Format) -> tuple[float, float]:
    """How many times its scale a value may lie above zero, and below."""
    finite = format.values[np.isfinite(format.values)]
    # A power-of-two scale wastes up to half the range, so fp4 may clip by as much as it rounds between 4 and 6.
    slack = float(format.name == FP4 and scale_type.name == E8M0)
    return float(finite.max()) + slack, slack - float(finite.min())


def covering_scale(low: np.ndarray, high: np.ndarray, format: Format, scale_type: Format) -> np.ndarray:
    """The least scale of `scale_type`, as float32, under which `format` reaches from `low` to `high`."""
    above, below = reach(format, scale_type)
    return _round_up(np.maximum(high / above, -low / below), scale_type)


def _round_up(needed: np.ndarray, scale_type: Format) -> np.ndarray:
    needed = np.where(needed > 0, needed, 1)  # any scale serves an all-zero group, but not one that divides by zero
    if scale_type.name == E8M0:
        return np.exp2(np.clip(np.ceil(np.log2(needed)), -127, 127)).astype(np.float32)
    with np.errstate(over="ignore"):
        nearest = scale_type.encode(needed)
    scale = scale_type.decode(nearest + (scale_type.decode(nearest) < needed))
    if not np.isfinite(scale).all():
        raise ArgumentError(
            f"scale_dtype is {scale_type.name}, which cannot hold the scale {needed.max():g}. Use float32."
        )
    return scale


def _parameters(
    low: np.ndarray, high: np.ndarray, format: Format, scale_type: Format, offset: bool
) -> tuple[np.ndarray, np.ndarray]:
    if not offset:
        scale = covering_scale(low, high, format, scale_type)
        return scale, np.zeros_like(scale)
    scale = _round_up((high - low) / (2**format.bits - 1), scale_type)
    # A whole offset keeps zero exact, and is itself exact in every scale type.
    return scale, (np.rint(low / scale) - format.values.min()).astype(np.float32)


def round_scaled(values: np.ndarray, scale: np.ndarray, format: Format, offset: np.ndarray | None = None) -> np.ndarray:
    """The bit patterns nearest to `values / scale - offset`. It overwrites `values`, which are contiguous float32."""
    values /= scale
    if not format.integer:
        return format.round(values)
    np.rint(values, out=values)
    if offset is not None:
        values -= offset
        np.clip(values, format.values.min(), format.values.max(), out=values)
    return values.astype(np.int8).view(np.uint8)
