"""The CPU schedules of `prepare` and `multiply`."""

from typing import Any

from tvm import s_tir, tirx

from ..formats.table import cdiv
from ..ir.decode import Expr
from ..ir.definition import Definition, Padding, index
from ..ir.layout import PANEL
from ..ir.matmul import WIDE
from ..targets.cpu import Cpu, Dot
from ..targets.intrinsics import decode_intrinsic, dot_intrinsic
from . import prefetch
from .prefetch import CACHE_LINE, Position
from .scheduled import Overlap, Prefetch, RowTile, Scheduled, Var
from .settings import Tiling

Block = Any
Loop = Any

_MOST_UNROLLED = 4


class _Stages:
    """A TVM schedule, with its blocks by name."""

    def __init__(self, func: Any) -> None:
        self.sch = s_tir.Schedule(func)
        children = self.sch.get_child_blocks(self.sch.get_sblock("root"))
        self.blocks: dict[str, Block] = {str(self.sch.get(block).name_hint): block for block in children}

    def var(self, loop: Loop) -> Var:
        return self.sch.get(loop).loop_var

    def place(self, name: str, loop: Loop, axes: int) -> list[Loop]:
        """Computes a stage within `loop` into a buffer of just that size, and gives its own loops."""
        self.sch.compute_at(self.blocks[name], loop, preserve_unit_loops=True)
        self.sch.set_scope(self.blocks[name], 0, "local")
        return list(self.sch.get_loops(self.blocks[name])[-axes:])

    def vectorize(self, loop: Loop, lanes: int = PANEL) -> Loop:
        outer, inner = self.sch.split(loop, [None, lanes])
        self.sch.vectorize(inner)
        return outer


