"""A quantised weight: its FRACTAL_NZ codes, with the scales and offsets that give them their values."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .. import checks
from ..errors import ArgumentError
from ..runtime.arrays import as_array, common_device, dense, moved, to_host
from ..runtime.tensor_memory import ArrayHolder
from .packing import Packed, unpack
from .sharding import checked_share, cut, cut_pairs, obstacle_to_cut, share_of
from .table import E8M0, FLOATS, FORMATS, FP4, FP8, cdiv

WEIGHT_TYPES = ("int8", "int4", FP4, *FP8)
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
    if offset and not FORMATS[weight].integer:
        raise ArgumentError(f"offset is given, but a {weight} weight takes none. Drop it, or use int4 or int8.")
    return group


def check_order(order: Any, k: int) -> Any:
    """A permutation of k rows, as int32."""
    array = as_array("order", order)
    checks.dtype_name("order", array.dtype, ("int32", "int64"))
    rows = to_host(array)
    if rows.shape != (k,) or rows.min() < 0 or rows.max() >= k or not np.bincount(rows, minlength=k).all():
        raise ArgumentError(f"order must hold each number from 0 to {k - 1} once. Pass a permutation, or none.")
    return dense(array) if array.dtype == np.int32 else array.astype(np.int32)


@dataclass(frozen=True, eq=False, repr=False, init=False)
class QuantizedWeight(ArrayHolder):
    """A (k, n) weight whose values are `(packed + offset) * scale`.

    Args:
        packed: The codes, from `pack`.
        scale: One element, one for each column, or a row for each group. uint8 is read as E8M0. An FP8 weight may
            instead have one for each square block whose side is `group_size`.
        offset: For integers; it has the scale's shape.
        group_size: The rows of a group. It defaults to 32 for E8M0 scales, 128 for others of several rows, and else 0.
        order: Stored row p is the weight's row `order[p]`, so that a group may be any rows.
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
            widths = (n, cdiv(n, group)) if packed.dtype in FP8 else (n,)
            checks.shape("scale", scale, tuple((cdiv(k, group), width) for width in widths), why, way_out)
        else:
            why, way_out = f"n={n} with group_size=0", "Pass one scale per column or one in all, or set group_size."
            checks.shape("scale", scale, ((n,), (1, n), (1,), (1, 1)), why, way_out)
        if offset is not None:
            checks.shape("offset", offset, (scale.shape,), "scale", "Pass one offset for each scale.")
            offset = dense(offset)
        order = None if order is None else check_order(order, k)
        common_device({"weight": packed.data, "scale": scale, "offset": offset, "order": order})
        vars(self).update(packed=packed, group_size=group)
        self._hold(scale=dense(scale), offset=offset, order=order)

    @property
    def shape(self) -> tuple[int, int]:
        return self.packed.shape

    @property
    def dtype(self) -> str:
        return self.packed.dtype

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """The codes, the scale and any offset."""
        return self.packed.data, self.scale, *(() if self.offset is None else (self.offset,))

    @property
    def per_block(self) -> bool:
        return self.group_size > 0 and self.scale.shape[1] < self.shape[1]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    @cached_property
    def traits(self) -> tuple[tuple[str, Any], ...]:
        """The fields of `WeightQuantMatmul` that the weight decides, but for `order`.

        The runtime in an exported package reads this, so a field that an earlier release lacks is given only if set.
        """
        k, n = self.shape
        fields = {"k": k, "n": n, "weight": self.dtype, "group_size": self.group_size, "scale": self.scale.dtype.name}
        fields |= {"offset": None if self.offset is None else self.offset.dtype.name}
        fields |= {"transposed": self.packed.transposed, "per_tensor": self.group_size == 0 and self.scale.size < n}
        return *fields.items(), *[("per_block", True)] * self.per_block

    @cached_property
    def call_key(self) -> tuple[Any, ...]:
        """Its part of a call's key: all that decides which calls it fits, and its four arrays' memory."""
        return repr(self), self.packed.call_key[1], *map(self._memory, ("scale", "offset", "order"))

    def to(self, where: Any) -> "QuantizedWeight":
        """The same weight beside `where`: an array of PyTorch or CuPy, "cpu", or a PyTorch device such as "cuda"."""
        offset, order = (None if array is None else moved(array, where) for array in (self.offset, self.order))
        return QuantizedWeight(self.packed.to(where), moved(self.scale, where), offset, self.group_size, order)

    def share(self, rank: int, ranks: int, axis: int = 1) -> slice:
        """The columns, or with `axis=0` the rows, that `shard` gives that rank."""
        return share_of(self, rank, ranks, axis)

    def shard(self, rank: int, ranks: int, axis: int = 1) -> "QuantizedWeight":
        """A copy of one rank's columns, or with `axis=0` of its rows, with the same values. Groups stay whole."""
        return self.part(self.share(rank, ranks, axis), axis)

    def part(self, share: slice, axis: int = 1, parts: int = 1) -> "QuantizedWeight":
        """A copy of these columns or rows. With `parts=2`, of those columns of each half, as an epilogue pairs them."""
        if checks.integer("parts", parts, 1, 1 + checks.integer("axis", axis, 0, 1)) > 1:
            return QuantizedWeight(*cut_pairs(self, checked_share(share, self.shape[1], parts))).to(self.scale)
        if obstacle := obstacle_to_cut(self, axis, share := checked_share(share, self.shape[axis])):
            ordered = " Cut axis 1, or drop the order and give each rank the columns w.order[share] of x."
            raise ArgumentError(f"{obstacle}.{ordered if self.order is not None else ' Use share().'}")
        *arrays, order = cut(self, axis, share)
        order = order if self.order is None or axis else to_host(self.order)[share] - share.start
        return QuantizedWeight(*arrays, order).to(self.scale)  # type: ignore[call-arg]

    def dequantize(self, dtype: Any = np.float32) -> np.ndarray:
        """The dense (k, n) weight, in NumPy."""
        name = checks.dtype_name("dtype", dtype, (*FLOATS, "float64"))
        real: Any = np.float64 if name == "float64" else np.float32
        values, group = unpack(self.packed).astype(real, order="C"), self.group_size or self.shape[0]
        scale, *offset = (np.atleast_2d(to_host(array)) for array in self.arrays[1:])
        scale = scale.repeat(group, 1)[:, : self.shape[1]] if self.per_block else scale
        for row, first in enumerate(range(0, self.shape[0], group)):
            if offset:
                values[first : first + group] += offset[0][row].astype(real)
            values[first : first + group] *= scale[row].astype(real)
        values = values if self.order is None else values[np.argsort(to_host(self.order))]
        return values.astype(name, copy=False)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy has other memory, so it leaves `call_key` behind.
        return type(self), (self.packed, self.scale, self.offset, self.group_size, self.order)

    def __repr__(self) -> str:
        fields = *self.traits, *[("order", True)] * (self.order is not None)
        return f"QuantizedWeight({', '.join(f'{name}={value!r}' for name, value in fields)})"
