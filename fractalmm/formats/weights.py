"""A quantised weight: its FRACTAL_NZ codes, with the scales and offsets that give them their values."""

import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .. import checks
from ..arrays import as_array, common_device, data_address, dense, moved, to_host
from ..errors import ArgumentError
from .packing import Packed, unpack
from .table import E8M0, FLOATS, FORMATS, FP4, cdiv

WEIGHT_TYPES = ("int8", "int4", FP4)
SCALE_TYPES = (*FLOATS, E8M0)
MX_GROUP = 32
DEFAULT_GROUP = 128


def check_scaling(weight: str, scale: str, offset: str | None, group_size: Any) -> int:
    """The rules that tie these together, for a weight or an operator. Gives the group size."""
    group = checks.integer("group_size", group_size, 0)
    if group % 32:
        raise ArgumentError(f"group_size is {group}, but must be 0 (no groups) or a multiple of 32. Use 32, 64 or 128.")
    if scale == E8M0 and (weight, group) != (FP4, MX_GROUP):
        raise ArgumentError(
            f"scale is {E8M0}, which needs a {FP4} weight and group_size={MX_GROUP}, not {weight} and {group}. "
            "Convert the scale to float32, or change those."
        )
    if offset and weight == FP4:
        raise ArgumentError(f"offset is given, but a {FP4} weight takes none. Drop it, or use int4.")
    return group


@dataclass(frozen=True, eq=False, repr=False, init=False)
class QuantizedWeight:
    """A (k, n) weight whose values are `(packed + offset) * scale`.

    `scale` has one element, one for each column, or a row for each group of `group_size` along k. Left out,
    `group_size` is 32 for E8M0 scales (uint8 is read as E8M0), 128 for other scales of several rows, and else 0.
    With `order`, stored row p is the weight's row `order[p]`, so that a group may be any rows.
    """

    packed: Packed
    scale: np.ndarray
    offset: np.ndarray | None
    group_size: int
    order: np.ndarray | None

    def __init__(
        self, packed: Packed, scale: Any, offset: Any = None, group_size: int | None = None, order: Any = None
    ) -> None:
        if not isinstance(packed, Packed):
            raise ArgumentError(f"weight is a {type(packed).__name__}, but must be a Packed. Make one with pack().")
        checks.dtype_name("weight", packed.dtype, WEIGHT_TYPES)
        if packed.layout != "nz":
            raise ArgumentError("weight is ND, but must be FRACTAL_NZ. Tile it with with_layout('nz').")
        k, n = packed.shape
        if k * n == 0:
            raise ArgumentError(f"weight has shape {packed.shape}, but k and n must be at least 1.")
        scale = as_array("scale", scale, constant=True)
        scale = scale.view(FORMATS[E8M0].dtype) if scale.dtype == np.uint8 else scale
        scale_type = checks.dtype_name("scale", scale.dtype, SCALE_TYPES)
        offset = None if offset is None else as_array("offset", offset, constant=True)
        offset_type = None if offset is None else checks.dtype_name("offset", offset.dtype, FLOATS)
        if group_size is None:
            group_size = MX_GROUP if scale_type == E8M0 else DEFAULT_GROUP * (scale.ndim == 2 and len(scale) > 1)
        group = check_scaling(packed.dtype, scale_type, offset_type, group_size)
        if group:
            why, way_out = f"k={k} with group_size={group}", "Pass one row per group, or change group_size."
            checks.shape("scale", scale, ((cdiv(k, group), n),), why, way_out)
        else:
            why, way_out = f"n={n} with group_size=0", "Pass one scale per column or one in all, or set group_size."
            checks.shape("scale", scale, ((n,), (1, n), (1,), (1, 1)), why, way_out)
        if offset is not None:
            checks.shape("offset", offset, (scale.shape,), "scale", "Pass one offset for each scale.")
            offset = dense(offset)
        if order is not None:
            order = as_array("order", order)
            checks.dtype_name("order", order.dtype, ("int32", "int64"))
            if order.shape != (k,) or not np.array_equal(np.sort(to_host(order)), np.arange(k)):
                raise ArgumentError(f"order must hold each number from 0 to {k - 1} once. Pass a permutation, or none.")
            order = order.copy()
        common_device({"weight": packed.data, "scale": scale, "offset": offset, "order": order})
        vars(self).update(packed=packed, scale=dense(scale), offset=offset, group_size=group, order=order)

    @property
    def shape(self) -> tuple[int, int]:
        return self.packed.shape

    @property
    def dtype(self) -> str:
        return self.packed.dtype

    @cached_property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return self.packed.data, self.scale, *(() if self.offset is None else (self.offset,))

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    @cached_property
    def traits(self) -> tuple[tuple[str, Any], ...]:
        """The fields of `WeightQuantMatmul` that the weight decides."""
        k, n = self.shape
        offset = None if self.offset is None else self.offset.dtype.name
        fields = {"k": k, "n": n, "weight": self.dtype, "group_size": self.group_size, "scale": self.scale.dtype.name}
        per_tensor = self.group_size == 0 and self.scale.size < n
        return *fields.items(), ("offset", offset), ("transposed", self.packed.transposed), ("per_tensor", per_tensor)

    @cached_property
    def look(self) -> tuple[str, list[int]] | None:
        """For `runtime.replay`: all that decides which calls it fits, and its addresses."""
        plain = self.order is None and self.packed.look
        return (sys.intern(repr(self)), list(map(data_address, self.arrays))) if plain else None

    def to(self, where: Any) -> "QuantizedWeight":
        """The same weight beside `where`: an array of PyTorch or CuPy, "cpu", or a PyTorch device such as "cuda"."""
        offset, order = (None if array is None else moved(array, where) for array in (self.offset, self.order))
        return QuantizedWeight(self.packed.to(where), moved(self.scale, where), offset, self.group_size, order)

    def dequantize(self, dtype: Any = np.float32) -> np.ndarray:
        """The dense (k, n) weight, in NumPy."""
        name = checks.dtype_name("dtype", dtype, (*FLOATS, "float64"))
        real: Any = np.float64 if name == "float64" else np.float32
        values, group = unpack(self.packed).astype(real, order="C"), self.group_size or self.shape[0]
        scale, *offset = (np.atleast_2d(to_host(array)) for array in self.arrays[1:])
        for row, first in enumerate(range(0, self.shape[0], group)):
            if offset:
                values[first : first + group] += offset[0][row].astype(real)
            values[first : first + group] *= scale[row].astype(real)
        values = values if self.order is None else values[np.argsort(to_host(self.order))]
        return values.astype(name, copy=False)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy has other addresses, so it leaves `look` behind.
        return type(self), (self.packed, self.scale, self.offset, self.group_size, self.order)

    def __repr__(self) -> str:
        return f"QuantizedWeight({', '.join(f'{name}={value!r}' for name, value in self.traits)})"