def schedule_prepare(definition: Definition) -> Scheduled:
    """Each row passes through all the stages while it is in the cache."""
    stages = _Stages(definition.prepare())
    sch = stages.sch
    rows = [sch.get_loops(block)[0] for name, block in stages.blocks.items() if name != "lane_sum"]
    if "lane_sum" in stages.blocks:
        stages.place("lane_sum", sch.get_loops(stages.blocks["row_sum"])[1], 2)
    row = sch.merge(*rows) if len(rows) > 1 else rows[0]
    for name, block in stages.blocks.items():
        if name not in definition.prepared:
            sch.set_scope(block, 0, "local")
        if name == "a":
            stages.vectorize(sch.get_loops(block)[-1], 2 * PANEL)
        elif name.startswith("lane_"):
            lane, part = sch.get_loops(block)[-2:]
            sch.reorder(part, lane)
            sch.vectorize(lane)
    sch.parallel(row)
    for name, block in stages.blocks.items():
        if name.startswith("lane_"):
            sch.decompose_reduction(block, sch.get_loops(block)[-2])
    return Scheduled(sch.mod["main"], work=definition.rows * definition.matmul.k // 4)


def schedule_multiply(definition: Definition, cpu: Cpu, dot: Dot, tiling: Tiling, fewest_rows: int = 1) -> Scheduled:
    """The loop nest of `tiling`, for calls of at least `fewest_rows` rows."""
    matmul, layout, depth = definition.matmul, definition.matmul.b, dot.arithmetic.depth
    padding = Padding(tiling.rows * tiling.row_tiles, PANEL * tiling.panels * tiling.strips, tiling.blocks)
    stages = _Stages(definition.multiply(padding))
    sch, var, blocks = stages.sch, stages.var, stages.blocks
    steps, dots_per_step = definition.block // layout.step, layout.step // depth
    in_registers = not tiling.buffered

    # 1. Tile the sum over blocks, and finish each task's outputs while they are in the cache.
    i, j, b = sch.get_loops(blocks["total"])
    row_block, tile, total_row = sch.split(i, [None, tiling.row_tiles, tiling.rows])
    column_block, strip, total_panel, column = sch.split(j, [None, tiling.strips, tiling.panels, PANEL])
    chunk, block = sch.split(b, [None, tiling.blocks])
    sch.reorder(row_block, column_block, chunk, strip, tile, block, total_row, total_panel, column)
    sch.vectorize(column)
    sch.set_scope(blocks["total"], 0, "local")
    sch.reverse_compute_at(blocks["y"], column_block, preserve_unit_loops=True)
    y_row, y_column = sch.get_loops(blocks["y"])[-2:]
    y_panel = stages.vectorize(y_column)

    # 2. Sum a block's products in registers.
    row, j, q, *lane_depth = stages.place("dot", block, 3 + (depth > 1))
    panel, column = sch.split(j, [None, PANEL])
    step, q = sch.split(q, [None, dots_per_step])
    if in_registers:
        sch.reorder(step, panel, q, row, column, *lane_depth)
    else:
        # A transposed weight's steps are long. Unrolled whole, they would overflow the registers and the uop cache.
        part, q = sch.split(q, [None, min(dots_per_step, _MOST_UNROLLED)])
        sch.reorder(step, part, q, row, panel, column, *lane_depth)

    # 3. Decode weights just before their use, or once for all the tiles down a strip.
    decode_q, decode_lane = stages.place("b", panel if in_registers else strip, 2)
    decode_step, decode_q = sch.split(decode_q, [None, dots_per_step])
    decode_panel, decode_lane = sch.split(decode_lane, [None, PANEL * depth])
    sch.reorder(decode_step, decode_panel, decode_q, decode_lane)

    # 4. Bring each chunk's scales, and weights that cannot be read in place, into the cache.
    factor_loops: dict[str, Loop] = {}
    for name in ("column_scale", "column_offset"):
        if name in blocks:
            factor_loops[name], factor_column = stages.place(name, chunk, 2)
            stages.vectorize(factor_column)
    line_stride = layout.shape[2]
    if "staged" in blocks:
        _, unit = stages.place("staged", chunk, 2)
        line_stride = int(sch.get(unit).extent)
        lanes = line_stride & -line_stride
        stages.vectorize(
            unit, min(lanes, layout.shape[2] if layout.nz else CACHE_LINE * 8 // max(layout.format.bits, 8))
        )

    # 5. Share out the tasks, then split off the zeroing; TVM allows it in no other order.
    column_blocks = cdiv(matmul.n, padding.columns)
    task = sch.fuse(row_block, column_block)
    sch.parallel(task)
    for loop in (total_row, total_panel, row, panel, q, decode_panel):
        sch.unroll(loop)
    if dot.arithmetic is WIDE:
        sch.vectorize(column)
    zero_total, zero_dot = sch.decompose_reduction(blocks["total"], chunk), sch.decompose_reduction(blocks["dot"], step)
    if dot.arithmetic is not WIDE:
        sch.vectorize(sch.get_loops(zero_dot)[-1])
        sch.tensorize(column, dot_intrinsic(dot))
    sch.tensorize(
        decode_q if dots_per_step > 1 else decode_lane, decode_intrinsic(cpu, layout, dot.arithmetic, line_stride)
    )
    if dot.wrappers:
        sch.annotate(task, "pragma_import_llvm", dot.wrappers)

    # 6. Say where the padding starts, and what to prefetch.
    zero_tile = sch.get_loops(zero_total)[2]
    zero_row = sch.get_loops(zero_dot)[-2 if in_registers else -3]
    at = Position(var(task) % column_blocks, var(chunk), var(strip), var(tile), var(block), var(step))
    rows_left = tirx.min(definition.rows - var(task) // column_blocks * padding.rows, index(padding.rows))
    columns_left = matmul.n - at.column_block * padding.columns
    blocks_left = definition.blocks - at.chunk * tiling.blocks
    steps_left = cdiv(matmul.k, layout.step) - at.chunk * tiling.blocks * steps
    tiles = cdiv(rows_left, tiling.rows) if tiling.row_tiles > 1 else index(1)
    limits: dict[Var, Expr] = {var(zero_tile): tiles, at.tile: tiles, var(y_row): rows_left}
    if matmul.n % padding.columns:
        limits |= {var(y_panel): cdiv(columns_left, PANEL), at.strip: cdiv(columns_left, PANEL * tiling.panels)}
    if definition.blocks % tiling.blocks:
        limits[at.block] = blocks_left
    if cdiv(matmul.k, layout.step) % steps:
        limits[at.step] = steps_left - at.block * steps
    overlap = None
    if tiling.buffered and dots_per_step <= _MOST_UNROLLED:
        overlap = Overlap(var(decode_step), at.step, at.block * steps + at.step)
    elif tiling.buffered:
        limits[var(decode_step)] = steps_left
    prefetches: dict[Var, list[Prefetch]] = {}
    if tiling.lookahead and tiling.bursts:
        prefetches[at.block] = [prefetch.weights_by_block(definition, tiling, at, tiles)]
    elif tiling.lookahead:
        prefetches[at.step] = [prefetch.weights_by_step(definition, tiling, at, tiles)]
    for name, factor in (("column_scale", matmul.column_scale), ("column_offset", matmul.offset)):
        if factor and matmul.group:
            loop = var(factor_loops[name])
            prefetches[loop] = [prefetch.factors(definition, tiling, at, factor, loop)]
    single = 0 < tiling.up_to <= tiling.rows
    heights = range(fewest_rows, tiling.up_to + 1) if single else range(1, tiling.rows + 1)
    row_tile = RowTile(at.tile, tiles, rows_left, [var(zero_row), var(row), var(total_row)], tiling.rows, heights)
    work = (definition.rows + index(4)) * (matmul.k * matmul.n // (2 * PANEL * depth))
    return Scheduled(sch.mod["main"], work, limits, row_tile, overlap, prefetches)
