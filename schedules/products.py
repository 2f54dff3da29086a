"""The inside of a register tile: how its weights are decoded, and its products summed."""

from dataclasses import dataclass

from ..ir.definition import Definition
from ..ir.layout import PANEL
from ..ir.matmul import WIDE
from ..targets import amx
from ..targets.cpu import Cpu, Dot, TileDot
from ..targets.intrinsics import decode_intrinsic, dot_intrinsic, turn_intrinsic
from .nest import Inner
from .settings import Tiling
from .stages import Loop, Stages

_MOST_BROADCASTS = 20
"""Going panel by panel keeps a part's values of A in registers."""


@dataclass(frozen=True)
class Site:
    """Where the products go: within these loops of the sum over blocks."""

    stages: Stages
    definition: Definition
    cpu: Cpu
    tiling: Tiling
    strip: Loop
    tile: Loop
    block: Loop
    row: Loop
    panel: Loop

    def in_pieces(self, line: Loop, lane: Loop, height: int, width: int) -> tuple[Loop, Loop, Loop]:
        """The loops down and across pieces of that size, and the first loop of a piece."""
        sch = self.stages.sch
        down, line = sch.split(line, [None, height])
        across, lane = sch.split(lane, [None, width])
        sch.reorder(down, across, line, lane)
        return down, across, line if height > 1 else lane

    def decode_at(self, loop: Loop) -> tuple[Loop, Loop, Loop]:
        """The loops over parts and panels, and the one to tensorize."""
        depth = self.definition.arithmetic.depth
        return self.in_pieces(*self.stages.place("b", loop, 2), self.definition.matmul.b.part // depth, PANEL * depth)

    def turn_at(self, loop: Loop) -> tuple[Loop, Loop]:
        """The loop over steps, and the one to tensorize."""
        layout = self.definition.matmul.b
        words = layout.step // layout.side_by_side
        step, _, turning = self.in_pieces(*self.stages.place("turned", loop, 2), words, layout.panel_units)
        return step, turning

    def tensorize_weights(self, turning: Loop, decoding: Loop, line_stride: int, turned_panels: int) -> None:
        sch, layout = self.stages.sch, self.definition.matmul.b
        if layout.transposed:
            sch.tensorize(turning, turn_intrinsic(self.cpu, layout, line_stride))
            line_stride = turned_panels * layout.panel_units
        sch.tensorize(decoding, decode_intrinsic(self.cpu, layout, self.definition.arithmetic, line_stride))


class InVectors:
    """A block's sums are in vector registers, and are scaled as it ends."""

    def __init__(self, site: Site, dot: Dot) -> None:
        self._site, self._dot = site, dot
        sch, tiling, layout, depth = site.stages.sch, site.tiling, site.definition.matmul.b, dot.arithmetic.depth
        self._row, j, q, *lane_depth = site.stages.place("dot", site.block, 3 + (depth > 1))
        panel, self._column = sch.split(j, [None, PANEL])
        self._step, self._part, q = sch.split(q, [None, layout.step // layout.part, layout.part // depth])
        self._by_panel = not tiling.buffered and layout.part // depth * tiling.rows <= _MOST_BROADCASTS
        order = (panel, q, self._row) if self._by_panel else (q, self._row, panel)
        sch.reorder(self._step, self._part, *order, self._column, *lane_depth)

        # Weights are decoded once for all the tiles down a strip, or just before each use.
        where = site.strip if tiling.buffered else panel if self._by_panel else self._part
        decode_part, decode_panel, self._decoding = site.decode_at(where)
        self._producers, self._turning = [(decode_part, self._part)], None
        self._unrolled = site.row, site.panel, self._row, panel, q, decode_panel
        if layout.transposed:
            # Turning a long step takes half of the registers, so a large tile has it done beforehand.
            large = tiling.buffered or tiling.rows * tiling.panels > site.cpu.registers // 2
            beforehand = layout.format.bits > 4 and large
            turn_step, self._turning = site.turn_at(site.strip if tiling.buffered or beforehand else self._step)
            self._producers += [(turn_step, self._step)] * (not beforehand)

    def tensorize(self, task: Loop, line_stride: int) -> Inner:
        site, dot = self._site, self._dot
        sch, var, layout = site.stages.sch, site.stages.var, site.definition.matmul.b
        for loop in self._unrolled:
            sch.unroll(loop)
        if dot.arithmetic is WIDE:
            sch.vectorize(self._column)
        zeroing = sch.get_loops(sch.decompose_reduction(site.stages.blocks["dot"], self._step))
        if dot.arithmetic is not WIDE:
            sch.vectorize(zeroing[-1])
            sch.tensorize(self._column, dot_intrinsic(dot))
        site.tensorize_weights(self._turning, self._decoding, line_stride, site.tiling.panels)
        if dot.wrappers:
            sch.annotate(task, "pragma_import_llvm", dot.wrappers)
        return Inner(
            blocks=[var(site.block)],
            step=var(self._step),
            part=var(self._part),
            depths=(layout.step, layout.part),
            rows=[var(zeroing[-2 if self._by_panel else -3]), var(self._row), var(site.row)],
            producers=[(var(producer), var(consumer)) for producer, consumer in self._producers if site.tiling.buffered],
        )


class InTiles:
    """A block's sums are in tile registers. Those of a chunk are stored, and then scaled a row at a time."""

    def __init__(self, site: Site, dot: TileDot) -> None:
        self._site, self._dot = site, dot
        stages, sch, layout = site.stages, site.stages.sch, site.definition.matmul.b
        sch.reorder(site.row, site.panel, site.block)
        sch.set_scope(stages.blocks["dot"], 0, "local")
        stages.blocks["stored"] = sch.cache_write(stages.blocks["dot"], 0, "local")
        self._block, *self._storing = stages.place("stored", site.tile, 3)
        row, column, self._step, piece, *_ = stages.place("dot", self._block, 6)
        self._multiplying = row, column
        sch.reorder(self._step, *((piece, row, column) if dot.arithmetic.pieces == 1 else (row, column, piece)))

        # Tile registers are loaded from memory, so decoded weights always go there.
        part, panel, self._decoding = site.decode_at(site.strip)
        per_step = [None, dot.arithmetic.reach // layout.step, layout.step // layout.part]
        self._decode_step, _, part = sch.split(part, per_step)
        sch.reorder(panel, part)
        self._turning = site.turn_at(panel)[1] if layout.transposed else None
        self._unrolled = site.panel, site.block, panel

    def tensorize(self, task: Loop, line_stride: int) -> Inner:
        site, reach = self._site, self._dot.arithmetic.reach
        sch, var = site.stages.sch, site.stages.var
        for loop in self._unrolled:
            sch.unroll(loop)
        intrinsics = amx.Intrinsics(self._dot, site.tiling.rows, site.tiling.panels)
        zeroing = sch.get_loops(sch.decompose_reduction(site.stages.blocks["dot"], self._step))
        first = int(site.tiling.rows == 1)  # an intrinsic has no loop over a single row
        sch.tensorize(zeroing[first - 2], intrinsics.zero())
        sch.tensorize(self._multiplying[first], intrinsics.step())
        sch.tensorize(self._storing[first], intrinsics.store())
        site.tensorize_weights(self._turning, self._decoding, line_stride, 1)
        return Inner(
            blocks=[var(self._block), var(site.block)],
            step=var(self._step),
            part=var(self._step),
            depths=(reach, reach),
            rows=[var(site.row)],
            producers=[(var(self._decode_step), var(self._step))],
        )


def place_products(site: Site, dot: Dot | TileDot) -> InVectors | InTiles:
    return InTiles(site, dot) if isinstance(dot, TileDot) else InVectors(site, dot)
