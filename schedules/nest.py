"""Where the scheduled loops of `multiply` stop, what they prefetch, and how their register tiles share the rows."""

from dataclasses import dataclass

from tvm import tirx

from ..formats.table import cdiv
from ..ir.decode import Expr
from ..ir.definition import Definition, PrimFunc, index
from ..ir.layout import PANEL
from ..targets import amx
from . import prefetch
from .prefetch import Position
from .scheduled import ByRow, Overlap, Prefetch, RowTile, Scheduled, Var
from .settings import Tiling


@dataclass(frozen=True)
class Inner:
    """The variables of the loops within a register tile."""

    blocks: list[Var]
    """Over a chunk's blocks. The first is the one that multiplies."""
    step: Var
    part: Var
    depths: tuple[int, int]
    """The k of a step, and of a part."""
    rows: list[Var]
    producers: list[tuple[Var, Var]]
    """The loops along k that decode and turn a strip's weights, each with the loop that uses what it makes."""


@dataclass(frozen=True)
class Nest:
    """The variables of the loops: first the main ones, from the outside in."""

    task: Var
    chunk: Var
    strip: Var
    tile: Var
    inner: Inner
    zeroing: list[Var]
    """Over its strips, tiles and rows."""
    factor_blocks: dict[str, Var]
    epilogue: tuple[Var, Var]
    """Over its rows and strips."""


class _Finisher:
    def __init__(self, definition: Definition, tiling: Tiling, nest: Nest, fewest_rows: int) -> None:
        self.definition, self.tiling, self.nest, self.fewest_rows = definition, tiling, nest, fewest_rows
        matmul, inner, (step, part) = definition.matmul, nest.inner, nest.inner.depths
        self.in_tiles = bool(definition.arithmetic.reach)
        column_blocks, self.steps, self.parts = cdiv(matmul.n, tiling.task_columns), definition.block // step, step // part
        along = inner.step if self.in_tiles else inner.step * self.parts + inner.part
        self.at = Position(nest.task % column_blocks, nest.chunk, nest.strip, nest.tile, inner.blocks[0], along, part)
        self.first_row = nest.task // column_blocks * tiling.task_rows
        rows = tirx.min(definition.rows - self.first_row, index(tiling.task_rows))
        self.tiles = cdiv(rows, tiling.rows) if tiling.row_tiles > 1 else index(1)
        self.columns_left = matmul.n - self.at.column_block * tiling.task_columns
        self.steps_left = cdiv(matmul.k, step) - nest.chunk * tiling.blocks * self.steps
        height, shorter = tirx.Var("height", "int64"), tirx.Var("shorter", "int64")
        self.per_task = {height: tirx.truncdiv(rows + self.tiles - 1, self.tiles), shorter: height * self.tiles - rows}
        self.row_tile = self._row_tile(height, shorter)

    def _row_tile(self, height: Expr, shorter: Expr) -> RowTile:
        definition, tiling, nest, width = self.definition, self.tiling, self.nest, self.tiling.panels * PANEL
        (zero_strip, zero_tile, zero_row), (y_row, y_strip) = nest.zeroing, nest.epilogue
        zeroing = ByRow(zero_row, {zero_strip: nest.strip, zero_tile: index(0)}, nest.chunk == 0)
        whole_strip = (nest.strip + 1) * width <= self.columns_left if definition.matmul.n % width else None
        last_chunk = nest.chunk == cdiv(definition.blocks, tiling.blocks) - 1
        epilogue = ByRow(y_row, {y_strip: nest.strip}, last_chunk, whole_strip)
        only_tile = 0 < tiling.up_to <= tiling.rows
        heights = range(self.fewest_rows, tiling.up_to + 1) if only_tile else range(1, tiling.rows + 1)
        if self.in_tiles:  # one copy serves every height
            return RowTile(nest.tile, height, shorter, [], tiling.rows, heights[-1:], zeroing, epilogue)
        return RowTile(nest.tile, height, shorter, nest.inner.rows, tiling.rows, heights, zeroing, epilogue)

    def limits(self) -> dict[Var, Expr]:
        definition, tiling, nest, inner = self.definition, self.tiling, self.nest, self.nest.inner
        limits: dict[Var, Expr] = {nest.tile: self.tiles}
        if definition.matmul.n % tiling.task_columns:
            limits[nest.strip] = cdiv(self.columns_left, PANEL * tiling.panels)
        if definition.blocks % tiling.blocks:
            limits |= dict.fromkeys(inner.blocks, definition.blocks - nest.chunk * tiling.blocks)
        if cdiv(definition.matmul.k, inner.depths[0]) % self.steps:
            limits[inner.step] = self.steps_left - self.at.block * self.steps
        return limits | (dict.fromkeys(inner.rows, self.row_tile.own_rows) if self.in_tiles else {})

    def overlaps(self) -> list[Overlap]:
        inner, block = self.nest.inner, self.at.block
        done = {inner.step: block * self.steps + inner.step, inner.part: block * self.steps * self.parts + self.at.part}
        # Loading a tile register from what has just been stored would wait for those stores.
        ahead_until = tirx.min(self.steps_left, index(self.tiling.blocks * self.steps)) if self.in_tiles else None
        return [Overlap(producer, user, done[user], ahead_until) for producer, user in inner.producers]

    def _shared(self, amount: int) -> Expr:
        """One tile's share."""
        if self.tiling.row_tiles == 1:
            return amount
        self.per_task[share := tirx.Var("share", "int64")] = tirx.truncdiv(amount + self.tiles - 1, self.tiles)
        return share

    def prefetches(self) -> list[tuple[Var, Prefetch]]:
        definition, tiling, nest, at, tile = self.definition, self.tiling, self.nest, self.at, self.row_tile
        matmul, found = definition.matmul, []
        if tiling.lookahead and tiling.bursts:
            found.append((at.block, prefetch.weights_by_block(definition, tiling, at, self._shared)))
        elif tiling.lookahead:
            fewest_tiles = cdiv(min(self.fewest_rows, tiling.task_rows), tiling.rows)
            found.append((nest.inner.part, prefetch.weights_by_part(definition, tiling, at, self._shared, fewest_tiles)))
        for name, block in nest.factor_blocks.items():
            factor = matmul.column_scale if name == "column_scale" else matmul.offset
            if factor and matmul.group:
                found += [(block, wanted) for wanted in prefetch.factors(definition, tiling, at, factor, block)]
        if tiling.buffered:
            first_row = self.first_row + tile.first_row
            found.append((nest.tile, prefetch.results(definition, tiling, at, first_row, tile.own_rows)))
            if self.in_tiles:
                found.append((nest.inner.step, prefetch.rows(definition, tiling, at, first_row)))
        return found


