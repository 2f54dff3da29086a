"""The number formats, one row each."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from . import hifloat8


@dataclass(frozen=True, eq=False)
class Format:
    """How one element is stored."""

    name: str
    bits: int
    scalar: type
    """The NumPy or ml_dtypes type that holds one element, a byte each for the 4-bit formats."""
    integer: bool = False
    finite: bool = False
    """Whether every bit pattern is a finite number."""
    carrier: str | None = None
    """The 32-bit dtype whose words may carry eight elements each."""

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.scalar)

    @cached_property
    def storage(self) -> str:
        """The unsigned type in which kernels see these bits."""
        return f"uint{max(self.bits, 8)}"

    @cached_property
    def has_dtype(self) -> bool:
        """Whether a plain array of `dtype` holds it as it is stored."""
        return self.bits > 4 and self.dtype.name == self.name

    @property
    def per_unit(self) -> int:
        """Elements in one unit of `storage`."""
        return 2 if self.bits == 4 else 1

    @property
    def tile_width(self) -> int:
        """C0: the elements in one row of a FRACTAL_NZ tile."""
        return 32 if self.bits == 8 else 16

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """The values, as float32, of one bit pattern per element."""
        return codes.view(self.dtype).astype(np.float32)

    def encode(self, values: np.ndarray) -> np.ndarray:
        """The bit patterns of `values`, one per element, converted as ml_dtypes does."""
        return values.astype(self.dtype, copy=False).view(self.storage)

    def round(self, values: np.ndarray) -> np.ndarray:
        """`encode` for contiguous float32 values and a float format of up to 8 bits, several times as fast."""
        # Such a format sees only the top half of a float32, and whether anything is set below it.
        bits = values.view(np.uint32)
        return self._by_top_half.take((((bits & 0xFFFF) + 0xFFFF) | bits) >> 16)

    @cached_property
    def _by_top_half(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.encode((np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32))

    @cached_property
    def values(self) -> np.ndarray:
        """The value of each bit pattern, for formats of up to 8 bits."""
        return self.decode(np.arange(1 << self.bits, dtype=np.uint8))


class _HiFloat8(Format):
    def decode(self, codes: np.ndarray) -> np.ndarray:
        return hifloat8.decode(codes)

    def encode(self, values: np.ndarray) -> np.ndarray:
        return hifloat8.encode(values)


FORMATS = {
    row.name: row
    for row in (
        Format("float32", 32, np.float32),
        Format("float16", 16, np.float16),
        Format("bfloat16", 16, ml_dtypes.bfloat16),
        Format("float8_e4m3fn", 8, ml_dtypes.float8_e4m3fn),
        Format("float8_e5m2", 8, ml_dtypes.float8_e5m2),
        Format("float8_e8m0fnu", 8, ml_dtypes.float8_e8m0fnu),
        _HiFloat8("hifloat8", 8, np.uint8),
        Format("float4_e2m1fn", 4, ml_dtypes.float4_e2m1fn, finite=True, carrier="float32"),
        Format("int8", 8, np.int8, integer=True, finite=True),
        Format("int4", 4, ml_dtypes.int4, integer=True, finite=True, carrier="int32"),
        Format("uint64", 64, np.uint64),  # packed scales
    )
}
FLOATS = ("float16", "bfloat16", "float32")
E8M0 = "float8_e8m0fnu"
FP4 = "float4_e2m1fn"
FP8 = ("float8_e4m3fn", "float8_e5m2")
TILE_HEIGHT = 16
"""The rows of a FRACTAL_NZ tile."""


def cdiv(a: Any, b: int) -> Any:
    """Division rounded up, for integers and for TVM's expressions."""
    return (a + (b - 1)) // b


def round_up(a: Any, b: int) -> Any:
    return cdiv(a, b) * b
