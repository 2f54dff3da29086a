"""The inside of a register tile: how a block's products are summed, and where the weights are decoded for them."""

from ..ir.definition import Definition
from ..ir.layout import PANEL
from ..ir.matmul import WIDE
from ..targets.cpu import Cpu, Dot
from ..targets.intrinsics import dot_intrinsic
from ..targets.matrix import MatrixDot, matrix_intrinsics
from .settings import Tiling
from .stages import Loop, Stages

_OTHER_REGISTERS = 12
"""Going panel by panel keeps a part's values of A in registers, beside this many."""


class ByVectors:
    """Each instruction takes one row and one panel. The loops over a block's k are `step`, and within it `part`."""

    def __init__(self, stages: Stages, block: Loop, definition: Definition, cpu: Cpu, dot: Dot, tiling: Tiling) -> None:
        self._stages, self._dot = stages, dot
        sch, layout, depth = stages.sch, definition.matmul.b, dot.arithmetic.depth
        self._row, j, q, *lane_depth = stages.place("dot", block, 3 + (depth > 1))
        panel, self._column = sch.split(j, [None, PANEL * dot.arithmetic.ways])
        # Transposing a long step takes 16 registers, so a large tile has it done beforehand, and goes a part at a time.
        large = tiling.buffered or tiling.rows * tiling.panels > cpu.registers // 2
        self.transposes_first = cpu.registers <= 16 or (layout.format.bits > 4 and large)
        self.parts, self.part_depth = 1 if self.transposes_first else layout.step // layout.part, layout.part
        self.step, self.part, q = sch.split(q, [None, self.parts, layout.part // depth])
        self._by_panel = not tiling.buffered and (
            tiling.rows == 1 or layout.part // depth * tiling.rows <= cpu.registers - _OTHER_REGISTERS
        )
        order = (panel, q, self._row) if self._by_panel else (q, self._row, panel)
        sch.reorder(self.step, self.part, *order, self._column, *lane_depth)
        self.decode_within, self.unrolled = panel if self._by_panel else self.part, [self._row, panel, q]

    def tensorize(self) -> list[Loop]:
        """It gives the loops over the tile's rows that remain."""
        sch, is_wide = self._stages.sch, self._dot.arithmetic is WIDE
        if is_wide:
            sch.vectorize(self._column)
        zeroing = sch.get_loops(sch.decompose_reduction(self._stages.blocks["dot"], self.step))
        if not is_wide:
            sch.vectorize(zeroing[-1])
            sch.tensorize(self._column, dot_intrinsic(self._dot))
        return [zeroing[-2 if self._by_panel else -3], self._row]


class ByMatrices:
    """One intrinsic takes a whole register tile through a step. After the block, another puts the sums in order."""

    parts, transposes_first = 1, True

    def __init__(self, stages: Stages, block: Loop, dot: MatrixDot, tiling: Tiling) -> None:
        self._stages, self._intrinsics = stages, matrix_intrinsics(dot, tiling.rows, tiling.panels)
        sch, blocks, self._skipped = stages.sch, stages.blocks, int(tiling.rows == 1)
        sch.set_scope(blocks["dot"], 0, "local")
        blocks["held"], blocks["dot"] = blocks["dot"], sch.cache_write(blocks["dot"], 0, "local")
        self._storing = stages.place("dot", block, 2)
        *self._multiplying, q, e = stages.place("held", block, 4)
        self.step, self.part, q = sch.split(q, [None, 1, dot.arithmetic.reach // dot.arithmetic.depth])
        sch.reorder(self.step, self.part, *self._multiplying, q, e)
        self.part_depth, self.decode_within, self.unrolled = dot.arithmetic.reach, self.part, list[Loop]()

    def tensorize(self) -> list[Loop]:
        """An intrinsic has no loop over a single row."""
        stages, sch, (zero, step, store) = self._stages, self._stages.sch, self._intrinsics
        zeroing = sch.get_loops(sch.decompose_reduction(stages.blocks["held"], self.step))[-2:]
        sch.tensorize(zeroing[self._skipped], zero)
        sch.tensorize(self._multiplying[self._skipped], step)
        stages.tensorize("dot", self._storing[self._skipped], store)
        return []
