"""Which bytes to prefetch, and when.

A register tile reads several streams at once, and memory serves one stream a fifth faster than four. So while the
kernel multiplies one slab of weights (a task's columns by `lookahead` chunks), it prefetches the next in memory order.
"""

from dataclasses import dataclass

from tvm import tirx

from ..formats.table import cdiv
from ..ir.decode import Expr, lane_bits
from ..ir.definition import Definition
from ..ir.layout import PANEL
from ..ir.matmul import Factor
from .scheduled import Prefetch
from .settings import Tiling

CACHE_LINE = 64
_FAR_ENOUGH = 32 << 10


@dataclass(frozen=True)
class Position:
    """The loop variables of `multiply`, from the outside in."""

    column_block: Expr
    chunk: Expr
    strip: Expr
    tile: Expr
    block: Expr
    step: Expr


def weight_prefetches(definition: Definition, tiling: Tiling, at: Position, tiles: Expr) -> list[Prefetch]:
    """The share of the next slab that falls to one step of one of the `tiles` register tiles down a strip."""
    if tiling.lookahead == 0:
        return []
    layout, bits = definition.matmul.b, definition.matmul.b.format.bits
    chunks = cdiv(definition.blocks, tiling.blocks)
    slabs = cdiv(chunks, tiling.lookahead)
    slab_chunks = cdiv(chunks, slabs)
    width, depth = PANEL * tiling.panels * tiling.strips, slab_chunks * tiling.blocks * definition.block

    # How far the kernel has come through this slab, and where the next one starts.
    steps, step_bytes = definition.block // layout.step, layout.step * PANEL * tiling.panels * bits // 8
    count = cdiv(step_bytes, CACHE_LINE)
    pace = tirx.truncdiv(step_bytes // count + tiles - 1, tiles) if tiling.row_tiles > 1 else step_bytes // count
    done = (at.chunk % slab_chunks * tiling.strips + at.strip) * tiling.blocks * steps * step_bytes
    done += ((at.tile * tiling.blocks + at.block) * steps + at.step) * (count * pace)
    following = at.chunk // slab_chunks + max(
        1, min(tiling.lookahead // chunks, cdiv(_FAR_ENOUGH * 8, width * depth * bits))
    )
    first_line, first = layout.orient(following % slabs * depth, (at.column_block + following // slabs) * width)

    # A slab is some runs of contiguous bytes, evenly spaced.
    _, stored_lines, units = layout.shape
    line_bytes = units * max(bits, 8) // 8
    lines, length = layout.orient(depth, width)
    if layout.nz:
        spacing, run = stored_lines * line_bytes, min(lines, stored_lines) * line_bytes
        start = first // layout.format.tile_width * spacing + first_line * line_bytes
    else:
        spacing, run = line_bytes, min(length * bits // 8, line_bytes)
        start = first_line * spacing + first * bits // 8

    def address(progress: Expr) -> Expr:
        return start + (progress if run == spacing else progress // run * spacing + progress % run)

    if run >= 4 * step_bytes:  # few steps cross from one run to the next, so one division serves
        return [Prefetch("w", address(done) + line * pace) for line in range(count)]
    return [Prefetch("w", address(done + line * pace)) for line in range(count)]


def factor_prefetches(
    definition: Definition, tiling: Tiling, at: Position, factor: Factor, block: Expr
) -> list[Prefetch]:
    """The next task's scales or offsets for one block of the chunk: they lie a whole row of scales apart."""
    if definition.matmul.group == 0:
        return []
    size = lane_bits(tirx.const(0, factor.storage)) // 8
    width, per_line = PANEL * tiling.panels * tiling.strips, CACHE_LINE // size
    depth = (at.chunk * tiling.blocks + block) * definition.block
    first = at.column_block * width + max(width, per_line)
    return [Prefetch(factor.argument, factor.index(depth, first + j) * size) for j in range(0, width, per_line)]
