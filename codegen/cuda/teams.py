"""Adds up, in order, the totals of a block's teams, which have taken its chunks in turn."""

from tvm import tirx

from ...ir.decode import Expr
from ...targets.cuda.instructions import do
from ...targets.declaration import Stmt
from .statements import only_if, sequence
from .task import Task
from .totals import SharedTotals


class Teams:
    """The block's warp number `warp` is number `member` of team number `own`."""

    def __init__(self, task: Task, warp: Expr) -> None:
        self._task, self._count, self._warps = task, task.plan.tiling.teams, task.plan.tiling.warps
        self.own, self.member = (warp // self._warps, warp % self._warps) if self._count > 1 else (tirx.const(0), warp)

    def meetings(self) -> Stmt:
        """What the warps that only copy do during `summed`."""
        return sequence([do("__syncthreads")] * 2 * (self._count > 1))

    def summed(self) -> Stmt:
        """Into the first team's totals. The others' land on the stages, once every warp has read its last."""
        if self._count == 1:
            return sequence([])
        totals = SharedTotals(self._task)
        written = totals.written((self.own - 1) * self._warps + self.member)
        added = (totals.added(team * self._warps + self.member) for team in range(self._count - 1))
        return tirx.SeqStmt(
            [do("__syncthreads"), only_if(self.own > 0, written), do("__syncthreads"), only_if(self.own == 0, *added)]
        )
