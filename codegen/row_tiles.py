"""Passes over the loop of register tiles, which share their rows evenly."""

from functools import partial, reduce

import tvm_ffi
from tvm import ir, s_tir, tirx

from ..ir.decode import Expr
from ..ir.tensors import index
from ..schedules.scheduled import ByRow, Overlap, RowTile
from ..targets.matrix import TILE_ROWS
from .rewriting import keep_in_memory, map_loops, rebuilt, substitute, uses
from .routines import Stmt, serial


def balanced(body: Stmt, tile: RowTile) -> Stmt:
    """Starts each tile where the one before ends, instead of at a multiple of the padded height."""
    if tile.padded_height == 1:
        return body
    first_row = tirx.Var("first_row", "int64")

    def move(product: Expr) -> Expr:
        if product.a.same_as(tile.loop) and int(product.b) % tile.padded_height == 0:
            return first_row * (int(product.b) // tile.padded_height)
        return product

    def expanded(product: Expr) -> Expr:
        """Where an intrinsic takes a whole tile, TVM writes its first row as (tiles before + tile) * height."""
        if not (isinstance(product.a, tirx.Add) and product.a.b.same_as(tile.loop)):
            return product
        before, factor = product.a.a, product.b
        return (
            before.a * (before.b * factor) if isinstance(before, tirx.Mul) else before * factor
        ) + tile.loop * factor

    def balance(loop: Stmt) -> Stmt:
        moved = tvm_ffi.structural_map(tvm_ffi.structural_map(loop.body, (tirx.Mul, expanded)), (tirx.Mul, move))
        if uses(moved, tile.loop):
            raise AssertionError("a register tile's index is not a multiple of its height")
        return rebuilt(loop, body=substitute(moved, first_row, tile.first_row))

    return map_loops(body, [tile.loop], balance)


def finish_row_tiles(body: Stmt, tile: RowTile, overlaps: list[Overlap]) -> Stmt:
    """Moves decoding into the first tile, and into each its own zeroing and epilogue."""
    if overlaps:
        body = _overlapped(body, tile.loop, overlaps)
    body, before = _taken_by_row(body, tile, tile.before)
    body, after = _taken_by_row(body, tile, tile.after)
    return map_loops(
        body, [tile.loop], lambda loop: rebuilt(loop, body=tirx.SeqStmt([before, _by_height(loop, tile), after]))
    )


def _overlapped(body: Stmt, tile: Expr, overlaps: list[Overlap]) -> Stmt:
    produced: dict[Expr, Stmt] = {}

    def take(overlap: Overlap, loop: Stmt) -> Stmt:
        if not overlap.through_memory:
            produced[overlap.consumer] = substitute(loop.body, overlap.producer, overlap.iteration)
            return tirx.Evaluate(0)
        # It runs an iteration ahead, so that no load waits for a store.
        ahead = overlap.iteration + 1
        if overlap.repeats_last:
            one = substitute(loop.body, overlap.producer, tirx.min(ahead, loop.extent - 1))
        else:
            one = tirx.IfThenElse(ahead < loop.extent, substitute(loop.body, overlap.producer, ahead), None)
        produced[overlap.consumer] = tvm_ffi.structural_map(one, (tirx.BufferStore, in_memory))
        return rebuilt(loop, extent=index(1))

    def in_memory(store: Stmt) -> Stmt:
        return tirx.SeqStmt([store, keep_in_memory(store.buffer)])

    def give(loop: Stmt) -> Stmt:
        return rebuilt(loop, body=tirx.SeqStmt([produced[loop.loop_var], loop.body]))

    def peel(loop: Stmt) -> Stmt:
        first = reduce(lambda tiles, consumer: map_loops(tiles, [consumer], give), produced, loop)
        return tirx.SeqStmt([rebuilt(first, extent=index(1)), rebuilt(loop, min=index(1), extent=loop.extent - 1)])

    for overlap in overlaps:
        body = map_loops(body, [overlap.producer], partial(take, overlap))
    return map_loops(body, [tile], peel)


def _taken_by_row(body: Stmt, tile: RowTile, nest: ByRow) -> tuple[Stmt, Stmt]:
    """`body` without `nest`, and one register tile's share of that."""
    variables, taken = [nest.row, *nest.others], []

    def take(loop: Stmt) -> Stmt:
        taken.append(loop.body)
        return tirx.Evaluate(0)

    rest, row = map_loops(body, variables, take), tirx.Var("row", "int64")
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

    def with_height(height: Expr) -> Stmt:
        def known(call: Expr) -> Expr:
            return index(height) if call.args and getattr(call.args[0], "value", None) == TILE_ROWS else call

        body = map_loops(tiles.body, tile.row_loops, lambda loop: rebuilt(loop, extent=index(height)))
        return body if len(tile.row_loops) > 1 else tvm_ffi.structural_map(body, (ir.Call, known))

    if tile.heights is None:
        return with_height(tile.own_rows)
    # Where there is a second tile, each is at least half full. A nest for fewer rows than that never has one.
    least = min(tile.padded_height // 2, tile.heights[-1]) if int(tiles.min) else 0
    shortest, *taller = (height for height in tile.heights if height >= least)
    chosen = with_height(shortest)
    for height in taller:
        chosen = tirx.IfThenElse(tile.own_rows >= height, with_height(height), chosen)
    return chosen
