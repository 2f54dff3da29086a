"""Turns vector loads of nearby elements, which TVM would fetch one by one, into a contiguous load and a shuffle."""

from typing import Any

import tvm_ffi
from tvm import ir, sym, tirx

from ..ir.decode import Expr, lanes
from ..ir.tensors import PrimFunc, index
from ..targets.vectors import shuffle

_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.FloorDiv, tirx.FloorMod)


def _lane(vector: Expr, lane: int) -> Expr | None:
    if isinstance(vector, tirx.Ramp):
        return vector.base + vector.stride * lane
    if isinstance(vector, tirx.Broadcast):
        return vector.value
    if isinstance(vector, _ARITHMETIC):
        a, b = _lane(vector.a, lane), _lane(vector.b, lane)
        return None if a is None or b is None else type(vector)(a, b)
    return None


def widen_loads(func: PrimFunc) -> PrimFunc:
    """It applies to 4-bit elements, which share bytes, and to mx scales, which alternate. It reads no further."""
    analyzer = sym.Analyzer()

    def widen(load: Any) -> Expr:
        where = load.indices[-1]
        is_contiguous = isinstance(where, tirx.Ramp) and analyzer.can_prove_equal(where.stride, 1)
        if lanes(where) == 1 or is_contiguous or (first := _lane(where, 0)) is None:
            return load
        offsets = [analyzer.simplify(_lane(where, lane) - first) for lane in range(lanes(where))]
        if not all(isinstance(offset, tirx.IntImm) and 0 <= offset.value < 2 * len(offsets) for offset in offsets):
            return load
        span = max(map(int, offsets)) + 1
        if span == 1:
            return tirx.Broadcast(load.source[first], len(offsets))
        return shuffle([load.source[tirx.Ramp(first, index(1), span)]], map(int, offsets))

    return func.with_body(tvm_ffi.structural_map(func.body, (ir.TensorLoad, widen)))
