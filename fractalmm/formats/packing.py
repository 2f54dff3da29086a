"""Matrices in forms that NumPy cannot hold: 4-bit pairs, hifloat8, FRACTAL_NZ."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from .. import checks
from ..errors import ArgumentError
from ..runtime.arrays import aligned_zeros, as_array, as_numpy, dense, moved, to_host
from ..runtime.tensor_memory import ArrayHolder
from .blocks import for_each
from .table import FORMATS, TILE_HEIGHT, Format, cdiv

LAYOUTS = ("nz", "nd")
PACKABLE = tuple(name for name, format in FORMATS.items() if format.bits <= 16)
_BLOCK = 512
"""Matrices are packed in squares of this side, which stay in the cache even while they are transposed."""


def storage_shape(format: Format, shape: tuple[int, int], layout: str, transposed: bool) -> tuple[int, ...]:
    """The shape of `Packed.data`, in units of `format.storage`."""
    lines, length = shape[::-1] if transposed else shape
    if layout == "nd":
        return lines, cdiv(length, format.per_unit)
    return cdiv(length, format.tile_width), cdiv(lines, TILE_HEIGHT), TILE_HEIGHT, format.tile_width // format.per_unit


@dataclass(frozen=True, eq=False, repr=False)
class Packed(ArrayHolder):
    """A matrix's bytes, with what it takes to read them.

    Args:
        data: Bytes, the type itself, or a 4-bit type's int32 or float32 carrier. It is not copied if it is contiguous.
        dtype: The name of a number format.
        shape: The matrix's own, so (k, n) for a weight.
        layout: "nz" for FRACTAL_NZ's tiles, or "nd" for plain rows.
        transposed: Whether memory holds the transpose.
    """

    data: np.ndarray
    dtype: str
    shape: tuple[int, int]
    layout: str = "nz"
    transposed: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.shape, tuple | list) or len(self.shape) != 2:
            raise ArgumentError(f"shape is {self.shape!r}, but must be two integers. Pass (k, n).")
        vars(self).update(
            dtype=checks.dtype_name("dtype", self.dtype, PACKABLE),
            shape=tuple(checks.integer("shape", extent, 0) for extent in self.shape),
            layout=checks.choice("layout", self.layout, LAYOUTS),
            transposed=checks.flag("transposed", self.transposed),
        )
        self._hold(data=self._storage_of(self.data))

    @property
    def format(self) -> Format:
        return FORMATS[self.dtype]

    def _storage_of(self, given: Any) -> np.ndarray:
        format = self.format
        is_bytes = isinstance(given, bytes | bytearray | memoryview)
        data = np.frombuffer(given, np.uint8) if is_bytes else as_array("data", given, constant=True)
        if format.bits == 4 and data.dtype == format.dtype:
            raise ArgumentError(f"data holds one {self.dtype} to a byte, but must hold two. Use pack() on it.")
        own = format.carrier or str(format.dtype)
        checks.dtype_name("data", data.dtype, ("uint8", "int8", format.storage, own))
        wanted = storage_shape(format, self.shape, self.layout, self.transposed)
        unit = np.dtype(format.storage).itemsize
        *outer, row_bytes = *wanted[:-1], wanted[-1] * unit
        natural = (*outer, row_bytes // data.itemsize)
        if self.layout == "nz" and data.ndim == 2 and not set(data.shape).isdisjoint(self.shape):
            raise ArgumentError(
                f"data has shape {data.shape}, as a plain matrix does, but {self._description} is stored in tiles. "
                "Use pack() on a matrix's values, or flatten bytes that are in tiles already."
            )
        is_view = data.shape == natural[::-1] and (data.shape != natural or runs_down_columns(data))
        if self.layout == "nd" and self.transposed and is_view:
            data = data.T
        misshapen = data.ndim == len(wanted) and data.shape != natural
        if data.nbytes != prod(wanted) * unit or row_bytes % data.itemsize or misshapen:
            raise ArgumentError(
                f"data has shape {data.shape} of {data.dtype}, but {self._description} is stored as {wanted} of "
                f"{format.storage}. Check shape, layout and transposed; a carrier holds eight elements to a word."
            )
        return dense(dense(data).reshape(-1).view(format.storage)).reshape(wanted)

    @property
    def _description(self) -> str:
        return f"{self.dtype} {self.shape}, {self.layout.upper()}{', transposed' * self.transposed}"

    def __repr__(self) -> str:
        return f"Packed({self._description})"

    @cached_property
    def call_key(self) -> tuple[str, Any]:
        """Its part of a call's key: all that decides which calls it fits, and its memory."""
        return self._description, self._memory("data")

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy has other memory, so it leaves `call_key` behind.
        return type(self), (self.data, self.dtype, self.shape, self.layout, self.transposed)

    def __deepcopy__(self, memo: Any) -> "Packed":
        data = aligned_zeros(self.data.shape, self.data.dtype) if self.data.device == "cpu" else self.data.copy()
        data[...] = self.data
        return replace(self, data=data)

    def codes(self) -> np.ndarray:
        """The bit pattern of each element, in the logical shape."""
        lines, length = self.shape[::-1] if self.transposed else self.shape
        units = to_host(self.data)
        if self.layout == "nz":
            tiles, tile_rows, _, width = units.shape
            tiled = units.reshape(tiles, tile_rows * TILE_HEIGHT, width).view(np.uint64)
            units = tiled.transpose(1, 0, 2).copy().view(units.dtype).reshape(tile_rows * TILE_HEIGHT, tiles * width)
        if self.format.bits == 4:
            pairs = units.astype(np.uint16)
            units = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
        return units[:lines, :length].T if self.transposed else units[:lines, :length]

    def with_layout(self, layout: str, transposed: bool | None = None) -> "Packed":
        """The same elements, bit for bit, in another order."""
        transposed = self.transposed if transposed is None else transposed
        return pack_codes(self.codes(), self.format, layout, transposed).to(self.data)

    def to(self, where: Any) -> "Packed":
        """The same bytes beside `where`: an array of PyTorch or CuPy, "cpu", or a PyTorch device such as "cuda"."""
        return replace(self, data=moved(self.data, where))


