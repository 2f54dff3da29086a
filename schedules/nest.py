"""Where the scheduled loops of `multiply` stop, what they prefetch, and how their register tiles share the rows."""

from dataclasses import dataclass
from math import ceil, floor

from tvm import tirx

from ..formats.table import cdiv
from ..ir.decode import Expr
from ..ir.definition import Definition
from ..ir.layout import PANEL
from ..ir.tensors import PrimFunc, index
from ..targets.cpu import Cpu
from ..targets.matrix import MatrixDot
from . import prefetch, sharing
from .prefetch import Position, Share
from .scheduled import SUMS, ByRow, Cut, Overlap, Prefetch, RowBlocks, RowTile, Scheduled, Var
from .settings import TALLEST_TILE, Tiling


@dataclass(frozen=True)
class Nest:
    """The variables of the loops: first the main ones, from the outside in."""

    task: Var
    half: Expr
    """Of the weight's columns: 0 unless the epilogue pairs them."""
    chunk: Var
    strip: Var
    tile: Var
    block: Var
    step: Var
    part: Var
    parts: int
    """In one iteration of `step`."""
    part_depth: int
    rows: list[Var]
    """Over a register tile's rows."""
    zeroing: list[Var]
    """Over its strips, tiles and rows."""
    producers: list[tuple[Var, Var]]
    """The loops along k that decode and transpose weights, each with the main loop that uses what it makes."""
    over_chunk: dict[Var, int]
    """Those that go through a whole chunk, each with the k of one iteration."""
    factor_blocks: dict[str, Var]
    epilogue: tuple[Var, Var]
    """Over its rows and strips."""
    large_buffers: list[str]
    """The stages whose buffers do not fit in registers."""
    matrices: MatrixDot | None = None


