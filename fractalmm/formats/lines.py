"""Quantises a matrix whose lines run along k, with a scale for each block, in NumPy."""

from typing import NamedTuple

import numpy as np

from ..errors import ArgumentError
from .blocks import as_float32, for_each
from .quantize import covering_scale, finite_range, round_scaled
from .table import Format, cdiv, round_up

_BAND_ELEMENTS = 1 << 19
"""Lines are quantised a band at a time, which bounds the memory and stays in the cache."""


class Blocks(NamedTuple):
    scale: Format
    height: int
    """0 if all the lines share one scale."""
    width: int
    across: int


def _bands(lines: np.ndarray, multiple: int = 1) -> list[slice]:
    height = round_up(cdiv(_BAND_ELEMENTS, max(lines.shape[1], 1)), multiple)
    return [slice(first, first + height) for first in range(0, len(lines), height)]


def value_range(lines: np.ndarray) -> tuple[float, float]:
    """It includes zero. It raises unless every value is finite."""
    ranges = [finite_range("dense", as_float32(lines[band]), None) for band in _bands(lines)]
    return min((low.item() for low, _ in ranges), default=0), max((high.item() for _, high in ranges), default=0)


def scaled_codes(
    lines: np.ndarray, format: Format, blocks: Blocks, extent: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """A byte for each element, and a matrix of scales. One scale for all covers `extent`, if that is given."""
    (count, k), (scale_type, height, width, across) = lines.shape, blocks
    codes = np.empty((count, k), np.uint8)
    if not height:
        low, high = value_range(lines) if extent is None else (-extent, extent)
        scale = covering_scale(np.array([[low]]), np.array([[high]]), format, scale_type)
        for_each(
            _bands(lines), lambda band: np.copyto(codes[band], round_scaled(as_float32(lines[band]), scale, format))
        )
        return codes, scale
    scales = np.empty((cdiv(count, height), across), np.float32)

    def round_band(band: slice) -> None:
        values = as_float32(lines[band])
        padded = np.pad(values, ((0, -len(values) % height), (0, across * width - k)))
        cut = padded.reshape(-1, height, across, width)
        scale = covering_scale(*finite_range("dense", cut, (1, 3)), format, scale_type)
        codes[band] = round_scaled(cut, scale, format).reshape(padded.shape)[: len(values), :k]
        scales[band.start // height : band.stop // height] = scale[:, 0, :, 0]

    for_each(_bands(lines, height), round_band)
    return codes, scales.astype(scale_type.dtype, copy=False)


def unscaled_codes(lines: np.ndarray, format: Format) -> np.ndarray:
    low, high = value_range(lines)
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
