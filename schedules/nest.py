"""Where the scheduled loops of `multiply` stop, what they prefetch, and how their register tiles share the rows."""

from dataclasses import dataclass

from tvm import tirx

from ..formats.table import cdiv
from ..ir.decode import Expr
from ..ir.definition import Definition, PrimFunc, index
from ..ir.layout import PANEL
from . import prefetch
from .prefetch import Position
from .scheduled import Overlap, Prefetch, RowTile, Scheduled, Var
from .settings import Tiling

MOST_UNROLLED = 4
"""A transposed weight's steps are long. More of their instructions in a row would overflow the uop cache."""


@dataclass(frozen=True)
class Nest:
    """The variables of the loops: first the main ones, from the outside in."""

    task: Var
    chunk: Var
    strip: Var
    tile: Var
    block: Var
    step: Var
    rows: list[Var]
    """Over a register tile's rows."""
    zeroed_tile: Var
    decode_step: Var
    factor_blocks: dict[str, Var]
    y_row: Var
    y_panel: Var


def finish(func: PrimFunc, definition: Definition, tiling: Tiling, nest: Nest, fewest_rows: int) -> Scheduled:
    matmul, step = definition.matmul, definition.matmul.b.step
    column_blocks, steps = cdiv(matmul.n, tiling.task_columns), definition.block // step
    at = Position(nest.task % column_blocks, nest.chunk, nest.strip, nest.tile, nest.block, nest.step)
    rows = tirx.min(definition.rows - nest.task // column_blocks * tiling.task_rows, index(tiling.task_rows))
    tiles = cdiv(rows, tiling.rows) if tiling.row_tiles > 1 else index(1)
    columns_left = matmul.n - at.column_block * tiling.task_columns
    steps_left = cdiv(matmul.k, step) - nest.chunk * tiling.blocks * steps

    limits: dict[Var, Expr] = {nest.zeroed_tile: tiles, nest.tile: tiles, nest.y_row: rows}
    if matmul.n % tiling.task_columns:
        limits |= {nest.y_panel: cdiv(columns_left, PANEL), nest.strip: cdiv(columns_left, PANEL * tiling.panels)}
    if definition.blocks % tiling.blocks:
        limits[nest.block] = definition.blocks - nest.chunk * tiling.blocks
    if cdiv(matmul.k, step) % steps:
        limits[nest.step] = steps_left - nest.block * steps

    overlap = None
    if tiling.buffered and step // definition.arithmetic.depth <= MOST_UNROLLED:
        overlap = Overlap(nest.decode_step, nest.step, nest.block * steps + nest.step)
    elif tiling.buffered:
        limits[nest.decode_step] = steps_left

    only_tile = 0 < tiling.up_to <= tiling.rows
    heights = range(fewest_rows, tiling.up_to + 1) if only_tile else range(1, tiling.rows + 1)
    row_tile = RowTile(nest.tile, tiles, rows, nest.rows, tiling.rows, heights)
    # Two instructions a cycle, and reading a weight costs about as much as four rows.
    work = (definition.rows + 4) * index(matmul.k * matmul.n // (2 * PANEL * definition.arithmetic.depth))
    prefetches = _prefetches(definition, tiling, nest, at, tiles)
    return Scheduled(func, work, limits, row_tile, overlap, prefetches, {nest.step: tiling.unroll})


def _prefetches(definition: Definition, tiling: Tiling, nest: Nest, at: Position, tiles: Expr) -> dict[Var, Prefetch]:
    matmul, found = definition.matmul, {}
    if tiling.lookahead and tiling.bursts:
        found[nest.block] = prefetch.weights_by_block(definition, tiling, at, tiles)
    elif tiling.lookahead:
        found[nest.step] = prefetch.weights_by_step(definition, tiling, at, tiles)
    for name, block in nest.factor_blocks.items():
        factor = matmul.column_scale if name == "column_scale" else matmul.offset
        if factor and matmul.group:
            found[block] = prefetch.factors(definition, tiling, at, factor, block)
    return found
