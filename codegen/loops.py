"""Applies what a `Scheduled` says of its loops: padding skipped, prefetches, layouts and unrolling."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ..ir.decode import Expr
from ..ir.definition import PrimFunc, index
from ..schedules.scheduled import Prefetch, Scheduled
from .rewriting import KEEP_IN_MEMORY, keep_in_memory, map_loops, rebuilt, substitute, with_llvm
from .routines import Stmt
from .row_tiles import balanced, finish_row_tiles


def finish_loops(func: PrimFunc, scheduled: Scheduled) -> PrimFunc:
    """Applies the limits, row tile and prefetches of `scheduled`. Buffers must have their final sizes by now."""
    arguments = {str(param.name): param for param in func.params}
    pending = {*scheduled.limits, *(variable for variable, _ in scheduled.prefetches)}

    def prefetch(wanted: Prefetch) -> Stmt:
        line, read, into_l2, data = tirx.Var("line", "int64"), 0, 2, 1
        address = tirx.handle_add_byte_offset(arguments[wanted.argument].data, wanted.byte(line))
        fetch = tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, read, into_l2, data))
        if isinstance(wanted.count, int):
            return tirx.For(line, index(0), index(wanted.count), tirx.ForKind.UNROLLED, fetch)
        return tirx.For(line, index(0), wanted.count, tirx.ForKind.SERIAL, fetch)

    def finish(loop: Stmt) -> Stmt:
        variable, body, extent = loop.loop_var, loop.body, loop.extent
        pending.discard(variable)
        if variable in scheduled.limits:
            extent = tirx.min(extent, scheduled.limits[variable])
        body = tirx.stmt_seq(*(prefetch(wanted) for at, wanted in scheduled.prefetches if at.same_as(variable)), body)
        if variable in scheduled.in_memory:
            body = tirx.SeqStmt([body, keep_in_memory(body, scheduled.in_memory[variable])])
        if loop.kind == tirx.ForKind.PARALLEL:
            body = tirx.stmt_seq(*(tirx.Bind(*pair) for pair in scheduled.per_task.items()), body)
        finished = rebuilt(loop, extent=extent, body=body)
        if loop.kind != tirx.ForKind.PARALLEL:
            return finished
        return tirx.SeqStmt([tirx.Evaluate(tirx.call_extern("int32", "fmm_plan", extent, scheduled.work)), finished])

    tile = scheduled.row_tile
    body = tvm_ffi.structural_map(balanced(func.body, tile) if tile else func.body, (tirx.For, finish))
    if pending:
        raise AssertionError(f"lowering removed the loops {pending}, which had limits or prefetches")
    if tile:
        body = finish_row_tiles(body, tile, scheduled.overlaps)
    for name, place in scheduled.places.items():
        body = _laid_out(body, name, place)
    for variable, factor in scheduled.unrolled.items():
        body = map_loops(body, [variable], partial(_unrolled, factor)) if factor > 1 else body
    return func.with_body(with_llvm(KEEP_IN_MEMORY, body))


def _laid_out(body: Stmt, name: str, place: Callable[[Expr, Expr], Expr]) -> Stmt:
    def moved(access: Any) -> Any:
        buffer = access.buffer if isinstance(access, tirx.BufferStore) else access.source
        if not str(buffer.name).startswith(name):
            return access
        indices = [index(0), place(*access.indices)]
        return (
            tirx.BufferStore(buffer, access.value, indices)
            if isinstance(access, tirx.BufferStore)
            else buffer[*indices]
        )

    return tvm_ffi.structural_map(body, ((tirx.BufferStore, ir.TensorLoad), moved))


def _unrolled(factor: int, loop: Stmt) -> Stmt:
    if not isinstance(loop.extent, tirx.IntImm) or int(loop.extent) % factor:
        return loop
    copies = [substitute(loop.body, loop.loop_var, loop.loop_var * factor + copy) for copy in range(factor)]
    return rebuilt(loop, extent=index(int(loop.extent) // factor), body=tirx.SeqStmt(copies))
