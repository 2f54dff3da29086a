"""Random arguments for an operator, and what the reference makes of them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import reference
from ..formats.packing import Packed, storage_shape
from ..formats.scale_words import trans_quant_param
from ..formats.table import E8M0, FORMATS, FP8
from ..formats.weights import QuantizedWeight
from . import AllGatherMatmul, Operator, WeightQuantMatmul
from .all_gather import scale_shapes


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


def _factors(rng: np.random.Generator, dtype: str | None, shape: Any, size: float = 1 / 16) -> Any:
    if dtype is None or shape is None:
        return None
    if dtype == E8M0:
        return rng.integers(118, 126, shape, np.uint8).view(dtype)
    values = rng.uniform(-size, size, shape).astype(np.float32)
    return trans_quant_param(values) if dtype == "uint64" else values.astype(dtype)


def random_weights(op: Operator, rng: np.random.Generator) -> dict[str, Any]:
    """The arguments of `op` that do not depend on m, by name."""
    bias = _factors(rng, op.bias, op.n, 1)
    if isinstance(op, AllGatherMatmul):
        scale = _factors(rng, "uint64" if op.packed_scale else op.scale_type, scale_shapes(op.mode, 1, op.k, op.n)[1])
        return {
            "x2": random_operand(rng, op.x2, (op.k, op.n), op.layout, op.transposed, op.fast_accumulate),
            "bias": bias,
            "x2_scale": scale.swapaxes(0, 1).copy().swapaxes(0, 1) if op.scale_transposed else scale,
        }
    packed = random_operand(rng, op.weight, (op.k, op.n), "nz", op.transposed)
    factors = _factors(rng, op.scale, op.scale_shape), _factors(rng, op.offset, op.scale_shape, 8)
    return {
        "w": QuantizedWeight(packed, *factors, op.group_size, rng.permutation(op.k) if op.order else None),
        "bias": bias,
        "quant_scale": _factors(rng, op.quant_scale, op.n, 2),
        "quant_offset": _factors(rng, "float32" if op.quant_offset else None, op.n, 9),
    }


def bytes_of(weights: Mapping[str, Any]) -> int:
    """The size of some arguments."""
    return sum((w.data if isinstance(w, Packed) else w).nbytes for w in weights.values() if w is not None)


def random_rows(op: Operator, m: int, rng: np.random.Generator) -> dict[str, Any]:
    """The arguments of `op` that depend on m, by name."""
    if isinstance(op, WeightQuantMatmul):
        return {"x": rng.standard_normal((m, op.k), np.float32).astype(op.x)}
    return {
        "x1": random_operand(rng, op.x1, (m, op.k), "nd", coarse=op.fast_accumulate),
        "x1_scale": _factors(rng, op.scale_type, scale_shapes(op.mode, m, op.k, op.n)[0]),
    }


def random_arguments(op: Operator, m: int, rng: np.random.Generator) -> dict[str, Any]:
    return random_rows(op, m, rng) | random_weights(op, rng)


def some_columns(n: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` at each edge, and as many between."""
    return np.unique(np.r_[-count:count, rng.integers(0, n, count)] % n)


def expected_for(
    op: Operator, arguments: list[dict[str, Any]], rank: int = 0, columns: reference.Columns = slice(None)
) -> reference.Expected:
    """On one rank, given the `arguments` of each."""
    own = arguments[rank]
    if isinstance(op, WeightQuantMatmul):
        return reference.weight_quant_matmul(**own, columns=columns)
    shards = [each["x1"] for each in arguments]
    scales = [(each if op.gathers_scale else own)["x1_scale"] for each in arguments]
    x1_scales = None if own["x1_scale"] is None else scales
    return reference.all_gather_matmul(shards, own["x2"], own["bias"], x1_scales, own["x2_scale"], op.out, columns)
