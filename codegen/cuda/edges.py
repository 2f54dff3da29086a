"""Cheap tests of whether a thread's results lie within y. The tensor cores are idle while these run."""

import tvm_ffi
from tvm import tirx

from ...ir.decode import Expr
from ...ir.tensors import index
from ...schedules.cuda.tiling import Plan
from ...targets.declaration import Stmt
from ..overflow import map_results
from ..rewriting import collect, substitute, uses
from .memory import Memory
from .statements import only_if

_BEYOND_ANY_TILE = 1 << 16


def without_guards(body: Stmt) -> Stmt:
    return tvm_ffi.structural_map(body, (tirx.IfThenElse, lambda guard: guard.then_case))


def bounds_of(plan: Plan, store: Stmt) -> list[Expr]:
    """That its row is within y, and so is its column, unless every tile's are."""
    return [store.indices[0] < plan.definition.rows, *[store.indices[1] < plan.matmul.n] * plan.ragged_n]


def with_guarded_stores(plan: Plan, results: Stmt) -> Stmt:
    return map_results(results, lambda store: only_if(tirx.all(*bounds_of(plan, store)), store))


def with_narrow_guards(memory: Memory, body: Stmt) -> Stmt:
    """Each `position < limit` in unrolled loops becomes a constant's comparison with what is left, in int32."""
    unrolled = [loop.loop_var for loop in collect(body, tirx.For) if loop.kind == tirx.ForKind.UNROLLED]

    def narrow(test: Expr) -> Expr:
        if str(test.a.ty.dtype) != "int64":
            return test
        first = position = memory.simplify(test.a)
        for variable in unrolled:
            first = substitute(first, variable, index(0))
        if not any(uses(position, variable) for variable in unrolled):
            return position < test.b
        left = tirx.min(test.b - memory.simplify(first), index(_BEYOND_ANY_TILE))
        return memory.simplify(position - first).astype("int32") < left.astype("int32")

    return tvm_ffi.structural_map(body, (tirx.LT, narrow))