def runs_down_columns(matrix: np.ndarray) -> bool:
    """Whether it is a view of the transpose of what memory holds."""
    return not matrix.flags.c_contiguous and abs(matrix.strides[0]) < abs(matrix.strides[1])


def pack_codes(
    source: np.ndarray,
    format: Format,
    layout: str,
    transposed: bool,
    encode: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> Packed:
    """Packs the bit patterns that `encode` gives for each block of `source`. Bits above the format's are dropped."""
    rows, columns = source.shape
    wanted = storage_shape(format, (rows, columns), checks.choice("layout", layout, LAYOUTS), transposed)
    packed = Packed(aligned_zeros(wanted, format.storage), format.name, (rows, columns), layout, transposed)
    source, width = source.T if transposed else source, format.tile_width

    def pack_lines(line: int) -> None:
        for first in range(0, source.shape[1], _BLOCK):
            codes = encode(source[line : line + _BLOCK, first : first + _BLOCK])
            lines, length = codes.shape
            units = np.zeros((lines, cdiv(length, width) * width), format.storage)
            units[:, :length] = codes
            if format.bits == 4:
                pairs = units.view(np.uint16) & 0x0F0F
                units = (pairs | pairs >> 4).astype(np.uint8)
            if layout == "nd":
                start, count = first // format.per_unit, cdiv(length, format.per_unit)
                packed.data[line : line + lines, start : start + count] = units[:, :count]
            else:
                words = units.reshape(lines, -1, wanted[-1]).view(np.uint64).transpose(1, 0, 2)
                tiles = packed.data.reshape(wanted[0], -1, wanted[-1]).view(np.uint64)
                tiles[first // width : first // width + len(words), line : line + lines] = words

    for_each(range(0, source.shape[0], _BLOCK), pack_lines)
    return packed


def as_matrix(argument: str, value: Any, on_any_device: bool = False) -> np.ndarray:
    """A two-dimensional array of real numbers."""
    read = as_array if on_any_device else as_numpy
    matrix = np.array(value) if isinstance(value, list) else read(argument, value, constant=True)
    if matrix.ndim != 2:
        raise ArgumentError(f"{argument} has shape {matrix.shape}, but must be a matrix. Reshape it to two axes.")
    if max(matrix.shape) > checks.MAX_EXTENT:
        raise ArgumentError(
            f"{argument} has shape {matrix.shape}, but no axis may be over {checks.MAX_EXTENT}. Split it."
        )
    if not np.can_cast(matrix.dtype, np.float64):
        raise ArgumentError(f"{argument} is {matrix.dtype}, but must hold real numbers. Convert it to float32.")
    return matrix


def pack(values: Any, dtype: Any, layout: str = "nz", transposed: bool = False) -> Packed:
    """Stores a matrix without rounding it, and gives a `Packed`. To round, use `quantize`.

    Args:
        values: The matrix, all of whose elements `dtype` can hold.
        dtype: The name of a number format.
        layout: "nz" for FRACTAL_NZ's tiles, or "nd" for plain rows.
        transposed: Whether to store the transpose.
    """
    format = FORMATS[checks.dtype_name("dtype", dtype, PACKABLE)]
    matrix = as_matrix("values", values)
    own_type = matrix.dtype == format.dtype and format.dtype.name == format.name

    def encode(block: np.ndarray) -> np.ndarray:
        if own_type:
            return block.view(format.storage)
        with np.errstate(all="ignore"):
            codes, back = _round_trip(block, format)
            wrong = back != block
            if wrong.any() and (wrong := wrong & ((back == back) | (block == block))).any():
                raise ArgumentError(
                    f"values holds {block[wrong][0]}, which {format.name} cannot represent. "
                    "Pass exact values, or use quantize() to round them."
                )
        return codes

    return pack_codes(matrix, format, layout, checks.flag("transposed", transposed), encode)


def _round_trip(block: np.ndarray, format: Format) -> tuple[np.ndarray, np.ndarray]:
    """Some bit pattern for each value, and that pattern's own value."""
    if format.integer:
        spare = 8 - format.bits
        codes = block.astype(np.int8)
        return codes.view(np.uint8), (codes * np.int8(1 << spare)) >> spare if spare else codes
    if format.bits > 8:
        codes = format.encode(block)
        return codes, format.decode(codes)
    codes = format.round(np.ascontiguousarray(block, np.float32))
    return codes, format.values.take(codes)


def unpack(packed: Packed) -> np.ndarray:
    """The values of `packed`: int8 for int4, float32 for fp4 and hifloat8, and otherwise their own type."""
    if not hasattr(packed, "codes"):  # an exported package has its own copy of the class
        raise ArgumentError(f"packed is a {type(packed).__name__}, but must be a Packed. Wrap it with Packed().")
    format, codes = packed.format, packed.codes()
    if format.bits == 4 and format.integer:
        return (codes ^ 8).view(np.int8) - np.int8(8)
    if not format.has_dtype:
        return format.values[codes]
    return codes.view(format.dtype).copy()
