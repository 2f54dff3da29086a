"""Adds up the parts of k within a cluster of blocks, in order, through their shared memory."""

from tvm import tirx

from ...formats.table import cdiv
from ...ir.decode import Expr
from ...targets.cuda.instructions import WARP, address, do
from ...targets.declaration import Stmt
from .statements import only_if
from .task import Task

_FOUR = 16
"""Bytes in four sums, which travel together."""


class SplitKReduction:
    """Each block sends a warp's totals to one block, where the same warp adds them up. This block is number `rank`."""

    def __init__(self, task: Task, barrier: int, rank: Expr, warp: Expr) -> None:
        self._task, self._plan, self._barrier, self._rank, self._warp = task, task.plan, barrier, rank, warp
        self._warp_bytes = task.plan.totals // 4 * WARP * _FOUR

    def initialize(self) -> Stmt:
        parts = self._plan.parts
        arriving = cdiv(self._plan.tiling.warps - self._rank, parts) * parts * self._warp_bytes
        return tirx.SeqStmt(
            [do("fmm_barrier_init", self._barrier, 1), do("fmm_barrier_expect", self._barrier, arriving)]
        )

    def _place(self, part: Expr, four: int) -> Expr:
        sender = self._warp // self._plan.parts * self._plan.parts + part
        return self._plan.first_stage + sender * self._warp_bytes + (four * WARP + self._task.lane) * _FOUR

    def followed_by(self, results: Stmt) -> Stmt:
        """The sums land on the stages, so the cluster first synchronises: every warp has then read its last."""
        plan, total, owner = self._plan, self._task.total, self._warp % self._plan.parts
        sends, sums, terms = [], [], self._task.memory.allocate("terms", 4, "float32")
        for four in range(plan.totals // 4):
            sends.append(do("fmm_send", owner, self._place(self._rank, four), address(total, 4 * four), self._barrier))
            for part in range(plan.parts):
                sums.append(do("fmm_read<uint4>", address(terms, 0), self._place(part, four)))
                for number, at in enumerate(range(4 * four, 4 * four + 4)):
                    sums.append(tirx.BufferStore(total, total[at] + terms[number] if part else terms[number], [at]))
        adding = only_if(owner == self._rank, do("fmm_barrier_wait", self._barrier, 0), *sums, results)
        return tirx.SeqStmt([do("fmm_cluster_sync"), *sends, adding])
