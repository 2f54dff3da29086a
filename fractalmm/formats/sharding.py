"""Cuts a quantised weight among ranks, along either axis, without requantising."""

from typing import TYPE_CHECKING, Any

import numpy as np

from .. import checks
from ..errors import ArgumentError
from ..runtime.arrays import to_host
from .packing import pack_codes
from .table import cdiv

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


def cut(w: "QuantizedWeight", axis: int, part: slice) -> tuple[Any, ...]:
    """`QuantizedWeight`'s arguments, on the CPU, for these stored rows or columns."""
    order = None if w.order is None else to_host(w.order)
    if axis == 0 and order is not None:
        order = order[part] - part.start
        if order.min() < 0 or order.max() >= len(order):
            raise ArgumentError(
                "the weight is act-order, so each group holds rows from all of k, and cannot stay with one rank's "
                "columns of x. Cut axis 1, or drop the order and give each rank the columns w.order[share] of x."
            )

    def of(factors: Any) -> Any:
        if factors is None:
            return None
        matrix = np.atleast_2d(to_host(factors))
        side = w.group_size if w.per_block or axis == 0 else 1
        own = slice(part.start // side, cdiv(part.stop, side)) if matrix.shape[axis] > 1 else slice(None)
        return matrix[(slice(None),) * axis + (own,)].copy()

    codes = w.packed.codes()[(slice(None),) * axis + (part,)]
    return pack_codes(codes, w.packed.format, "nz", w.packed.transposed), of(w.scale), of(w.offset), w.group_size, order
