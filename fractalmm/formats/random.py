"""Random operands, for checking and timing kernels."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .packing import Packed, storage_shape
from .scale_words import trans_quant_param
from .table import E8M0, FORMATS, FP8


def random_operand(
    rng: np.random.Generator,
    dtype: str,
    shape: tuple[int, int],
    layout: str,
    transposed: bool = False,
    coarse: bool = False,
) -> Packed:
    """Its padding is random too. `coarse` FP8 values have sums that even FP8 tensor cores keep exactly.

    With those, a kernel with `fast_accumulate` can be held to the usual bound: its own would hide a misplaced element.
    """
    format = FORMATS[dtype]
    stored = storage_shape(format, shape, layout, transposed)
    units = rng.integers(0, 1 << max(format.bits, 8), stored, format.storage)
    if format.bits == 16:
        units = format.encode(rng.standard_normal(1 << 16, np.float32))[units]
    elif not format.finite:
        usable = (
            np.isin(format.values, np.arange(-8, 9) / 2) if coarse and dtype in FP8 else np.abs(format.values) <= 128
        )
        units = np.resize(np.flatnonzero(usable).astype(np.uint8), 256)[units]
    return Packed(units, dtype, shape, layout, transposed)


def random_factors(rng: np.random.Generator, dtype: str | None, shape: Any, size: float = 1 / 16) -> Any:
    if dtype is None or shape is None:
        return None
    if dtype == E8M0:
        return rng.integers(118, 126, shape, np.uint8).view(dtype)
    if dtype == "int8":
        return rng.integers(-128, 128, shape, np.int8)
    values = rng.uniform(-size, size, shape).astype(np.float32)
    return trans_quant_param(values) if dtype == "uint64" else values.astype(dtype)


def bytes_of(weights: Mapping[str, Any]) -> int:
    """The size of some arguments."""
    return sum((w.data if isinstance(w, Packed) else w).nbytes for w in weights.values() if w is not None)


def some_columns(n: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` at each edge, and as many between."""
    return np.unique(np.r_[-count:count, rng.integers(0, n, count)] % n)
