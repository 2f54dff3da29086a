"""The barriers that hand each stage of shared memory from the warps that fill it to those that read it, and back."""

from tvm import tirx

from ...ir.decode import Expr
from ...targets.cuda.instructions import do
from ...targets.declaration import Stmt
from .statements import Workers, only_if
from .task import Task

_BARRIER_BYTES = 8


class Ring:
    """A `phase` is how often the stages have all been used, modulo 2."""

    def __init__(self, task: Task) -> None:
        self._tiling, self.stages, self._start = task.plan.tiling, task.plan.tiling.stages, task.shared
        self._peers, self._rank = task.peers, task.rank
        self.spare_barrier = self._barrier(2 * self.stages)

    def _barrier(self, number: Expr) -> Expr:
        return self._start + number * _BARRIER_BYTES

    def full(self, stage: Expr) -> Expr:
        return self._barrier(stage)

    def _empty(self, stage: Expr) -> Expr:
        return self._barrier(self.stages + stage)

    def initialize(self, fillers: int, warps: Workers) -> Stmt:
        def both(stage: Expr) -> Stmt:
            counts = (self.full(stage), fillers), (self._empty(stage), self._tiling.warps * self._peers)
            return tirx.SeqStmt([do("fmm_barrier_init", *each) for each in counts])

        return warps.distribute(self.stages, both)

    def wait_until_empty(self, stage: Expr, phase: Expr) -> Stmt:
        """A new barrier counts as having just finished a phase of parity 1, so the first phase does not wait."""
        return tirx.SeqStmt([do("fmm_barrier_wait", self._empty(stage), 1 - phase), do("__syncwarp")])

    def wait_until_full(self, stage: Expr, phase: Expr) -> Stmt:
        return tirx.SeqStmt([do("fmm_barrier_wait", self.full(stage), phase), do("__syncwarp")])

    def release(self, stage: Expr, lane: Expr) -> Stmt:
        """A warp has read it. Every block that multicasts into it must know."""
        empty, may_share = self._empty(stage), self._tiling.multicast > 1
        arrive = do("fmm_barrier_arrive_in", self._rank ^ lane, empty) if may_share else do("fmm_barrier_arrive", empty)
        return tirx.SeqStmt([do("__syncwarp"), only_if(lane < self._peers, arrive)])
