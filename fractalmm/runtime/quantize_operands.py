"""Quantisers for the two operands of AllGather + matmul."""

from typing import Any

import numpy as np

from .. import checks
from ..errors import ArgumentError
from ..formats.blocks import as_float32, for_each
from ..formats.packing import Packed, as_matrix, pack_codes
from ..formats.quantize import covering_scale, finite_range, round_scaled
from ..formats.table import E8M0, FORMATS, Format, cdiv, round_up
from ..formats.weights import MX_GROUP
from ..operators.all_gather import OPERAND_TYPES, SCALE_BLOCK, check_mode
from .arrays import as_array, like, moved, to_host
from .communicators.exchange import Exchange

_BAND_ELEMENTS = 1 << 19
"""Lines are quantised a band at a time, which bounds the memory and stays in the cache."""


def quantize_x1(
    dense: Any, dtype: Any, mode: str | None = None, comm: Any = None, timeout: Any = None
) -> tuple[Any, Any]:
    """Rounds (m, k) activations to `dtype`, and gives `(x1, x1_scale)` for `mode`.

    The operator does not gather a per_tensor scale, so pass `comm` for the ranks to agree on one. The plain and
    per_channel modes have no x1_scale: the values are rounded as they are.
    """
    if comm is None:
        matrix, format, mode = _checked(dense, dtype, mode)
        extent = None
    else:
        with Exchange(comm, timeout) as exchange:
            try:
                matrix, format, mode = _checked(dense, dtype, mode)
                low, high = _range(matrix)
            except Exception as error:
                exchange.refuse(error)
            extent = max(
                exchange.agree((("call", "quantize_x1"), ("x1", format.name), ("mode", mode)), max(-low, high))
            )
    codes, scale = _quantize_lines(matrix, format, "plain" if mode == "per_channel" else mode, extent)
    plain = format.bits > 4 and format.dtype.name == format.name
    x1 = like(codes.view(format.dtype), dense) if plain else pack_codes(codes, format, "nd", False)
    return x1, None if scale is None else like(scale, dense)


def quantize_x2(
    dense: Any, dtype: Any, mode: str | None = None, layout: str = "nz", transposed: bool = False
) -> tuple[Packed, Any]:
    """Rounds a (k, n) weight to `dtype`, and gives `(x2, x2_scale)` for `mode`. For a PyTorch layer, pass its `.T`."""
    matrix, format, mode = _checked(dense, dtype, mode)
    codes, scale = _quantize_lines(matrix.T, format, mode, None)
    if scale is not None and scale.ndim > 1:
        scale = np.ascontiguousarray(scale.swapaxes(0, 1))
    packed = pack_codes(codes.T, format, layout, checks.flag("transposed", transposed))
    return packed, None if scale is None else like(scale, dense)


def shard_x2(x2: Packed, x2_scale: Any, rank: int, ranks: int) -> tuple[Packed, Any, slice]:
    """One rank's columns of a per_block weight, their scales, and which columns they are. Blocks stay whole."""
    ranks = checks.integer("ranks", ranks, 1)
    rank, (k, n), scale = checks.integer("rank", rank, 0, ranks - 1), x2.shape, as_array("x2_scale", x2_scale)
    blocks = cdiv(n, SCALE_BLOCK)
    checks.shape("x2_scale", scale, ((cdiv(k, SCALE_BLOCK), blocks),), f"x2 of shape {k, n}", "Pass per_block scales.")
    first, last = (blocks * number // ranks for number in (rank, rank + 1))
    columns = slice(first * SCALE_BLOCK, min(last * SCALE_BLOCK, n))
    own = pack_codes(x2.codes()[:, columns], x2.format, x2.layout, x2.transposed).to(x2.data)
    return own, like(moved(to_host(scale)[:, first:last].copy(), scale), x2_scale), columns


def _checked(dense: Any, dtype: Any, mode: str | None) -> tuple[np.ndarray, Format, str]:
    name = checks.dtype_name("dtype", dtype, OPERAND_TYPES)
    return as_matrix("dense", dense), FORMATS[name], check_mode(name, mode)


def _bands(lines: np.ndarray, multiple: int = 1) -> list[slice]:
    height = round_up(cdiv(_BAND_ELEMENTS, max(lines.shape[1], 1)), multiple)
    return [slice(first, first + height) for first in range(0, len(lines), height)]


def _range(lines: np.ndarray) -> tuple[float, float]:
    ranges = [finite_range("dense", as_float32(lines[band]), None) for band in _bands(lines)]
    return min((low.item() for low, _ in ranges), default=0), max((high.item() for _, high in ranges), default=0)


def _quantize_lines(lines: np.ndarray, format: Format, mode: str, extent: float | None) -> tuple[np.ndarray, Any]:
    """The codes of a matrix whose lines run along k, and scales in the shape of x1_scale."""
    count, k = lines.shape
    if mode == "plain":
        return _unscaled(lines, format), None
    scale_type = FORMATS[E8M0 if mode == "mx" else "float32"]
    codes = np.empty((count, k), np.uint8)
    if mode == "per_tensor":
        low, high = _range(lines) if extent is None else (-extent, extent)
        scale = covering_scale(np.array([low]), np.array([high]), format, scale_type)
        for_each(
            _bands(lines), lambda band: np.copyto(codes[band], round_scaled(as_float32(lines[band]), scale, format))
        )
        return codes, scale
    height, width = {"per_block": (SCALE_BLOCK, SCALE_BLOCK), "mx": (1, MX_GROUP)}.get(mode, (1, max(k, 1)))
    padded_k = round_up(max(k, 1), width * (2 if mode == "mx" else 1))
    scales = np.empty((cdiv(count, height), padded_k // width), np.float32)

    def round_band(band: slice) -> None:
        values = as_float32(lines[band])
        padded = np.pad(values, ((0, -len(values) % height), (0, padded_k - k)))
        blocks = padded.reshape(-1, height, padded_k // width, width)
        scale = covering_scale(*finite_range("dense", blocks, (1, 3)), format, scale_type)
        codes[band] = round_scaled(blocks, scale, format).reshape(padded.shape)[: len(values), :k]
        scales[band.start // height : band.stop // height] = scale[:, 0, :, 0]

    for_each(_bands(lines, height), round_band)
    return codes, scales.astype(scale_type.dtype).reshape(count, padded_k // 64, 2) if mode == "mx" else scales


def _unscaled(lines: np.ndarray, format: Format) -> np.ndarray:
    low, high = _range(lines)
    with np.errstate(over="ignore"):
        ends = np.rint([low, high]) if format.integer else np.array([low, high]).astype(format.dtype)
    fits = (
        format.values.min() <= ends[0] and ends[1] <= format.values.max() if format.integer else np.isfinite(ends).all()
    )
    if not fits:
        raise ArgumentError(
            f"dense runs from {low:g} to {high:g}, which {format.name} cannot hold without a scale. "
            "Use a mode that has one, such as per_token."
        )
    return np.rint(as_float32(lines)).astype(np.int8).view(np.uint8) if format.integer else format.encode(lines).copy()
