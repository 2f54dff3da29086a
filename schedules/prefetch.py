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


@dataclass(frozen=True)
class Position:
    """The loop variables of `multiply`, from the outside in."""

    column_block: Expr
    chunk: Expr
    strip: Expr
    turn: Expr
    step: Expr


def weight_prefetches(definition: Definition, tiling: Tiling, at: Position) -> list[Prefetch]:
    """The share of the next slab that falls to one step."""
    if tiling.lookahead == 0:
        return []
    layout, bits = definition.matmul.b, definition.matmul.b.format.bits
    chunks = cdiv(definition.blocks, tiling.chunk_blocks)
    slabs = cdiv(chunks, tiling.lookahead)
    slab_chunks = cdiv(chunks, slabs)
    width, depth = PANEL * tiling.panels * tiling.strips, slab_chunks * tiling.chunk_blocks * definition.block

    # How far the kernel has come through this slab, and where the next one starts.
    turns = (at.chunk % slab_chunks * tiling.strips + at.strip) * tiling.rounds + at.turn
    step_bytes = layout.step * tiling.chains * PANEL * tiling.panels * bits // 8
    done = (turns * (definition.block // layout.step) + at.step) * step_bytes
    following = at.chunk // slab_chunks + 1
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
    piece = step_bytes if run % step_bytes == 0 or run == spacing else CACHE_LINE

    def address(offset: int) -> Expr:
        progress = done + offset // piece * piece
        return start + (progress if run == spacing else progress // run * spacing + progress % run) + offset % piece

    return [Prefetch("w", address(offset)) for offset in range(0, step_bytes, CACHE_LINE)]


def factor_prefetches(definition: Definition, tiling: Tiling, at: Position, factor: Factor, block: Expr) -> list[Prefetch]:
    """The next task's scales or offsets for one block of the chunk: they lie a whole row of scales apart."""
    if definition.matmul.group == 0:
        return []
    size = lane_bits(tirx.const(0, factor.storage)) // 8
    width, per_line = PANEL * tiling.panels * tiling.strips, CACHE_LINE // size
    depth = (at.chunk * tiling.chunk_blocks + block) * definition.block
    first = at.column_block * width + max(width, per_line)
    return [Prefetch(factor.argument, factor.index(depth, first + j) * size) for j in range(0, width, per_line)]
