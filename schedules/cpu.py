"""The CPU schedules of `prepare` and `multiply`."""

from typing import Any

from tvm import s_tir

from ..formats.table import cdiv
from ..ir.decode import Expr
from ..ir.definition import Definition, Padding, index
from ..ir.layout import PANEL
from ..ir.matmul import WIDE
from ..targets.cpu import Cpu, Dot
from ..targets.intrinsics import decode_intrinsic, dot_intrinsic
from .prefetch import CACHE_LINE, Position, factor_prefetches, weight_prefetches
from .scheduled import Prefetch, RowTile, Scheduled, Var
from .settings import Tiling

Block = Any
Loop = Any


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
    padding = Padding(tiling.rows * tiling.row_tiles, PANEL * tiling.panels * tiling.strips, tiling.chunk_blocks)
    stages = _Stages(definition.multiply(padding))
    sch, var, blocks = stages.sch, stages.var, stages.blocks
    steps, dots_per_step = definition.block // layout.step, layout.step // depth
    in_registers = tiling.row_tiles == 1

    # 1. Tile the sum over blocks, and finish each task's outputs while they are in the cache.
    i, j, b = sch.get_loops(blocks["total"])
    row_block, tile, total_row = sch.split(i, [None, tiling.row_tiles, tiling.rows])
    column_block, strip, total_panel, column = sch.split(j, [None, tiling.strips, tiling.panels, PANEL])
    chunk, turn, total_chain = sch.split(b, [None, tiling.rounds, tiling.chains])
    sch.reorder(row_block, column_block, chunk, strip, tile, turn, total_row, total_panel, total_chain, column)
    sch.vectorize(column)
    sch.set_scope(blocks["total"], 0, "local")
    sch.reverse_compute_at(blocks["y"], column_block, preserve_unit_loops=True)
    y_row, y_column = sch.get_loops(blocks["y"])[-2:]
    y_panel = stages.vectorize(y_column)

    # 2. Sum a block's products in registers.
    chain, row, j, q, *lane_depth = stages.place("dot", turn, 4 + (depth > 1))
    panel, column = sch.split(j, [None, PANEL])
    step, q = sch.split(q, [None, dots_per_step])
    within_step = (panel, q, row) if in_registers else (q, row, panel)
    sch.reorder(step, chain, *within_step, column, *lane_depth)

    # 3. Decode weights just before their use, or once for all the tiles down a strip.
    decode_q, decode_lane = stages.place("b", panel if in_registers else strip, 2)
    decode_step, decode_q = sch.split(decode_q, [None, dots_per_step])
    decode_panel, decode_lane = sch.split(decode_lane, [None, PANEL * depth])
    sch.reorder(decode_step, decode_panel, decode_q, decode_lane)

    # 4. Bring each chunk's scales, and weights that cannot be read in place, into the cache.
    factor_loops = {}
    for name in ("column_scale", "column_offset"):
        if name in blocks:
            factor_loops[name], factor_column = stages.place(name, chunk, 2)
            stages.vectorize(factor_column)
    line_stride = layout.shape[2]
    if "staged" in blocks:
        _, unit = stages.place("staged", chunk, 2)
        line_stride = int(sch.get(unit).extent)
        lanes = line_stride & -line_stride
        stages.vectorize(unit, min(lanes, layout.shape[2] if layout.nz else CACHE_LINE * 8 // max(layout.format.bits, 8)))

    # 5. Share out the tasks, then split off the zeroing; TVM allows it in no other order.
    column_blocks = cdiv(matmul.n, padding.columns)
    task = sch.fuse(row_block, column_block)
    sch.parallel(task)
    for loop in (total_row, total_panel, total_chain, chain, row, panel, q, decode_panel):
        sch.unroll(loop)
    if dot.arithmetic is WIDE:
        sch.vectorize(column)
    zero_total, zero_dot = sch.decompose_reduction(blocks["total"], chunk), sch.decompose_reduction(blocks["dot"], step)
    if dot.arithmetic is not WIDE:
        sch.vectorize(sch.get_loops(zero_dot)[-1])
        sch.tensorize(column, dot_intrinsic(dot))
    sch.tensorize(decode_q, decode_intrinsic(cpu, layout, dot.arithmetic, line_stride))
    if dot.wrappers:
        sch.annotate(task, "pragma_import_llvm", dot.wrappers)

    # 6. Say where the padding starts, and what to prefetch.
    _, _, zero_tile, zero_total_row, _, _ = sch.get_loops(zero_total)
    zero_row = sch.get_loops(zero_dot)[-2 if in_registers else -3]
    at = Position(var(task) % column_blocks, var(chunk), var(strip), var(turn), var(step))
    rows_left = definition.rows - var(task) // column_blocks * padding.rows
    columns_left = matmul.n - at.column_block * padding.columns
    blocks_left = definition.blocks - at.chunk * tiling.chunk_blocks
    steps_left = cdiv(matmul.k, layout.step) - at.chunk * tiling.chunk_blocks * steps
    limits: dict[Var, Expr] = {
        var(zero_tile): cdiv(rows_left, tiling.rows),
        var(tile): cdiv(rows_left, tiling.rows),
        var(y_row): rows_left,
        var(y_panel): cdiv(columns_left, PANEL),
        at.strip: cdiv(columns_left, PANEL * tiling.panels),
        at.turn: cdiv(blocks_left, tiling.chains),
        at.step: steps_left - at.turn * tiling.chains * steps,
    }
    if not in_registers:
        limits[var(decode_step)] = steps_left + (tiling.chains - 1) * steps
    prefetches: dict[Var, list[Prefetch]] = {at.step: weight_prefetches(definition, tiling, at)}
    for name, loop in factor_loops.items():
        factor = matmul.column_scale if name == "column_scale" else matmul.offset
        prefetches[var(loop)] = factor_prefetches(definition, tiling, at, factor, var(loop))
    single = 0 < tiling.up_to <= tiling.rows
    heights = range(fewest_rows, tiling.up_to + 1) if single else range(1, tiling.rows + 1)
    row_tile = RowTile(var(tile), rows_left - var(tile) * tiling.rows, [var(zero_row), var(row), var(total_row)], heights)
    work = (definition.rows + index(4)) * (matmul.k * matmul.n // (2 * PANEL * depth))
    return Scheduled(sch.mod["main"], work, limits, row_tile, prefetches)