def finish(func: PrimFunc, definition: Definition, tiling: Tiling, nest: Nest, fewest_rows: int) -> Scheduled:
    finisher, arithmetic = _Finisher(definition, tiling, nest, fewest_rows), definition.arithmetic
    tile, weights = finisher.row_tile, definition.matmul.k * definition.matmul.n
    # Two instructions a cycle, and reading a weight costs about as much as four rows.
    work = (definition.rows + 4) * index(weights // (2 * PANEL * arithmetic.depth))
    scheduled = Scheduled(func, work, finisher.limits(), tile, finisher.overlaps(), finisher.prefetches())
    scheduled.per_task, scheduled.unrolled = finisher.per_task, {nest.inner.step: tiling.unroll}
    scheduled.aligned = ["total", "staged", "column_", *["b_", "turned"] * tiling.buffered]
    if definition.blocks <= tiling.blocks:  # with one chunk, a tile's sums are finished before the next tile's begin
        scheduled.origins["total"] = tile.first_row, nest.strip * tiling.panels * PANEL
    if finisher.in_tiles:
        scheduled.aligned = ["total", "staged", "column_", "b_", "dot"]
        scheduled.func = amx.with_height(func, tile.height)
        scheduled.work = (definition.rows * arithmetic.pieces + 32) * index(weights // (PANEL * arithmetic.reach))
        scheduled.around_task = amx.shape_registers(tiling.rows, tiling.panels, tile.height), amx.release_registers()
    elif tiling.blocks > 1:
        scheduled.in_memory[finisher.at.block] = "total"
    return scheduled
