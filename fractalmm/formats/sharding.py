"""Cuts a quantised weight among ranks, along either axis, without requantising."""

from copy import deepcopy
from math import gcd
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import checks
from ..errors import ArgumentError
from ..runtime.arrays import to_host
from .packing import Packed, pack_codes
from .table import TILE_HEIGHT, cdiv

if TYPE_CHECKING:
    from .weights import QuantizedWeight

_UNIT = 32
"""A share is a whole number of these where it can be, which is whole tiles of any type."""


def bounds_of(extent: int, unit: int, rank: int, ranks: int) -> slice:
    """Shares of whole units, of which the first ranks' may have one more."""
    units = cdiv(extent, unit)
    first, last = (number * (units // ranks) + min(number, units % ranks) for number in (rank, rank + 1))
    return slice(first * unit, min(last * unit, extent))


def share_of(w: "QuantizedWeight", rank: Any, ranks: Any, axis: Any) -> slice:
    ranks, axis = checks.integer("ranks", ranks, 1), checks.integer("axis", axis, 0, 1)
    rank, extent, what = checks.integer("rank", rank, 0, ranks - 1), w.shape[axis], ("rows", "columns")[axis]
    fixed = w.group_size if w.per_block or (axis == 0 and 0 < w.group_size < extent) else 0
    unit = fixed or (extent // ranks if extent % ranks == 0 else _UNIT if extent >= _UNIT * ranks else 1)
    if cdiv(extent, unit) < ranks:
        whole = f"{cdiv(extent, unit)} groups of {unit} {what}" if fixed else f"{extent} {what}"
        raise ArgumentError(f"ranks is {ranks}, but the weight has only {whole}. Use fewer ranks, or smaller groups.")
    return bounds_of(extent, unit, rank, ranks)


def checked_share(share: Any, extent: int, parts: int = 1) -> slice:
    width = checks.width_of_a_part(extent, parts)
    start, stop, step = share.indices(width) if isinstance(share, slice) else (0, 0, 0)
    if step != 1 or start >= stop or (share.stop or 0) > stop:
        raise ArgumentError(f"share is {share!r}, but must be a slice of some of {width}, with no step.")
    return slice(start, stop)


def obstacle_to_cut(w: "QuantizedWeight", axis: int, part: slice) -> str | None:
    """Why these stored rows or columns cannot be a weight of their own."""
    if axis == 0 and w.order is not None and not np.array_equal(np.sort(to_host(w.order)[part]), np.r_[part]):
        return "the weight is act-order, so each group holds rows from all of k"
    if axis == 0 and _group_within(w, part) % _UNIT:
        return f"its groups cannot be cut at row {part.start}, which is no multiple of {_UNIT}"
    return None


def _group_within(w: "QuantizedWeight", part: slice) -> int:
    """Rows that start within a group are in smaller groups, with the scales repeated."""
    return gcd(w.group_size, part.start) if 0 < w.group_size < w.shape[0] else w.group_size


def cut(w: "QuantizedWeight", axis: int, part: slice) -> tuple[Any, ...]:
    """`QuantizedWeight`'s arguments, on the CPU, for these stored rows or columns. It reads no others.

    With `axis=0`, it leaves out the order.
    """
    group, n = _group_within(w, part) if axis == 0 else w.group_size, w.shape[1]
    in_blocks = w.per_block and part.start % w.group_size == 0

    def of(factors: Any) -> Any:
        if factors is None:
            return None
        matrix = np.atleast_2d(to_host(factors))
        if w.per_block and not in_blocks:
            matrix = matrix.repeat(w.group_size, 1)[:, :n]
        if matrix.shape[axis] == 1 and not (axis == 0 and w.group_size):
            return matrix.copy()
        if axis == 0:
            return matrix[np.arange(part.start, part.stop, group) // w.group_size]
        side = w.group_size if in_blocks else 1
        return matrix[:, part.start // side : cdiv(part.stop, side)].copy()

    order = None if w.order is None or axis == 0 else to_host(w.order)
    return _codes_in(w.packed, axis, part), of(w.scale), of(w.offset), group, order


def cut_pairs(w: "QuantizedWeight", part: slice) -> tuple[Any, ...]:
    """`cut`, for these columns of each half of the weight."""
    half = w.shape[1] // 2
    parts = part, slice(half + part.start, half + part.stop)
    in_blocks = w.per_block and not any(edge % w.group_size for edge in (half, part.start, part.stop))

    def of(factors: Any) -> Any:
        if factors is None or factors.size == 1:
            return None if factors is None else to_host(factors).copy()
        matrix, columns = np.atleast_2d(to_host(factors)), np.r_[parts]
        side = w.group_size if w.per_block else 1
        return matrix.take(columns[:: side if in_blocks else 1] // side, 1)

    codes = np.hstack([_codes_in(w.packed, 1, each).codes() for each in parts])
    order = None if w.order is None else to_host(w.order)
    return pack_codes(codes, w.packed.format, "nz", w.packed.transposed), of(w.scale), of(w.offset), w.group_size, order


def _codes_in(packed: Packed, axis: int, part: slice) -> Packed:
    across_tiles = axis != packed.transposed
    side = packed.format.tile_width if across_tiles else TILE_HEIGHT
    first, end = part.start // side * side, min(cdiv(part.stop, side) * side, packed.shape[axis])
    tiles = packed.data[(slice(None),) * (not across_tiles) + (slice(first // side, cdiv(end, side)),)].copy()
    shape = (end - first, packed.shape[1]) if axis == 0 else (packed.shape[0], end - first)
    around = Packed(to_host(tiles), packed.dtype, shape, "nz", packed.transposed)
    if (first, end) == (part.start, part.stop):
        return deepcopy(around)  # it starts on a cache line
    codes = around.codes()[(slice(None),) * axis + (slice(part.start - first, part.stop - first),)]
    return pack_codes(codes, packed.format, "nz", packed.transposed)
