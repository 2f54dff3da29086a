"""Which bytes to prefetch, and when.

A register tile reads several streams at once, and memory serves one stream a fifth faster than four. So while the
kernel multiplies one slab of weights (a task's columns by `lookahead` chunks), it prefetches the next in memory order.
Where storage runs across the columns, a strip may instead prefetch `sideways`, further along the runs that it reads.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd

from tvm import tirx

from ..formats.table import cdiv
from ..ir.decode import Expr, size_of
from ..ir.definition import Definition
from ..ir.layout import PANEL
from ..ir.matmul import Factor
from ..ir.tensors import index
from ..runtime.arrays import CACHE_LINE
from .scheduled import Prefetch
from .settings import Tiling

_FACTOR_RUN = 256
_FACTOR_DEPTH = 512
"""How far along k to look ahead for scales."""

Share = Callable[[int], Expr]
"""From an amount to each register tile's share of it."""


@dataclass(frozen=True)
class Position:
    """The loop variables of `multiply`, from the outside in."""

    column_block: Expr
    half: Expr
    chunk: Expr
    strip: Expr
    own_strips: tuple[Expr, Expr]
    """This thread's first in the task, and the one after its last."""
    tile: Expr
    block: Expr
    part: Expr
    """Within the block."""
    part_depth: int


