"""The pass that recomputes a result in float64 if its float32 arithmetic overflowed."""

from collections.abc import Callable
from functools import reduce
from math import prod

import tvm_ffi
from tvm import tirx

from ...formats.table import cdiv
from ...ir.decode import Expr
from ...ir.tensors import index
from ...schedules.cuda.nests import Elementwise, schedule_find_nan, schedule_float64
from ...schedules.cuda.tiling import Plan
from ...targets.declaration import Buffer, Stmt
from ..overflow import map_results, overflow_tests
from ..rewriting import collect, substitute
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
    loops = collect(results, tirx.For)
    number = reduce(lambda inner, loop: inner * loop.extent + loop.loop_var, loops, index(0))
    words = range(cdiv(prod(int(loop.extent) for loop in loops), 64))
    flags, none = memory.allocate("flags", len(words), "uint64"), tirx.const(0, "uint64")
    bit = tirx.const(1, "uint64") << (number % 64).astype("uint64")

    def checked(store: Stmt) -> Stmt:
        flag = tirx.Select(overflow_tests(store, sums, _not_finite)[1], bit, none)
        return tirx.SeqStmt([store, tirx.BufferStore(flags, flags[number // 64] | flag, [number // 64])])

    def first_nan(row: Expr) -> Stmt:
        """It leaves `depth` at k if there is none. A thread's results come row by row, so each is searched once."""
        is_nan = collect(nan(row, depth[0]), tirx.BufferStore)[0].value
        step = tirx.Select(is_nan == 0, depth[0] + 1, index(plan.matmul.k + 1))
        search = tirx.While(depth[0] < plan.matmul.k, tirx.BufferStore(depth, step, [0]))
        start = tirx.BufferStore(searched, row, [0]), tirx.BufferStore(depth, index(0), [0])
        return only_if(searched[0] != row, *start, search)

    def recomputed(store: Stmt) -> Stmt:
        redo = only_if(depth[0] == plan.matmul.k, wide(*store.indices))
        # An index that is not a constant would move the words out of registers.
        own = reduce(lambda other, word: tirx.Select(number // 64 == word, flags[word], other), words[1:], flags[0])
        return only_if(own & bit != none, first_nan(store.indices[0]), redo)

    def rolled(loop: Stmt) -> Stmt:
        variable = tirx.Var(str(loop.loop_var.name), "int64")
        body = substitute(loop.body, loop.loop_var, variable)
        return tirx.For(
            variable, loop.min, loop.extent, tirx.ForKind.SERIAL, body, annotations={"disable_unroll": True}
        )

    cleared = (tirx.BufferStore(flags, none, [word]) for word in words)
    any_flag, start = tirx.any(*(flags[word] != none for word in words)), tirx.BufferStore(searched, index(-1), [0])
    fallback = tvm_ffi.structural_map(map_results(results, recomputed), (tirx.For, rolled))
    return tirx.SeqStmt([*cleared, map_results(results, checked), only_if(any_flag, start, fallback)])
