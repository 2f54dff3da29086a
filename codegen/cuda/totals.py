"""A warp's totals on their way to another warp, through shared memory."""

from collections.abc import Callable

from tvm import tirx

from ...ir.decode import Expr
from ...targets.cuda.instructions import WARP, address, do, number
from ...targets.declaration import Stmt
from .statements import sequence
from .task import Task

_FOUR = 16
"""Bytes in four sums, which travel together."""


class SharedTotals:
    """Each `slot` holds one warp's. The slots lie where the stages were."""

    def __init__(self, task: Task) -> None:
        self._task, self._fours = task, range(task.plan.totals // 4)
        self.slot_bytes = len(self._fours) * WARP * _FOUR

    def _place(self, slot: Expr, four: int) -> Expr:
        return self._task.stage(0) + slot * self.slot_bytes + (four * WARP + self._task.lane) * _FOUR

    def _each(self, slot: Expr, move: Callable[[Expr, Expr], Stmt]) -> Stmt:
        return sequence([move(self._place(slot, at), address(self._task.total, 4 * at)) for at in self._fours])

    def written(self, slot: Expr) -> Stmt:
        return self._each(slot, lambda to, four: do("fmm_copy_now<uint4>", to, four))

    def sent(self, block: Expr, slot: Expr, barrier: Expr) -> Stmt:
        """To a block of the cluster, whose `barrier` counts the bytes."""
        start, there = self._task.stage(0), tirx.Var("there", "int32")
        sending = self._each(slot, lambda to, four: do("fmm_send", to - start + there, four, barrier - start + there))
        return tirx.SeqStmt([tirx.Bind(there, number("fmm_address_in", block, start)), sending])

    def added(self, slot: Expr) -> Stmt:
        """To the warp's own."""
        total, terms, sums = self._task.total, self._task.memory.allocate("terms", 4, "float32"), []
        for four in self._fours:
            sums.append(do("fmm_read<uint4>", address(terms, 0), self._place(slot, four)))
            sums += [tirx.BufferStore(total, total[at] + terms[at % 4], [at]) for at in range(4 * four, 4 * four + 4)]
        return tirx.SeqStmt(sums)
