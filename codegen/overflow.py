"""Finds the results whose float32 arithmetic overflowed, so that they can be computed again in float64."""

from collections.abc import Callable
from functools import reduce

import tvm_ffi
from tvm import ir, tirx

from ..ir.decode import INFINITY_BITS, Expr, constant, lanes, magnitude_bits
from ..ir.tensors import PrimFunc
from ..schedules.scheduled import SUMS
from ..targets.declaration import Buffer
from ..targets.vectors import llvm
from .rewriting import collect, missing, stage_buffers
from .routines import Stmt, pointer, typed

_ARITHMETIC = tirx.Add, tirx.Mul


def _terms(value: Expr) -> list[Expr]:
    """What `value` adds and multiplies."""
    return [*_terms(value.a), *_terms(value.b)] if isinstance(value, _ARITHMETIC) else [value]


def _buffer_read(value: Expr) -> Buffer | None:
    load = value.value if isinstance(value, tirx.Broadcast) else value
    return load.source if isinstance(load, ir.TensorLoad) else None


def _is_parameter(buffer: Buffer | None, name: str) -> bool:
    """A parameter's name is part of the calling convention, and lowering keeps it."""
    return buffer is not None and buffer.scope() == "global" and buffer.name == name


def map_results(body: Stmt, change: Callable[[Stmt], Stmt]) -> Stmt:
    """`body` with each store to y changed. There must be one."""
    if not any(_is_parameter(store.buffer, "y") for store in collect(body, tirx.BufferStore)):
        raise missing("a store to y")
    return tvm_ffi.structural_map(body, (tirx.BufferStore, lambda s: change(s) if _is_parameter(s.buffer, "y") else s))


def _not_finite(value: Expr) -> Expr:
    bits = magnitude_bits(value)
    return bits >= constant(INFINITY_BITS, bits)


def overflow_tests(store: Stmt, sums: Buffer, not_finite: Callable[[Expr], Expr] = _not_finite) -> tuple[Expr, Expr]:
    """Two conditions on a store to y. The first is quick, and rarely holds. Where both hold, it may have overflowed.

    The second rules out a total that is infinite because its bias is, as where a vocabulary is masked. An epilogue
    could hide that a total is not finite, so they are on what it is given.
    """

    def is_total(term: Expr) -> bool:
        return sums.same_as(_buffer_read(term))

    def is_input(term: Expr) -> bool:
        # A row's factor is not a caller's own value: it is prepared, or on a GPU a choice between itself and NaN.
        is_row_factor = _is_parameter(_buffer_read(term), "row_factor") or isinstance(term, tirx.Select)
        return not (is_total(term) or is_row_factor or isinstance(term, tirx.FloatImm))

    def tests(value: Expr) -> tuple[Expr, Expr] | None:
        nodes = [node for node in collect(value, (*_ARITHMETIC, ir.TensorLoad)) if any(map(is_total, _terms(node)))]
        if not nodes:
            return None
        terms = _terms(unrounded := max(nodes, key=lambda node: len(_terms(node))))
        inputs = list(filter(is_input, terms))
        total, result = not_finite(next(filter(is_total, terms))), not_finite(unrounded)
        if not inputs:
            return result, result
        return result, tirx.Or(total, tirx.And(result, tirx.Not(reduce(tirx.Or, map(not_finite, inputs)))))

    named = [name.value for name in collect(store.value, tirx.Let)]
    if not (found := list(filter(None, map(tests, named or [store.value])))):
        raise missing(f"a load of {sums.name} in each store to y")
    return reduce(tirx.Or, (rare for rare, _ in found)), reduce(tirx.Or, (sure for _, sure in found))


def _in_any_lane(condition: Expr) -> Expr:
    if lanes(condition) == 1:
        return condition
    ones, zeros = (tirx.Broadcast(tirx.const(number, "int32"), lanes(condition)) for number in (-1, 0))
    return llvm("int32", "llvm.vector.reduce.or", tirx.Select(condition, ones, zeros)) != 0


def flag_overflow(func: PrimFunc, columns: int) -> PrimFunc:
    """A lowered `multiply`, with one more parameter: `overflowed`, an int32 for each row, which it sets to 1."""
    rows, address = func.params[0], pointer("overflowed")
    flags = tirx.decl_buffer((rows,), "int32", "overflowed", layout=None)
    sums = stage_buffers(func.body, [SUMS])[SUMS]

    def checked(store: Stmt) -> Stmt:
        (place,), (rare, overflowed) = store.indices, overflow_tests(store, sums)
        row = tirx.truncdiv(place.base if isinstance(place, tirx.Ramp) else place, columns)
        flag = tirx.IfThenElse(
            tirx.all(flags[row] == 0, _in_any_lane(overflowed)), tirx.BufferStore(flags, 1, [row]), None
        )
        return tirx.SeqStmt([tirx.IfThenElse(_in_any_lane(rare), flag, None), store])

    body = tirx.SeqStmt([tirx.DeclBuffer(flags, data=typed(address, "int32")), map_results(func.body, checked)])
    return tirx.PrimFunc([*func.params, address], body, attrs=func.attrs)
