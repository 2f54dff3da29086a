"""The CPU schedules of `prepare` and `multiply`."""

from dataclasses import replace

from ..arrays import CACHE_LINE
from ..formats.table import cdiv
from ..ir.definition import Definition, Padding
from ..ir.layout import PANEL
from ..targets import amx
from ..targets.cpu import Cpu, Dot, TileDot
from .nest import Nest, finish
from .products import Site, place_products
from .scheduled import Scheduled
from .settings import Tiling
from .stages import Loop, Stages


def schedule_prepare(definition: Definition) -> Scheduled:
    """Each row passes through all the stages while it is in the cache."""
    stages = Stages(definition.prepare())
    sch = stages.sch
    rows = [sch.get_loops(block)[0] for name, block in stages.blocks.items() if name != "lane_sum"]
    if "lane_sum" in stages.blocks:
        stages.place("lane_sum", sch.get_loops(stages.blocks["row_sum"])[1], 2)
    row = sch.merge(*rows) if len(rows) > 1 else rows[0]
    for name, block in stages.blocks.items():
        if name not in definition.prepared:
            sch.set_scope(block, 0, "local")
        if name == "a":
            if definition.arithmetic.reach:
                sch.unroll(sch.get_loops(block)[-2])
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


def _within_tile_registers(tiling: Tiling) -> Tiling:
    """A register tile that is too wide for them becomes several strips."""
    panels = min(tiling.panels, amx.MOST_SUMS // cdiv(tiling.rows, amx.LINES))
    return replace(tiling, panels=panels, strips=min(tiling.panels * tiling.strips // panels, 256))


def schedule_multiply(
    definition: Definition, cpu: Cpu, dot: Dot | TileDot, tiling: Tiling, fewest_rows: int = 1
) -> Scheduled:
    """The loop nest of `tiling`, for calls of at least `fewest_rows` rows."""
    layout, tiling = definition.matmul.b, _within_tile_registers(tiling) if isinstance(dot, TileDot) else tiling
    stages = Stages(definition.multiply(Padding(tiling.task_rows, tiling.task_columns, tiling.blocks)))
    sch, var, blocks = stages.sch, stages.var, stages.blocks

    # 1. Tile the sum over blocks. Its zeroing and the epilogue are cut into the same strips, and later join the tiles.
    i, j, b = sch.get_loops(blocks["total"])
    row_block, tile, row = sch.split(i, [None, tiling.row_tiles, tiling.rows])
    column_block, strip, panel, column = sch.split(j, [None, tiling.strips, tiling.panels, PANEL])
    chunk, block = sch.split(b, [None, tiling.blocks])
    sch.reorder(row_block, column_block, chunk, strip, tile, block, row, panel, column)
    sch.vectorize(column)
    sch.set_scope(blocks["total"], 0, "local")
    sch.reverse_compute_at(blocks["y"], column_block, preserve_unit_loops=True)
    y_row, y_column = sch.get_loops(blocks["y"])[-2:]
    y_strip, y_panel = sch.split(stages.vectorize(y_column), [None, tiling.panels])

    # 2. Decode the weights, and sum each block's products in registers.
    products = place_products(Site(stages, definition, cpu, tiling, strip, tile, block, row, panel), dot)

    # 3. Bring each chunk's scales, and each strip's weights if they cannot be read in place, into the cache.
    factor_blocks: dict[str, Loop] = {}
    for name in ("column_scale", "column_offset"):
        if name in blocks:
            factor_blocks[name], factor_column = stages.place(name, chunk, 2)
            stages.vectorize(factor_column)
    line_stride = layout.shape[2]
    if "staged" in blocks:
        _, unit = stages.place("staged", strip, 2)
        contiguous = line_stride if layout.nz else CACHE_LINE * 8 // max(layout.format.bits, 8)
        line_stride = int(sch.get(unit).extent)
        stages.vectorize(unit, min(line_stride & -line_stride, contiguous))

    # 4. Share out the tasks, then split off the zeroing, then tensorize. TVM allows no other order.
    task = sch.fuse(row_block, column_block)
    sch.parallel(task)
    sch.unroll(y_panel)
    zeroing = sch.get_loops(sch.decompose_reduction(blocks["total"], chunk))
    nest = Nest(
        task=var(task),
        chunk=var(chunk),
        strip=var(strip),
        tile=var(tile),
        inner=products.tensorize(task, line_stride),
        zeroing=list(map(var, zeroing[1:4])),
        factor_blocks={name: var(loop) for name, loop in factor_blocks.items()},
        epilogue=(var(y_row), var(y_strip)),
    )
    return finish(sch.mod["main"], definition, tiling, nest, fewest_rows)
