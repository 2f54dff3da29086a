"""Selects and joins the columns of quantised weights. No value changes, since each column has its own codes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import ArgumentError
from ..runtime.arrays import to_host
from .packing import Packed, pack_codes
from .weights import QuantizedWeight


def _by_column(weight: QuantizedWeight, factors: Any) -> Any:
    """The weight's scale or offset, with a column for each of the weight's."""
    if factors is None:
        return None
    factors = np.atleast_2d(to_host(factors))
    factors = factors.repeat(weight.group_size, 1)[:, : weight.shape[1]] if weight.per_block else factors
    return np.broadcast_to(factors, (len(factors), weight.shape[1]))


def columns_of(weight: QuantizedWeight, columns: slice | np.ndarray) -> QuantizedWeight:
    scale, offset = (None if f is None else _by_column(weight, f)[:, columns] for f in (weight.scale, weight.offset))
    codes = weight.packed.codes()
    codes = codes[:, columns] if isinstance(columns, slice) else codes.take(columns, 1)
    packed = pack_codes(codes, weight.packed.format, "nz", weight.packed.transposed)
    return QuantizedWeight(packed, scale, offset, weight.group_size, weight.order)


def why_not_joinable(weights: Sequence[QuantizedWeight]) -> str | None:
    if any(weight.order is not None for weight in weights):
        return "they have an act-order"
    if len({(w.dtype, w.shape[0], w.group_size, w.scale.dtype) for w in weights}) > 1:
        return "they differ in type, depth, group size or type of scale"
    return None


def joined(rows: Sequence[Sequence[QuantizedWeight]]) -> list[QuantizedWeight]:
    """For each of `rows`, its weights side by side. The results have the same traits, so they can be stacked."""
    every = [weight for row in rows for weight in row]
    if reason := why_not_joinable(every):
        raise ArgumentError(f"the weights cannot be joined: {reason}.")
    if all(len(row) == 1 for row in rows) and len({(weight.traits, weight.scale.shape) for weight in every}) == 1:
        return every
    first = every[0]
    in_blocks = all(weight.per_block and weight.shape[1] % weight.group_size == 0 for weight in every)
    offset_types = {weight.offset.dtype for weight in every if weight.offset is not None}
    offset_type = next(iter(offset_types)) if len(offset_types) == 1 else np.float32

    def offset_of(weight: QuantizedWeight) -> np.ndarray:
        offset = np.zeros(weight.scale.shape) if weight.offset is None else weight.offset
        return _by_column(weight, offset).astype(offset_type)

    def join(row: Sequence[QuantizedWeight]) -> QuantizedWeight:
        scale = np.hstack([to_host(w.scale) if in_blocks else _by_column(w, w.scale) for w in row])
        offset = np.hstack([offset_of(weight) for weight in row]) if offset_types else None
        packed = _joined_codes([weight.packed for weight in row], first.packed.transposed)
        return QuantizedWeight(packed, scale, offset, first.group_size)

    return [join(row) for row in rows]


def _joined_codes(parts: Sequence[Packed], transposed: bool) -> Packed:
    format, shape = parts[0].format, (parts[0].shape[0], sum(part.shape[1] for part in parts))
    if transposed or any(part.transposed or part.shape[1] % format.tile_width for part in parts):
        return pack_codes(np.hstack([part.codes() for part in parts]), format, "nz", transposed)
    # Whole columns of tiles lie one after another, so nothing has to be unpacked.
    return Packed(np.concatenate([to_host(part.data) for part in parts]), format.name, shape)
