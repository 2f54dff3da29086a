"""Quantisers for the two operands of AllGather + matmul."""

from functools import lru_cache
from typing import Any

import numpy as np

from . import checks
from .formats.blocks import as_float32
from .formats.lines import scaled_codes, unscaled_codes, value_range
from .formats.packing import Packed, as_matrix, pack_codes
from .formats.table import FLOATS, FORMATS, FP8, Format, cdiv
from .operators import QuantizeX1
from .operators.quantizer import UNSCALED, as_x1, blocks_of, in_scale_shape
from .operators.scaled import OPERAND_TYPES, SCALE_BLOCK, check_mode
from .packaging.sources import IN_USE, has_cpu_kernel
from .runtime.arrays import as_array, like, moved, to_host
from .runtime.communicators.exchange import Exchange

_FLOAT_DTYPES = {FORMATS[name].dtype for name in FLOATS}
_operator = lru_cache(256)(QuantizeX1)


def quantize_x1(
    dense: Any, dtype: Any, mode: str | None = None, comm: Any = None, timeout: Any = None
) -> tuple[Any, Any]:
    """Rounds activations for a collective, and gives `(x1, x1_scale)`.

    Args:
        dense: A matrix of shape (m, k).
        dtype: The type to round to.
        mode: Which elements share a scale. "plain" and "per_channel" have none, and round the values as they are.
        comm: A communicator, whose ranks then agree on one "per_tensor" scale.
        timeout: The seconds of each wait for another rank.
    """
    if comm is None:
        x, format, mode, extent = *_checked_rows(dense, dtype, mode), None
    else:
        with Exchange(comm, timeout) as exchange:
            try:
                x, format, mode = _checked_rows(dense, dtype, mode)
                own = _extent(_as_floats(x))
            except Exception as error:
                exchange.refuse(error)
            extents = exchange.agree((("the call", "quantize_x1"), ("x1", format.name), ("mode", mode)), own)
        extent = max(extents) if mode == "per_tensor" else None
    if mode in UNSCALED:
        return as_x1(pack_codes(unscaled_codes(x, format), format, "nd", False).data, format, x.shape, dense), None
    if op := _quantizer(x, format.name, mode, None if extent is None else "codes"):
        given = () if extent is None else (moved(np.float32([extent]), x),)
        return op.run(IN_USE, x, *given, template=dense)
    codes, scale = scaled_codes(to_host(x), format, blocks_of(mode, x.shape[1]), extent)
    units = moved(pack_codes(codes, format, "nd", False).data, x)
    return as_x1(units, format, x.shape, dense), like(moved(in_scale_shape(scale, mode), x), dense)


def _quantizer(x: Any, *fields: Any) -> QuantizeX1 | None:
    """None if x is empty, or is on a CPU with no compiler. NumPy then gives the same bits."""
    op = _operator(x.shape[1], x.dtype, *fields) if x.size else None
    return op if op and (x.device != "cpu" or has_cpu_kernel(op)) else None


def _extent(x: Any) -> float:
    """The greatest magnitude. It raises unless that is finite."""
    if op := _quantizer(x, FP8[0], "per_tensor", "extents"):
        extent = to_host(as_array("extents", op.run(IN_USE, x)[0])).max()
        if np.isfinite(extent):
            return float(extent)
    low, high = value_range(to_host(x))
    return max(-low, high)


def quantize_x2(
    dense: Any, dtype: Any, mode: str | None = None, layout: str = "nz", transposed: bool = False
) -> tuple[Packed, Any]:
    """Rounds a weight for a collective, and gives `(x2, x2_scale)`.

    Args:
        dense: A matrix of shape (k, n). For a PyTorch layer, pass `weight.T`.
        dtype: The type to round to.
        mode: Which elements share a scale.
        layout: As in `pack`.
        transposed: As in `pack`.
    """
    format, mode = _checked(dtype, mode)
    lines, scale = as_matrix("dense", dense).T, None
    if mode == "plain":
        codes = unscaled_codes(lines, format)
    else:
        codes, found = scaled_codes(lines, format, blocks_of(mode, lines.shape[1]))
        found = in_scale_shape(found, mode)
        scale = like(np.ascontiguousarray(found.swapaxes(0, 1) if found.ndim > 1 else found), dense)
    return pack_codes(codes.T, format, layout, checks.flag("transposed", transposed)), scale


def shard_x2(x2: Packed, x2_scale: Any, rank: int, ranks: int) -> tuple[Packed, Any, slice]:
    """The share of `rank` among `ranks` in a per_block weight, `x2` with its `x2_scale`. Blocks stay whole.

    Returns:
        Its columns, their scales, and the slice that they are.
    """
    ranks = checks.integer("ranks", ranks, 1)
    rank, (k, n), scale = checks.integer("rank", rank, 0, ranks - 1), x2.shape, as_array("x2_scale", x2_scale)
    blocks = cdiv(n, SCALE_BLOCK)
    checks.shape("x2_scale", scale, ((cdiv(k, SCALE_BLOCK), blocks),), f"x2 of shape {k, n}", "Pass per_block scales.")
    first, last = (blocks * number // ranks for number in (rank, rank + 1))
    columns = slice(first * SCALE_BLOCK, min(last * SCALE_BLOCK, n))
    own = pack_codes(x2.codes()[:, columns], x2.format, x2.layout, x2.transposed).to(x2.data)
    return own, like(moved(to_host(scale)[:, first:last].copy(), scale), x2_scale), columns


def _checked(dtype: Any, mode: str | None) -> tuple[Format, str]:
    name = checks.dtype_name("dtype", dtype, OPERAND_TYPES)
    return FORMATS[name], check_mode(name, mode)


def _checked_rows(dense: Any, dtype: Any, mode: str | None) -> tuple[Any, Format, str]:
    format, mode = _checked(dtype, mode)
    x = as_matrix("dense", dense, on_any_device=mode not in UNSCALED)
    return x if mode in UNSCALED else _as_floats(x), format, mode


def _as_floats(x: Any) -> Any:
    if x.dtype in _FLOAT_DTYPES:
        return x
    return as_float32(x) if x.device == "cpu" else x.astype(np.float32)
