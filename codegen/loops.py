"""Applies what a `Scheduled` says of its loops: padding skipped, tasks shared, prefetches, layouts and unrolling."""

from collections.abc import Callable
from functools import partial

from tvm import tirx

from ..ir.decode import Expr
from ..ir.tensors import PrimFunc, index
from ..schedules.scheduled import Prefetch, Scheduled
from ..targets.declaration import Buffer
from .rewriting import (
    KEEP_IN_MEMORY,
    buffer_of,
    keep_in_memory,
    map_accesses,
    map_loops,
    moved,
    rebuilt,
    stage_buffers,
    substitute,
    with_llvm,
)
from .routines import Stmt
from .row_tiles import balanced, finish_row_tiles
from .tasks import planned


def finish_loops(func: PrimFunc, scheduled: Scheduled) -> PrimFunc:
    """Applies the limits, row tile and prefetches of `scheduled`. Buffers must have their final sizes by now."""
    arguments = {str(param.name): param for param in func.params}
    buffers = stage_buffers(func.body, [*scheduled.in_memory.values(), *scheduled.places])

    def prefetch(wanted: Prefetch) -> Stmt:
        line, read, into_l2, data = tirx.Var("line", "int64"), 0, 2, 1
        address = tirx.handle_add_byte_offset(arguments[wanted.argument].data, wanted.byte(line))
        fetch = tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, read, into_l2, data))
        if isinstance(wanted.count, int):
            return tirx.For(line, index(0), index(wanted.count), tirx.ForKind.UNROLLED, fetch)
        return tirx.For(line, index(0), wanted.count, tirx.ForKind.SERIAL, fetch)

    def finish(loop: Stmt) -> Stmt:
        variable, body, extent = loop.loop_var, loop.body, loop.extent
        if variable in scheduled.limits:
            extent = tirx.min(extent, scheduled.limits[variable])
        body = tirx.stmt_seq(*(prefetch(wanted) for at, wanted in scheduled.prefetches if at.same_as(variable)), body)
        if variable in scheduled.in_memory:
            body = tirx.SeqStmt([body, keep_in_memory(buffers[scheduled.in_memory[variable]])])
        return rebuilt(loop, extent=extent, body=body)

    tile = scheduled.row_tile
    changed = [*scheduled.limits, *scheduled.in_memory, *(variable for variable, _ in scheduled.prefetches)]
    body = map_loops(balanced(func.body, tile) if tile else func.body, changed, finish)
    if tile:
        body = finish_row_tiles(body, tile, scheduled.overlaps)
    for stage, place in scheduled.places.items():
        body = _laid_out(body, buffers[stage], place)
    body = map_loops(body, [scheduled.task], partial(planned, scheduled))
    for variable, factor in scheduled.unrolled.items():
        body = map_loops(body, [variable], partial(_unrolled, factor)) if factor > 1 else body
    return func.with_body(with_llvm(KEEP_IN_MEMORY, body))


def _laid_out(body: Stmt, buffer: Buffer, place: Callable[..., Expr]) -> Stmt:
    zeros = [index(0)] * (len(buffer.shape) - 1)
    return map_accesses(
        body, lambda at: moved(at, buffer, *zeros, place(*at.indices)) if buffer_of(at).same_as(buffer) else at
    )


def _unrolled(factor: int, loop: Stmt) -> Stmt:
    if not isinstance(loop.extent, tirx.IntImm) or int(loop.extent) % factor:
        return loop
    copies = [substitute(loop.body, loop.loop_var, loop.loop_var * factor + copy) for copy in range(factor)]
    return rebuilt(loop, extent=index(int(loop.extent) // factor), body=tirx.SeqStmt(copies))
