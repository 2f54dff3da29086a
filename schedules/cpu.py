"""The CPU schedules of `prepare` and `multiply`."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from ..ir.definition import Definition, Padding
from ..ir.layout import PANEL
from ..ir.tensors import index
from ..runtime.arrays import CACHE_LINE
from ..targets.cpu import Cpu, Dot
from ..targets.intrinsics import block_sum_intrinsic, decode_intrinsic, transpose_intrinsic
from ..targets.matrix import MatrixDot
from .nest import Nest, finish
from .products import ByMatrices, ByVectors
from .scheduled import SUMS, Scheduled
from .settings import MOST_STRIPS, Tiling
from .stages import Loop, Stages

_BY_BLOCK = {
    "lane_sum": "row_sum",
    "lane_bias": "row_bias",
    "largest": "row_scale",
    "lane_largest": "row_scale",
    "in_order": "a",
}
"""The stages that are computed a block at a time, each with the output that it serves."""


def schedule_prepare(definition: Definition) -> Scheduled:
    return _row_by_row(Stages(definition.prepare()), definition, definition.prepared)


def schedule_find_nan(definition: Definition) -> Scheduled:
    stages = Stages(definition.find_nan())
    stages.sch.compute_inline(stages.blocks.pop("nan"))
    return _row_by_row(stages, definition, ["has_nan"])


def _row_by_row(stages: Stages, definition: Definition, outputs: Container[str]) -> Scheduled:
    """Each row passes through all the stages while it is in the cache."""
    sch = stages.sch
    if "a" in stages.blocks:
        # If a row's sum read back half of a vector of floats that was just stored, LLVM would do so lane by lane.
        lanes = PANEL if definition.prepared["a"][1] == "float32" else 2 * PANEL
        sch.split(sch.get_loops(stages.blocks["a"])[-1], [None, lanes])
    by_lane = [block for name, block in stages.blocks.items() if name.startswith("lane_")]
    rows = [sch.get_loops(block)[0] for name, block in stages.blocks.items() if name not in _BY_BLOCK]
    for name, consumer in _BY_BLOCK.items():
        if name in stages.blocks:
            stages.place(name, sch.get_loops(stages.blocks[consumer])[1], 2)
    row = stages.merge(rows)
    for name, block in stages.blocks.items():
        if name not in outputs:
            sch.set_scope(block, 0, "local")
        if name in ("a", "in_order"):
            sch.vectorize(sch.get_loops(block)[-1])
        elif block in by_lane:
            lane, part = sch.get_loops(block)[-2:]
            sch.reorder(part, lane)
            sch.vectorize(lane)
    sch.parallel(row)
    for block in by_lane:
        sch.decompose_reduction(block, sch.get_loops(block)[-2])
    for name in {"largest", "row_sum"} & stages.blocks.keys():
        stages.tensorize_across_lanes(name)
    return Scheduled(sch.mod["main"], stages.var(row), work=definition.rows * definition.matmul.k // 4)


def _tile(sch: Any, line: Loop, lane: Loop, height: int, width: int) -> tuple[Loop, Loop, Loop]:
    """The loops down and across pieces of that size, and the first loop of a piece."""
    down, line = sch.split(line, [None, height])
    across, lane = sch.split(lane, [None, width])
    sch.reorder(down, across, line, lane)
    return down, across, line if height > 1 else lane


def _fitted(tiling: Tiling, dot: MatrixDot) -> Tiling:
    """A register tile that is too wide for the instruction becomes several strips."""
    rows, panels = dot.fitted(tiling.rows, tiling.panels)
    return replace(tiling, rows=rows, panels=panels, strips=min(tiling.strips * tiling.panels // panels, MOST_STRIPS))


def schedule_multiply(
    definition: Definition, cpu: Cpu, dot: Dot | MatrixDot, tiling: Tiling, fewest_rows: int = 1
) -> Scheduled:
    """The loop nest of `tiling`, for calls of at least `fewest_rows` rows."""
    matrices = dot if isinstance(dot, MatrixDot) else None
    layout, depth, tiling = definition.matmul.b, dot.arithmetic.depth, _fitted(tiling, matrices) if matrices else tiling
    padding = Padding(tiling.task_rows, tiling.task_columns, tiling.blocks, is_skipped=not matrices)
    stages = Stages(definition.multiply(padding))
    sch, var, blocks, in_vectors = stages.sch, stages.var, stages.blocks, not matrices or matrices.in_vectors

    # 1. Tile the sum over blocks. Its zeroing and the epilogue are cut into the same strips, and later join the tiles.
    *half, i, j, b = sch.get_loops(blocks["total"])
    row_block, tile, total_row = sch.split(i, [None, tiling.row_tiles, tiling.rows])
    column_block, strip, total_panel, column = sch.split(j, [None, tiling.strips, tiling.panels, PANEL])
    chunk, block = sch.split(b, [None, tiling.blocks])
    sch.reorder(row_block, column_block, *half, chunk, strip, tile, block, total_row, total_panel, column)
    sch.vectorize(column)
    sch.set_scope(blocks["total"], 0, "local")
    stages.after(
        blocks["y"],
        blocks["total"],
        column_block,
        lambda i, j: _tile(sch, i, j, tiling.task_rows, tiling.task_columns)[1],
    )
    row_block, column_block, *half, chunk, strip, tile, block, total_row, total_panel, _ = sch.get_loops(
        blocks["total"]
    )
    y_row, y_column = sch.get_loops(blocks["y"])[-2:]
    y_strip, y_panel = sch.split(stages.vectorize(y_column), [None, tiling.panels])

    # 2. Sum a block's products in registers.
    if "block_sum" in blocks:
        block_column = stages.place("block_sum", total_panel, 1)[0]
    if isinstance(dot, MatrixDot):
        products: ByMatrices | ByVectors = ByMatrices(stages, block, dot, tiling)
    else:
        products = ByVectors(stages, block, definition, cpu, dot, tiling)
    step, part, beforehand = products.step, products.part, products.transposes_first

    # 3. Decode weights once for all the tiles down a strip, or just before each use. Any transpose comes first.
    decode_q, decode_lane = stages.place("b", strip if tiling.buffered else products.decode_within, 2)
    decode_part, decode_panel, decoded = _tile(sch, decode_q, decode_lane, layout.part // depth, PANEL * depth)
    unrolled = [*[total_row] * in_vectors, total_panel, y_panel, *products.unrolled, decode_panel]
    if matrices:
        decode_part, within = sch.split(decode_part, [None, products.part_depth // layout.part])
        unrolled.append(within)
    producers, line_stride = [(decode_part, part)], layout.shape[2]
    over_chunk = [(decode_part, products.part_depth)] * tiling.buffered
    if layout.transposed:
        word, unit = stages.place("transposed", strip if tiling.buffered or beforehand else step, 2)
        transpose_step, _, transposing = _tile(sch, word, unit, layout.step // layout.side_by_side, layout.panel_units)
        producers += [(transpose_step, step)] * (not beforehand)
        over_chunk += [(transpose_step, layout.step)] * (not matrices and (tiling.buffered or beforehand))

    # 4. Bring each chunk's scales, and each strip's weights if they cannot be read in place, into the cache.
    factor_blocks: dict[str, Loop] = {}
    for name in ("column_scale", "column_offset"):
        if name in blocks:
            factor_blocks[name], factor_column = stages.place(name, chunk, 2)
            stages.vectorize(factor_column)
    by_depth = [name for name in ("depth_scale", "depth_offset") if name in blocks]
    for name in by_depth:
        stages.vectorize(stages.place(name, strip, 1)[0])
    if "staged" in blocks:
        _, unit = stages.place("staged", strip, 2)
        contiguous = line_stride if layout.nz else CACHE_LINE * 8 // max(layout.format.bits, 8)
        line_stride = int(sch.get(unit).extent)
        stages.vectorize(unit, min(line_stride & -line_stride, contiguous))

    # 5. Share out the tasks, then split off the zeroing, then tensorize. TVM allows no other order.
    task = sch.fuse(row_block, column_block)
    sch.parallel(task)
    for loop in unrolled:
        sch.unroll(loop)
    zero_total = sch.get_loops(sch.decompose_reduction(blocks["total"], chunk))
    row_loops = [*products.tensorize(), total_row]
    if isinstance(dot, Dot) and "block_sum" in blocks:
        stages.tensorize("block_sum", block_column, block_sum_intrinsic(dot))
    if layout.transposed:
        stages.tensorize("transposed", transposing, transpose_intrinsic(cpu, layout, line_stride))
        line_stride = tiling.panels * layout.panel_units
    stages.tensorize("b", decoded, decode_intrinsic(cpu, layout, dot.arithmetic, line_stride, len(by_depth)))
    if dot.wrappers:
        sch.annotate(task, "pragma_import_llvm", dot.wrappers)

    # What lasts longer than a register tile is too large for registers.
    large_buffers = [name for name in (SUMS, "staged", *factor_blocks, *by_depth) if name in blocks]
    large_buffers += ["b"] * (tiling.buffered or not in_vectors) + ["dot"] * (not in_vectors)
    large_buffers += ["transposed"] * (layout.transposed and (tiling.buffered or products.parts == 1))
    nest = Nest(
        task=var(task),
        half=var(half[0]) if half else index(0),
        chunk=var(chunk),
        strip=var(strip),
        tile=var(tile),
        block=var(block),
        step=var(step),
        part=var(part),
        parts=products.parts,
        part_depth=products.part_depth,
        rows=list(map(var, row_loops)),
        zeroing=list(map(var, zero_total[1 + len(half) :][:3])),
        producers=[(var(producer), var(consumer)) for producer, consumer in producers],
        over_chunk={var(loop): depth for loop, depth in over_chunk},
        factor_blocks={name: var(loop) for name, loop in factor_blocks.items()},
        epilogue=(var(y_row), var(y_strip)),
        large_buffers=large_buffers,
        matrices=matrices,
    )
    return finish(stages.annotated(large_buffers), definition, cpu, tiling, nest, fewest_rows)
