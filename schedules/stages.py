"""A TVM schedule, with its stages by name."""

from collections.abc import Callable, Iterable
from typing import Any

from tvm import s_tir, tirx

from ..ir.layout import PANEL
from ..ir.tensors import PrimFunc
from ..targets.declaration import Buffer
from ..targets.intrinsics import across_lanes_intrinsic
from .scheduled import STAGE, Var

Block = Any
Loop = Any


class Stages:
    def __init__(self, func: Any) -> None:
        self.sch = s_tir.Schedule(func)
        children = self.sch.get_child_blocks(self.sch.get_sblock("root"))
        self.blocks: dict[str, Block] = {str(self.sch.get(block).name_hint): block for block in children}

    def var(self, loop: Loop) -> Var:
        return self.sch.get(loop).loop_var

    def buffer(self, block: Block) -> Buffer:
        """The one that it writes. Changing a stage's scope replaces that, so ask afterwards."""
        return self.sch.get(block).writes[0].source

    def tensorize(self, name: str, loop: Loop, intrinsic: str) -> None:
        self.blocks[name] = self.sch.blockize(loop)
        self.sch.tensorize(self.blocks[name], intrinsic)

    def tensorize_across_lanes(self, name: str) -> None:
        """For a stage whose last loop adds a vector's floats, or compares its integers."""
        lane, result = self.sch.get_loops(self.blocks[name])[-1], self.buffer(self.blocks[name])
        self.sch.decompose_reduction(self.blocks[name], lane)
        lanes = int(self.sch.get(lane).extent)
        self.sch.tensorize(lane, across_lanes_intrinsic(str(result.dtype), lanes, result.scope()))

    def after(self, consumer: Block, producer: Block, loop: Loop, tile: Callable[[Loop, Loop], Loop]) -> None:
        """Computes the matrix `consumer` within one of `producer`'s loops, which may replace all of those.

        TVM cannot work out the tile of a block that reads two planes of a buffer, so there `tile` must cut it alike.
        """
        reads = [read for read in self.sch.get(consumer).reads if read.source.same_as(self.buffer(producer))]
        if all(isinstance(along.min, tirx.Var) for read in reads for along in read.region):
            self.sch.reverse_compute_at(consumer, loop, preserve_unit_loops=True)
        else:
            self.sch.merge(loop, tile(*self.sch.get_loops(consumer)))

    def merge(self, loops: list[Loop]) -> Loop:
        return self.sch.merge(*loops) if len(loops) > 1 else loops[0]

    def annotated(self, names: Iterable[str]) -> PrimFunc:
        """The scheduled function, in which passes can find the buffers of these stages."""
        for name in names:
            self.sch.annotate(self.blocks[name], STAGE, name)
        return self.sch.mod["main"]

    def place(self, name: str, loop: Loop, axes: int, scope: str = "local") -> list[Loop]:
        """Computes a stage within `loop` into a buffer of just that size, and gives its own loops."""
        self.sch.set_scope(self.blocks[name], 0, scope)
        self.sch.compute_at(self.blocks[name], loop, preserve_unit_loops=True)
        return list(self.sch.get_loops(self.blocks[name])[-axes:])

    def vectorize(self, loop: Loop, lanes: int = PANEL) -> Loop:
        outer, inner = self.sch.split(loop, [None, lanes])
        self.sch.vectorize(inner)
        return outer
