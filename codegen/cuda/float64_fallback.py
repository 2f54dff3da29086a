"""The pass that recomputes a result in float64 if its float32 arithmetic overflowed."""

from collections.abc import Callable
from functools import partial, reduce

import tvm_ffi
from tvm import tirx

from ...ir.decode import Expr
from ...ir.tensors import index
from ...schedules.cuda.nests import Elementwise, schedule_find_nan, schedule_float64
from ...schedules.cuda.tiling import Plan
from ...targets.declaration import Buffer, Stmt
from ..overflow import map_results, overflow_tests
from ..rewriting import collect, renamed, substitute
from .edges import bounds_of
from .memory import Memory
from .statements import find_loop, only_if, plain_loops


def _element(plan: Plan, memory: Memory, scheduled: Elementwise) -> Callable[..., Stmt]:
    """From two indices to the body of a function's `items` loops, in terms of the kernel's own sizes."""
    own = dict(zip(scheduled.func.params, plan.definition.sizes, strict=False))  # the sizes come first
    body = find_loop(plain_loops(scheduled.func), scheduled.items[1]).body
    body = tvm_ffi.structural_map(body, (tirx.Var, lambda variable: own.get(variable, variable)))
    memory.learn_ranges(body)
    if scheduled.total is not None:
        memory.for_each_half(scheduled.total, plan.matmul.halves)
    return lambda *at: reduce(lambda done, pair: substitute(done, *pair), zip(scheduled.items, at, strict=True), body)


def _not_finite(value: Expr) -> Expr:
    return tirx.Not(tirx.call_pure_extern("bool", "isfinite", value.astype("float32")))


def with_float64_fallback(plan: Plan, memory: Memory, results: Stmt, sums: Buffer) -> Stmt:
    """A thread recomputes those of its `results` that may have overflowed, unless their row holds NaN."""
    if not plan.definition.needs_wide:
        return results
    wide, nan = (_element(plan, memory, schedule(plan.matmul)) for schedule in (schedule_float64, schedule_find_nan))
    searched, depth = (memory.allocate(name, 1, "int64") for name in ("searched", "depth"))
    suspect = memory.allocate("suspect", 1, "bool")

    def overflowed(store: Stmt) -> Expr:
        return overflow_tests(store, sums, _not_finite)[1]

    def watched(store: Stmt) -> Stmt:
        found = tirx.all(overflowed(store), *bounds_of(plan, store))
        return tirx.SeqStmt([store, tirx.BufferStore(suspect, tirx.Or(suspect[0], found), [0])])

    def first_nan(row: Expr) -> Stmt:
        """It leaves `depth` at k if there is none. A thread's results come row by row, so each is searched once."""
        is_nan = collect(nan(row, depth[0]), tirx.BufferStore)[0].value
        step = tirx.Select(is_nan == 0, depth[0] + 1, index(plan.matmul.k + 1))
        search = tirx.While(depth[0] < plan.matmul.k, tirx.BufferStore(depth, step, [0]))
        start = tirx.BufferStore(searched, row, [0]), tirx.BufferStore(depth, index(0), [0])
        return only_if(searched[0] != row, *start, search)

    def recomputed(store: Stmt) -> Stmt:
        redo = only_if(depth[0] == plan.matmul.k, wide(*store.indices))
        checked = only_if(overflowed(store), first_nan(store.indices[0]), redo)
        return only_if(tirx.all(*bounds_of(plan, store)), memory.with_any_index(checked, sums))

    rolled = partial(renamed, kind=tirx.ForKind.SERIAL, annotations={"disable_unroll": True})
    fallback = tvm_ffi.structural_map(map_results(results, recomputed), (tirx.For, rolled))
    fallback = only_if(suspect[0], tirx.BufferStore(searched, index(-1), [0]), fallback)
    return tirx.SeqStmt([tirx.BufferStore(suspect, False, [0]), map_results(results, watched), fallback])