def finish(func: PrimFunc, definition: Definition, cpu: Cpu, tiling: Tiling, nest: Nest, fewest_rows: int) -> Scheduled:
    matmul, parts, step = definition.matmul, nest.parts, nest.parts * nest.part_depth
    column_blocks, steps = cdiv(matmul.n, tiling.task_columns), definition.block // step
    work, row_block = sharing.cycles(definition, definition.rows), nest.task // column_blocks
    cut = _cut(definition, tiling, nest, row_block, work)
    at = Position(
        nest.task % column_blocks,
        nest.half,
        nest.chunk,
        nest.strip,
        cut.own_strips if cut else (index(0), index(tiling.strips)),
        nest.tile,
        nest.block,
        nest.step * parts + nest.part,
        nest.part_depth,
    )
    task_rows, task_start = index(tiling.task_rows), row_block * tiling.task_rows
    if cut and cut.row_blocks:
        task_rows, task_start = cut.row_blocks.height, cut.row_blocks.first_row
    rows = tirx.min(definition.rows - task_start, task_rows)
    tiles = cdiv(rows, tiling.rows) if tiling.row_tiles > 1 else index(1)
    columns_left = matmul.n - at.column_block * tiling.task_columns
    steps_left = cdiv(matmul.k, step) - nest.chunk * tiling.blocks * steps

    limits: dict[Var, Expr] = {nest.tile: tiles}
    if matmul.n % tiling.task_columns:
        limits[nest.strip] = cdiv(columns_left, PANEL * tiling.panels)
    if definition.blocks % tiling.blocks:
        limits[nest.block] = definition.blocks - nest.chunk * tiling.blocks
    if cdiv(matmul.k, step) % steps:
        limits[nest.step] = steps_left - nest.block * steps
    if (all_parts := cdiv(matmul.k, nest.part_depth)) % parts:
        limits[nest.part] = all_parts - ((nest.chunk * tiling.blocks + nest.block) * steps + nest.step) * parts
    chunk_depth = tiling.blocks * definition.block
    for producer, depth in nest.over_chunk.items():
        if cdiv(matmul.k, depth) * depth % chunk_depth:
            limits[producer] = cdiv(matmul.k, depth) - nest.chunk * (chunk_depth // depth)

    done = {nest.step: nest.block * steps + nest.step, nest.part: nest.block * steps * parts + at.part}
    in_vectors = not nest.matrices or nest.matrices.in_vectors
    overlaps = [
        Overlap(producer, user, done[user], cpu.registers <= 16 or not in_vectors, tiling.unroll > 1)
        for producer, user in nest.producers
        if tiling.buffered
    ]

    heights = _heights(tiling, fewest_rows)
    height, shorter = tirx.Var("height", "int64"), tirx.Var("shorter", "int64")
    per_task = {height: sharing.divided_up(rows, tiles), shorter: height * tiles - rows}
    (zero_strip, zero_tile, zero_row), (y_row, y_strip) = nest.zeroing, nest.epilogue
    zeroing = ByRow(zero_row, {zero_strip: nest.strip, zero_tile: index(0)}, nest.chunk == 0)
    width = tiling.panels * PANEL
    whole_strip = (nest.strip + 1) * width <= columns_left if matmul.n % width else None
    last = tirx.all(nest.chunk == cdiv(definition.blocks, tiling.blocks) - 1, nest.half + 1 >= matmul.halves)
    epilogue = ByRow(y_row, {y_strip: nest.strip}, last, whole_strip)
    row_tile = RowTile(
        nest.tile, height, shorter, nest.rows, tiling.rows, heights if in_vectors else None, zeroing, epilogue
    )

    def shared(amount: int) -> Expr:
        """One tile's share."""
        if tiling.row_tiles == 1:
            return amount
        per_task[share := tirx.Var("share", "int64")] = sharing.divided_up(amount, tiles)
        return share

    prefetches = _prefetches(
        definition, tiling, nest, at, shared, cdiv(min(fewest_rows, tiling.task_rows), tiling.rows)
    )
    if tiling.buffered:
        first_row = task_start + row_tile.first_row
        ahead = prefetch.for_epilogue(definition, tiling, at, first_row, row_tile.own_rows)
        prefetches += [(nest.tile, wanted) for wanted in ahead]
    in_memory = {nest.block: SUMS} if tiling.blocks > 1 else {}
    # A tile's sums lie together. With one chunk they are finished before the next tile's begin, which reuse the place.
    kept, size = definition.blocks > tiling.blocks or matmul.halves > 1, tiling.task_rows * tiling.task_columns
    lines_before = nest.strip * tiling.task_rows if kept else -row_tile.first_row
    places = {SUMS: lambda *at: sum(at[:-2]) * size + (lines_before + at[-2] - nest.strip) * width + at[-1]}
    unrolled = {nest.step: tiling.unroll}
    loops = limits, row_tile, overlaps, prefetches, per_task
    set_up = nest.matrices.set_up(tiling.rows, tiling.panels, height) if nest.matrices else None
    return Scheduled(func, nest.task, work, *loops, in_memory, nest.large_buffers, places, unrolled, cut, set_up)


def _heights(tiling: Tiling, fewest_rows: int) -> range:
    """The numbers of rows that a register tile can get. Each is one more copy of it to compile."""
    if not 0 < tiling.up_to <= min(tiling.task_rows, TALLEST_TILE):
        return range(1, tiling.rows + 1)
    shares = [rows / cdiv(rows, tiling.rows) for rows in range(fewest_rows, tiling.up_to + 1)]
    return range(floor(min(shares)), ceil(max(shares)) + 1)


def _cut(definition: Definition, tiling: Tiling, nest: Nest, row_block: Expr, work: Expr) -> Cut | None:
    rows, by_rows, by_strips = definition.rows, sharing.cuts_rows(tiling), sharing.most_pieces(definition, tiling) > 1
    if not (by_rows or by_strips):
        return None
    workers, height, first_row, pieces = (tirx.Var(n, "int64") for n in ("workers", "task_rows", "start", "pieces"))
    values, blocks = {workers: tirx.call_extern("int64", "fmm_workers", work)}, None
    if by_rows:
        values[height] = sharing.task_rows(definition, tiling, rows, workers)
        blocks = RowBlocks(row_block, tiling.task_rows, cdiv(rows, tiling.task_rows), height, first_row)
    else:
        height = index(tiling.task_rows)
    values[pieces] = sharing.pieces(definition, tiling, rows, workers, height)
    tasks = sharing.divided_up(rows, height) * cdiv(definition.matmul.n, tiling.task_columns)
    return Cut(values, tasks, blocks, nest.strip, pieces, (tirx.Var("first", "int64"), tirx.Var("last", "int64")))


def _prefetches(
    definition: Definition, tiling: Tiling, nest: Nest, at: Position, shared: Share, fewest_tiles: int
) -> list[tuple[Var, Prefetch]]:
    matmul, found = definition.matmul, []
    if tiling.lookahead and tiling.bursts:
        found.append((nest.tile, prefetch.weights_by_tile(definition, tiling, at, shared)))
    elif tiling.lookahead:
        found.append((nest.part, prefetch.weights_by_part(definition, tiling, at, shared, fewest_tiles)))
    for name, block in nest.factor_blocks.items():
        factor = matmul.column_scale if name == "column_scale" else matmul.offset
        if factor and matmul.group:
            found += [(block, wanted) for wanted in prefetch.factors(definition, tiling, at, factor, block)]
    return found
