"""Finds the results whose float32 arithmetic overflowed, so that they can be computed again in float64."""

from functools import partial, reduce
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ..ir.decode import INFINITY_BITS, Expr, constant, lanes, magnitude_bits
from ..ir.definition import PrimFunc
from ..targets.vectors import llvm
from .routines import Stmt, pointer, typed

_ARITHMETIC = tirx.Add, tirx.Mul


def _terms(value: Expr) -> list[Expr]:
    """What `value` adds and multiplies."""
    return [*_terms(value.a), *_terms(value.b)] if isinstance(value, _ARITHMETIC) else [value]


def _reads(name: str, value: Expr) -> bool:
    load = value.value if isinstance(value, tirx.Broadcast) else value
    return isinstance(load, ir.TensorLoad) and str(load.source.name).startswith(name)


_is_total = partial(_reads, "total")


def _not_finite(value: Expr) -> Expr:
    bits = magnitude_bits(value)
    return bits >= constant(INFINITY_BITS, bits)


def overflow_tests(store: Stmt) -> tuple[Expr, Expr]:
    """Two conditions on a store to y. The first is quick, and rarely holds. Where both hold, the result is in doubt.

    The second rules out a result that is infinite because its bias is, as where a vocabulary is masked.
    """
    nodes: list[Expr] = []
    tvm_ffi.structural_walk(store.value, ((*_ARITHMETIC, ir.TensorLoad), nodes.append))
    unrounded = max((n for n in nodes if any(map(_is_total, _terms(n)))), key=lambda node: len(_terms(node)))
    terms = _terms(unrounded)
    # A row's factor is not a caller's own value: a GPU's `prepare` may have made it NaN.
    inputs = [t for t in terms if not (_is_total(t) or _reads("row_factor", t) or isinstance(t, tirx.FloatImm))]
    total, result = _not_finite(next(filter(_is_total, terms))), _not_finite(unrounded)
    if not inputs:
        return result, result
    return result, tirx.Or(total, tirx.And(result, tirx.Not(reduce(tirx.Or, map(_not_finite, inputs)))))


def _in_any_lane(condition: Expr) -> Expr:
    if lanes(condition) == 1:
        return condition
    ones, zeros = (tirx.Broadcast(tirx.const(number, "int32"), lanes(condition)) for number in (-1, 0))
    return llvm("int32", "llvm.vector.reduce.or", tirx.Select(condition, ones, zeros)) != 0


def flag_overflow(func: PrimFunc, columns: int) -> PrimFunc:
    """A lowered `multiply`, with one more parameter: `overflowed`, an int32 for each row, which it sets to 1."""
    rows, address = func.params[0], pointer("overflowed")
    flags, found = tirx.decl_buffer((rows,), "int32", "overflowed", layout=None), []

    def watched(store: Any) -> Stmt:
        if store.buffer.name != "y":
            return store
        found.append(store)
        (place,), (rare, in_doubt) = store.indices, overflow_tests(store)
        row = tirx.truncdiv(place.base if isinstance(place, tirx.Ramp) else place, columns)
        flag = tirx.IfThenElse(
            tirx.all(flags[row] == 0, _in_any_lane(in_doubt)), tirx.BufferStore(flags, 1, [row]), None
        )
        return tirx.SeqStmt([tirx.IfThenElse(_in_any_lane(rare), flag, None), store])

    body = tvm_ffi.structural_map(func.body, (tirx.BufferStore, watched))
    if not found:
        raise AssertionError("multiply has no store to y")
    body = tirx.SeqStmt([tirx.DeclBuffer(flags, data=typed(address, "int32")), body])
    return tirx.PrimFunc([*func.params, address], body, attrs=func.attrs)
