"""Cheap tests of whether a thread's results lie within y. The tensor cores are idle while these run."""

from functools import partial

import tvm_ffi
from tvm import tirx

from ...ir.decode import Expr
from ...ir.tensors import index
from ...schedules.scheduled import Var
from ...targets.declaration import Stmt
from ..overflow import map_results
from ..rewriting import collect, map_loops, substitute, uses
from .memory import Memory
from .statements import find_loop, only_if

_BEYOND_ANY_TILE = 1 << 16


def with_plain_guards(results: Stmt, run: Var, rows: Expr, columns: int) -> Stmt:
    """In place of TVM's guard on each store. The loop `run` shares one, unless y's edge can cut it."""
    results = tvm_ffi.structural_map(results, (tirx.IfThenElse, lambda guard: guard.then_case))
    (store,), loop = collect(results, tirx.BufferStore), find_loop(results, run)
    inside = tirx.all(store.indices[0] < rows, store.indices[1] < columns)
    if columns % int(loop.extent):
        return map_results(results, partial(only_if, inside))
    return map_loops(results, [run], partial(only_if, substitute(inside, run, index(0))))


def with_narrow_guards(memory: Memory, body: Stmt) -> Stmt:
    """Each `position < limit` in unrolled loops becomes a constant's comparison with what is left, in int32."""
    unrolled = [loop.loop_var for loop in collect(body, tirx.For) if loop.kind == tirx.ForKind.UNROLLED]

    def narrow(test: Expr) -> Expr:
        first = position = memory.simplify(test.a)
        for variable in unrolled:
            first = substitute(first, variable, index(0))
        if not any(uses(position, variable) for variable in unrolled):
            return position < test.b
        left = tirx.min(test.b - memory.simplify(first), index(_BEYOND_ANY_TILE))
        return memory.simplify(position - first).astype("int32") < left.astype("int32")

    def narrowed(guard: Stmt) -> Stmt:
        condition = tvm_ffi.structural_map(guard.condition, (tirx.LT, narrow))
        return tirx.IfThenElse(condition, guard.then_case, guard.else_case)

    return tvm_ffi.structural_map(body, (tirx.IfThenElse, narrowed))