def _first_column(definition: Definition, tiling: Tiling, at: Position, ahead: Expr) -> Expr:
    """In the weight, of the walk down k that comes so many after this one."""
    matmul, walk = definition.matmul, at.half + ahead
    return (at.column_block + walk // matmul.halves) * tiling.task_columns + walk % matmul.halves * matmul.n


def _next_slab(definition: Definition, tiling: Tiling, at: Position) -> tuple[Callable[[Expr], Expr], int]:
    """From the bytes of this strip and chunk that are done, to the byte to prefetch; and how many are contiguous."""
    layout, bits = definition.matmul.b, definition.matmul.b.format.bits
    chunks = cdiv(definition.blocks, tiling.blocks)
    slabs = chunks if tiling.sideways else cdiv(chunks, tiling.lookahead)
    slab_chunks = cdiv(chunks, slabs)
    # Threads may share a task's strips. So where those have cache lines of their own, each prefetches for itself.
    is_alone = layout.transposed or tiling.sideways
    strips, strip = (1, 0) if is_alone else (tiling.strips, at.strip)
    width, depth = strips * tiling.panels * PANEL, slab_chunks * tiling.blocks * definition.block
    following, wanted = at.chunk // slab_chunks + 1, at.strip * is_alone
    if tiling.sideways:
        leftmost, end = at.own_strips
        has_next = at.strip + 1 < end
        following, wanted = tirx.Select(has_next, at.chunk, following), tirx.Select(has_next, at.strip + 1, leftmost)
    column = _first_column(definition, tiling, at, following // slabs)
    first_line, first = layout.orient(following % slabs * depth, column + wanted * width)

    # A slab is some runs of contiguous bytes, evenly spaced.
    _, stored_lines, units = layout.shape
    line_bytes = units * size_of(layout.format.storage)
    lines, length = layout.orient(depth, width)
    if layout.nz:
        spacing, run = stored_lines * line_bytes, min(lines, stored_lines) * line_bytes
        start = first // layout.format.tile_width * spacing + first_line * line_bytes
    else:
        spacing, run = line_bytes, min(length * bits // 8, line_bytes)
        start = first_line * spacing + first * bits // 8
    before = (at.chunk % slab_chunks * strips + strip) * _bytes(definition, tiling, tiling.blocks * definition.block)

    def address(done: Expr) -> Expr:
        progress = before + done
        return start + (progress if run == spacing else progress // run * spacing + progress % run)

    return address, run


def _bytes(definition: Definition, tiling: Tiling, depth: int) -> int:
    """The stored size of `depth` steps along k of a strip."""
    return depth * PANEL * tiling.panels * definition.matmul.b.format.bits // 8


def weights_by_part(definition: Definition, tiling: Tiling, at: Position, shared: Share, fewest_tiles: int) -> Prefetch:
    """One part's share of the next slab, for when memory is the limit and must be kept evenly busy."""
    address, run = _next_slab(definition, tiling, at)
    size = _bytes(definition, tiling, at.part_depth)
    count, parts = cdiv(size, CACHE_LINE * fewest_tiles), definition.block // at.part_depth
    done = ((at.tile * tiling.blocks + at.block) * parts + at.part) * shared(size)
    if run >= 8 * count * CACHE_LINE:  # few parts cross from one run to the next, so one division serves
        return Prefetch("w", count, lambda line: address(done) + line * CACHE_LINE)
    together = gcd(count, max(run // CACHE_LINE, 1))
    first = done // (together * CACHE_LINE) * together
    return Prefetch(
        "w",
        count,
        lambda line: address((first + line // together * together) * CACHE_LINE) + line % together * CACHE_LINE,
    )


def weights_by_tile(definition: Definition, tiling: Tiling, at: Position, shared: Share) -> Prefetch:
    """One register tile's share of the next slab, which keeps the address arithmetic out of the inner loops."""
    address, _ = _next_slab(definition, tiling, at)
    count = shared(cdiv(_bytes(definition, tiling, tiling.blocks * definition.block), CACHE_LINE))
    return Prefetch("w", count, lambda line: address((at.tile * count + line) * CACHE_LINE))


def factors(definition: Definition, tiling: Tiling, at: Position, factor: Factor, block: Expr) -> list[Prefetch]:
    """Scales or offsets, for one block of the chunk: those of a later chunk, and those of later tasks.

    Each block's lie a whole row of them apart, and memory serves single lines slowly. So narrow tasks take the blocks
    round-robin, and each fetches a run that serves as many of the tasks to come.
    """
    size, width, number = size_of(factor.storage), tiling.task_columns, at.chunk * tiling.blocks + block
    period, per_line = _FACTOR_RUN // (width * size), CACHE_LINE // size

    def run(block: Expr, first: Expr, lines: Expr) -> Prefetch:
        depth = block * definition.block
        return Prefetch(factor.argument, lines, lambda line: factor.index(depth, first + line * per_line) * size)

    later = number + max(tiling.blocks, _FACTOR_DEPTH // definition.block)
    own = run(
        later % definition.blocks,
        _first_column(definition, tiling, at, later // definition.blocks),
        cdiv(width, per_line) + 1,
    )
    if period < 2:
        return [own]
    lines = tirx.Select((number - at.column_block) % period == 0, index(cdiv(period * width, per_line)), index(0))
    return [own, run(number, (at.column_block // period + 1) * period * width + at.half * definition.matmul.n, lines)]


def for_epilogue(definition: Definition, tiling: Tiling, at: Position, first_row: Expr, rows: Expr) -> list[Prefetch]:
    """A tile's part of the next strip of y, and of each operand as large. Waiting for either holds up all behind it."""
    matmul, width = definition.matmul, tiling.panels * PANEL
    end = first_row * matmul.n + at.column_block * tiling.task_columns + (at.strip + 2) * width
    is_last = at.chunk == cdiv(definition.blocks, tiling.blocks) - 1

    def part_of(argument: str, size: int) -> Prefetch:
        lines = cdiv(width * size, CACHE_LINE)
        count = tirx.Select(is_last, rows * lines, index(0))
        return Prefetch(
            argument, count, lambda line: (end + line // lines * matmul.n) * size - 1 - line % lines * CACHE_LINE
        )

    arrays = {each.argument: each.storage for each in matmul.epilogue.operands if each.by_row and each.width > 1}
    return [part_of(name, size_of(storage)) for name, storage in ({"y": matmul.out.storage} | arrays).items()]
