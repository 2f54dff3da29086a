"""The pass that gives a result a second look, in float64, if its float32 sum was not finite."""

import math
from collections.abc import Callable
from functools import reduce

import tvm_ffi
from tvm import tirx

from ...schedules.cuda.nests import schedule_wide
from ...schedules.cuda.tiling import Plan
from ...targets.declaration import Stmt
from ..rewriting import substitute
from .memory import Memory, accesses
from .statements import find_loop, only_if, plain_loops


def with_second_look(plan: Plan, memory: Memory, results: Stmt) -> Stmt:
    """A thread with a sum that is not finite computes its `results` again in float64, where less overflows."""
    if not plan.definition.can_be_extreme:
        return results
    wide = schedule_wide(plan.matmul)
    own = {str(variable.name): variable for variable in plan.definition.sizes}
    element = find_loop(plain_loops(wide.func), wide.items[1]).body
    element = tvm_ffi.structural_map(element, (tirx.Var, lambda variable: own.get(str(variable.name), variable)))
    memory.learn_ranges(element)
    element = memory.apart(element)
    doubt = memory.allocate("doubt", 1, "int32")

    def with_y(change: Callable[[Stmt], Stmt]) -> Stmt:
        return tvm_ffi.structural_map(results, (tirx.BufferStore, lambda s: change(s) if s.buffer.name == "y" else s))

    def watched(store: Stmt) -> Stmt:
        finite = tirx.abs(accesses(store, "total_local")[0]) < math.inf
        return tirx.SeqStmt([store, tirx.BufferStore(doubt, tirx.Select(finite, doubt[0], 1), [0])])

    def again(store: Stmt) -> Stmt:
        return reduce(lambda body, pair: substitute(body, *pair), zip(wide.items, store.indices, strict=True), element)

    def rolled(loop: Stmt) -> Stmt:
        variable = tirx.Var(str(loop.loop_var.name), "int64")
        body = substitute(loop.body, loop.loop_var, variable)
        return tirx.For(
            variable, loop.min, loop.extent, tirx.ForKind.SERIAL, body, annotations={"disable_unroll": True}
        )

    second = tvm_ffi.structural_map(with_y(again), (tirx.For, rolled))
    return tirx.SeqStmt([tirx.BufferStore(doubt, 0, [0]), with_y(watched), only_if(doubt[0] != 0, second)])
