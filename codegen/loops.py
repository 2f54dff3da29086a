"""Passes over loops: padding skipped, short register tiles, prefetches, and guards moved out of vector code."""

from typing import Any

import tvm_ffi
from tvm import ir, s_tir, sym, tirx

from ..ir.decode import Expr
from ..ir.definition import PrimFunc, index
from ..schedules.scheduled import Prefetch, RowTile, Scheduled

Stmt = Any


def _rebuilt(loop: Stmt, **changes: Any) -> Stmt:
    fields = {name: getattr(loop, name) for name in ("loop_var", "min", "extent", "kind", "body", "annotations")}
    return tirx.For(**{**fields, **changes})


def substitute(node: Any, variable: Expr, value: Expr) -> Any:
    return tvm_ffi.structural_map(node, (tirx.Var, lambda found: value if found.same_as(variable) else found))


def finish_loops(func: PrimFunc, scheduled: Scheduled) -> PrimFunc:
    """Applies the limits, row tile and prefetches of `scheduled`. Buffers must have their final sizes by now."""
    arguments = {str(param.name): param for param in func.params}
    pending = {*scheduled.limits, *scheduled.prefetches}

    def prefetch(wanted: Prefetch) -> Stmt:
        address = tirx.handle_add_byte_offset(arguments[wanted.argument].data, wanted.byte)
        read, into_l2, data = 0, 2, 1
        return tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, read, into_l2, data))

    def finish(loop: Stmt) -> Stmt:
        variable, body, extent = loop.loop_var, loop.body, loop.extent
        pending.discard(variable)
        if scheduled.row_tile and variable.same_as(scheduled.row_tile.loop):
            body = _by_height(body, scheduled.row_tile)
        if variable in scheduled.limits:
            extent = tirx.min(extent, scheduled.limits[variable])
        if wanted := scheduled.prefetches.get(variable):
            body = tirx.SeqStmt([*map(prefetch, wanted), body])
        rebuilt = _rebuilt(loop, extent=extent, body=body)
        if loop.kind != tirx.ForKind.PARALLEL:
            return rebuilt
        return tirx.SeqStmt([tirx.Evaluate(tirx.call_extern("int32", "fmm_plan", extent, scheduled.work)), rebuilt])

    body = tvm_ffi.structural_map(func.body, (tirx.For, finish))
    if pending:
        raise AssertionError(f"lowering removed the loops {pending}, which had limits or prefetches")
    return func.with_body(body)


def _by_height(body: Stmt, tile: RowTile) -> Stmt:
    """One copy of a register tile for each number of rows, so that a short tile does no spare work."""

    def with_height(height: int) -> Stmt:
        def cut(loop: Stmt) -> Stmt:
            return _rebuilt(loop, extent=index(height)) if any(map(loop.loop_var.same_as, tile.row_loops)) else loop

        return tvm_ffi.structural_map(body, (tirx.For, cut))

    shortest, *taller = tile.heights
    chosen = with_height(shortest)
    for height in taller:
        chosen = tirx.IfThenElse(tile.rows_left >= height, with_height(height), chosen)
    return chosen


def hoist_guards(func: PrimFunc) -> PrimFunc:
    """Runs a guarded vector loop as vector code where its last lane is in bounds, and as scalar code elsewhere.

    TVM would make all of it scalar. Every guard here is an upper bound, so the last lane speaks for the others.
    """

    def hoist(loop: Stmt) -> Stmt:
        if loop.kind != tirx.ForKind.VECTORIZED:
            return loop
        guards = []

        def unguard(node: Any) -> Any:
            if isinstance(node, tirx.IfThenElse):
                guards.append(node.condition)
                return node.then_case
            if getattr(node.op, "name", "").endswith(".if_then_else"):
                guards.append(node.args[0])
                return node.args[1]
            return node

        unguarded = tvm_ffi.structural_map(loop.body, ((tirx.IfThenElse, ir.Call), unguard))
        if not guards:
            return loop
        inside = substitute(tirx.all(*guards), loop.loop_var, loop.min + loop.extent - 1)
        return tirx.IfThenElse(inside, _rebuilt(loop, body=unguarded), _rebuilt(loop, kind=tirx.ForKind.SERIAL))

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, hoist)))
