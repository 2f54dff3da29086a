"""The pass that loads the inputs of a thread's results together. Each behind its own guard, they would wait in turn."""

from functools import reduce
from math import gcd, prod

import tvm_ffi
from tvm import ir, tirx

from ...ir.decode import Expr
from ...ir.tensors import index, zero_unless
from ...schedules.cuda.tiling import Plan
from ...targets.declaration import Stmt
from ..overflow import map_results
from ..rewriting import collect, distinct, rebuilt, renamed, substitute, uses, with_value
from .edges import bounds_of, without_guards
from .memory import Memory
from .statements import only_if, sequence

_MOST_RESULTS = 32
"""Whose inputs registers hold at once."""


def _iterations(loops: list[Stmt]) -> int:
    return prod(int(loop.extent) for loop in loops)


def _inputs(results: Stmt) -> list[Expr]:
    return distinct(load for load in collect(results, ir.TensorLoad) if load.source.scope() == "global")


def with_early_loads(plan: Plan, memory: Memory, first_row: Expr, results: Stmt) -> Stmt:
    """`results` store to y. Their outermost loop goes down a tile's rows in eights, and is cut into groups."""
    if not _inputs(results):
        return results
    size = gcd(int(results.extent), max(_MOST_RESULTS // _iterations(collect(results.body, tirx.For)), 1))
    group, member, groups = tirx.Var("group", "int64"), tirx.Var("member", "int64"), results.extent // size
    own = substitute(results.body, results.loop_var, group * size + member)
    results, loadings = rebuilt(results, loop_var=member, extent=index(size), body=own), []
    memory.learn_ranges(tirx.For(group, index(0), groups, tirx.ForKind.UNROLLED, results))
    any_rows = first_row + group * size * 8 < plan.definition.rows
    for load in _inputs(results):
        loading, loaded = _staged(plan, memory, results, load)
        loadings.append(loading)
        results = with_value(results, load, loaded)
    # The assembler would move each load down to its use, but not out of a branch.
    loading = only_if(any_rows, *loadings)
    return tirx.For(group, index(0), groups, tirx.ForKind.UNROLLED, tirx.SeqStmt([loading, results]))


def _if_global(store: Stmt) -> Stmt:
    return sequence([store] * (store.buffer.scope() == "global"))


def _staged(plan: Plan, memory: Memory, results: Stmt, load: Expr) -> tuple[Stmt, Expr]:
    """The loops that bring each of `load`'s elements into a register, and that register."""
    loops = collect(results, tirx.For)
    along = [loop for loop in loops if uses(load, loop.loop_var)]
    place = reduce(lambda inner, loop: inner * loop.extent + loop.loop_var, along, index(0))
    staged = memory.allocate(f"{load.source.name}_early", _iterations(along), load.source.dtype)

    def loading(store: Stmt) -> Stmt:
        bounds = [bound for bound in bounds_of(plan, store) if any(uses(bound, loop.loop_var) for loop in along)]
        return tirx.BufferStore(staged, zero_unless(tirx.all(*bounds), load) if bounds else load, [place])

    def needed(loop: Stmt) -> Stmt:
        return renamed(loop, extent=loop.extent if uses(load, loop.loop_var) else index(1))

    only_y = tvm_ffi.structural_map(without_guards(results), (tirx.BufferStore, _if_global))
    nest = tvm_ffi.structural_map(map_results(only_y, loading), (tirx.For, needed))
    memory.learn_ranges(nest)
    return nest, staged[place]
