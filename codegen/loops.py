"""Passes over loops: padding skipped, short register tiles, and prefetches."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx

from ..ir.decode import Expr
from ..ir.definition import PrimFunc, index
from ..schedules.scheduled import ByRow, Overlap, Prefetch, RowTile, Scheduled
from .routines import Stmt, serial

_KEEP_IN_MEMORY = """
define i32 @fmm_keep_in_memory(ptr %buffer) alwaysinline {
  call void asm sideeffect "", "r,~{memory}"(ptr %buffer)
  ret i32 0
}
"""


def rebuilt(loop: Stmt, **changes: Any) -> Stmt:
    fields = {name: getattr(loop, name) for name in ("loop_var", "min", "extent", "kind", "body", "annotations")}
    return tirx.For(**{**fields, **changes})


def substitute(node: Any, variable: Expr, value: Expr) -> Any:
    return tvm_ffi.structural_map(node, (tirx.Var, lambda found: value if found.same_as(variable) else found))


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
            body = tirx.SeqStmt([body, _keep_in_memory(body, scheduled.in_memory[variable])])
        if loop.kind == tirx.ForKind.PARALLEL:
            body = tirx.stmt_seq(*(tirx.Bind(*pair) for pair in scheduled.per_task.items()), body)
        finished = rebuilt(loop, extent=extent, body=body)
        if loop.kind != tirx.ForKind.PARALLEL:
            return finished
        return tirx.SeqStmt([tirx.Evaluate(tirx.call_extern("int32", "fmm_plan", extent, scheduled.work)), finished])

    tile = scheduled.row_tile
    body = tvm_ffi.structural_map(_balanced(func.body, tile) if tile else func.body, (tirx.For, finish))
    if pending:
        raise AssertionError(f"lowering removed the loops {pending}, which had limits or prefetches")
    if tile:
        if scheduled.overlaps:
            body = _overlapped(body, tile.loop, scheduled.overlaps)
        body, before = _taken_by_row(body, tile, tile.before)
        body, after = _taken_by_row(body, tile, tile.after)
        body = replace_loops(
            body, tile.loop, lambda loop: rebuilt(loop, body=tirx.SeqStmt([before, _by_height(loop, tile), after]))
        )
    for name, place in scheduled.places.items():
        body = _laid_out(body, name, place)
    for variable, factor in scheduled.unrolled.items():
        body = replace_loops(body, variable, partial(_unrolled, factor)) if factor > 1 else body
    return func.with_body(with_llvm(_KEEP_IN_MEMORY, body))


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


def _keep_in_memory(body: Stmt, name: str = "") -> Stmt:
    """For the first buffer that `body` writes whose name starts so."""
    stores: list[Stmt] = []
    tvm_ffi.structural_walk(body, (tirx.BufferStore, stores.append))
    buffer = next(store.buffer for store in stores if str(store.buffer.name).startswith(name))
    return tirx.Evaluate(tirx.call_extern("int32", "fmm_keep_in_memory", tirx.reinterpret("handle", buffer.data)))


def replace_loops(body: Stmt, variable: Expr, change: Callable[[Stmt], Stmt]) -> Stmt:
    """`body` with each loop over `variable` changed."""
    return tvm_ffi.structural_map(
        body, (tirx.For, lambda loop: change(loop) if loop.loop_var.same_as(variable) else loop)
    )


def _unrolled(factor: int, loop: Stmt) -> Stmt:
    if not isinstance(loop.extent, tirx.IntImm) or int(loop.extent) % factor:
        return loop
    copies = [substitute(loop.body, loop.loop_var, loop.loop_var * factor + copy) for copy in range(factor)]
    return rebuilt(loop, extent=index(int(loop.extent) // factor), body=tirx.SeqStmt(copies))


def _balanced(body: Stmt, tile: RowTile) -> Stmt:
    """Starts each tile where the one before ends, instead of at a multiple of the padded height."""
    if tile.padded_height == 1:
        return body
    first_row = tirx.Var("first_row", "int64")

    def move(product: Expr) -> Expr:
        if product.a.same_as(tile.loop) and int(product.b) % tile.padded_height == 0:
            return first_row * (int(product.b) // tile.padded_height)
        return product

    def balance(loop: Stmt) -> Stmt:
        moved = tvm_ffi.structural_map(loop.body, (tirx.Mul, move))
        if any(map(tile.loop.same_as, tirx.analysis.undefined_vars(moved, []))):
            raise AssertionError("a register tile's index is not a multiple of its height")
        return rebuilt(loop, body=substitute(moved, first_row, tile.first_row))

    return replace_loops(body, tile.loop, balance)


def _overlapped(body: Stmt, tile: Expr, overlaps: list[Overlap]) -> Stmt:
    produced: dict[Expr, Stmt] = {}

    def take(overlap: Overlap, loop: Stmt) -> Stmt:
        one = substitute(loop.body, overlap.producer, overlap.iteration)
        produced[overlap.consumer] = tirx.SeqStmt([one, _keep_in_memory(one)]) if overlap.through_memory else one
        return tirx.Evaluate(0)

    def give(loop: Stmt) -> Stmt:
        return rebuilt(loop, body=tirx.SeqStmt([produced[loop.loop_var], loop.body]))

    def peel(loop: Stmt) -> Stmt:
        first = reduce(lambda tiles, consumer: replace_loops(tiles, consumer, give), produced, loop)
        return tirx.SeqStmt([rebuilt(first, extent=index(1)), rebuilt(loop, min=index(1), extent=loop.extent - 1)])

    for overlap in overlaps:
        body = replace_loops(body, overlap.producer, partial(take, overlap))
    return replace_loops(body, tile, peel)


def _taken_by_row(body: Stmt, tile: RowTile, nest: ByRow) -> tuple[Stmt, Stmt]:
    """`body` without `nest`, and one register tile's share of that."""
    variables, taken = [nest.row, *nest.others], []

    def take(loop: Stmt) -> Stmt:
        if not any(map(loop.loop_var.same_as, variables)):
            return loop
        taken.append(loop.body)
        return tirx.Evaluate(0)

    rest, row = tvm_ffi.structural_map(body, (tirx.For, take)), tirx.Var("row", "int64")
    share = taken[0]  # the innermost loop comes first
    for variable, value in (nest.others | {nest.row: tile.first_row + row}).items():
        share = substitute(share, variable, value)
    checked = serial(row, tile.own_rows, share)
    unchecked = tvm_ffi.structural_map(
        checked, (s_tir.SBlockRealize, lambda block: s_tir.SBlockRealize(block.iter_values, True, block.block))
    )
    either = unchecked if nest.inside is None else tirx.IfThenElse(nest.inside, unchecked, checked)
    return rest, tirx.IfThenElse(nest.when, either, None)


def _by_height(tiles: Stmt, tile: RowTile) -> Stmt:
    """One copy of a register tile for each number of rows, so that a short tile does no spare work."""

    def with_height(height: int) -> Stmt:
        def cut(loop: Stmt) -> Stmt:
            return rebuilt(loop, extent=index(height)) if any(map(loop.loop_var.same_as, tile.row_loops)) else loop

        return tvm_ffi.structural_map(tiles.body, (tirx.For, cut))

    # Where there is a second tile, each is at least half full.
    shortest, *taller = (height for height in tile.heights if int(tiles.min) == 0 or height >= tile.padded_height // 2)
    chosen = with_height(shortest)
    for height in taller:
        chosen = tirx.IfThenElse(tile.own_rows >= height, with_height(height), chosen)
    return chosen


def with_llvm(source: str, body: Stmt) -> Stmt:
    """`body`, able to call the functions in the LLVM IR `source`."""
    return tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(source), body)
