"""A TVM schedule, with its stages by name."""

from typing import Any

from tvm import s_tir

from ..ir.layout import PANEL
from .scheduled import Var

Block = Any
Loop = Any


class Stages:
    def __init__(self, func: Any) -> None:
        self.sch = s_tir.Schedule(func)
        children = self.sch.get_child_blocks(self.sch.get_sblock("root"))
        self.blocks: dict[str, Block] = {str(self.sch.get(block).name_hint): block for block in children}

    def var(self, loop: Loop) -> Var:
        return self.sch.get(loop).loop_var

    def place(self, name: str, loop: Loop, axes: int, scope: str = "local") -> list[Loop]:
        """Computes a stage within `loop` into a buffer of just that size, and gives its own loops."""
        self.sch.set_scope(self.blocks[name], 0, scope)
        self.sch.compute_at(self.blocks[name], loop, preserve_unit_loops=True)
        return list(self.sch.get_loops(self.blocks[name])[-axes:])

    def vectorize(self, loop: Loop, lanes: int = PANEL) -> Loop:
        outer, inner = self.sch.split(loop, [None, lanes])
        self.sch.vectorize(inner)
        return outer
