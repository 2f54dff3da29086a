"""Shares tiles and parts of k among blocks. A cluster adds up its parts, in order, through its shared memory."""

from collections.abc import Sequence

from tvm import tirx

from ...ir.decode import Expr
from ...schedules.sharing import divided_up
from ...targets.cuda.instructions import WARP, address, do, number
from ...targets.declaration import Stmt
from .statements import only_if, sequence
from .task import Task

SPLIT_SIZES = "parts", "whole", "cluster"
"""The parameters that say how a launch splits k: they are those of an `estimate.Launch`."""
_FOUR = 16
"""Bytes in four sums, which travel together."""


class SplitK:
    """Blocks take the whole tiles first, and then each cluster takes one tile. `sizes` are the kernel's parameters."""

    def __init__(self, task: Task, barrier: Expr, block: Expr, warp: Expr) -> None:
        self._task, self._plan, self._barrier, self._block, self._warp = task, task.plan, barrier, block, warp
        self.sizes = [tirx.Var(name, "int64") for name in SPLIT_SIZES if task.plan.splits_at_launch]
        fixed: Sequence[Expr] = task.plan.parts, 0, task.plan.parts * task.plan.tiling.multicast
        self._parts, self._whole, self._cluster = [size.astype("int32") for size in self.sizes] or fixed
        self._may_split, self._warp_bytes = max(task.plan.possible_parts) > 1, task.plan.totals // 4 * WARP * _FOUR

    def start(self) -> list[Stmt]:
        """A block's tasks are all whole tiles, or it has only one."""
        task = self._task
        parts = tirx.Select(self._block < self._whole, 1, self._parts) if self.sizes else tirx.const(self._parts)
        first, end = (tirx.truncdiv(part * self._plan.chunks, task.parts) for part in (task.part, task.part + 1))
        values = {task.parts: parts, task.part: tirx.truncmod(self._block, task.parts), task.first_chunk: first}
        values |= {task.chunks: end - task.first_chunk, task.rank: tirx.truncmod(self._block, self._cluster)}
        return [tirx.Bind(*item) for item in values.items()]

    def on_first_task(self, body: Stmt) -> Stmt:
        return self._on_task(self._block, body)

    def on_each_task(self, body: Stmt) -> Stmt:
        """Blocks stay for more tasks, so that one's copies overlap another's results, but not if any tile is cut."""
        if 1 not in self._plan.possible_parts:
            return self.on_first_task(body)
        tiles = self._task.count.astype("int32") * self._plan.tiling.multicast
        step, turn = number("fmm_blocks"), tirx.Var("round", "int32")
        turns = tirx.truncdiv(self._whole + (tiles - self._whole) * self._parts - self._block + step - 1, step)
        return tirx.For(turn, 0, turns, tirx.ForKind.SERIAL, self._on_task(self._block + turn * step, body))

    def _on_task(self, position: Expr, body: Stmt) -> Stmt:
        task, peers, tile = self._task, self._plan.tiling.multicast, tirx.Var("tile", "int32")
        found = tirx.Bind(tile, self._whole + tirx.truncdiv(position - self._whole, task.parts))
        return tirx.SeqStmt([found, *task.bind({task.nest.peer: tile % peers}), task.numbered(tile // peers, body)])

    def initialize(self) -> list[Stmt]:
        task = self._task
        arriving = divided_up(self._plan.tiling.warps - task.part, task.parts) * task.parts * self._warp_bytes
        barrier = [do("fmm_barrier_init", self._barrier, 1), do("fmm_barrier_expect", self._barrier, arriving)]
        return [only_if(task.parts > 1, *barrier)] * self._may_split

    def meeting(self) -> Stmt:
        """The sums land on the stages, so the cluster first synchronises: every warp has then read its last."""
        return sequence([only_if(self._task.parts > 1, do("fmm_cluster_sync"))] * self._may_split)

    def followed_by(self, results: Stmt) -> Stmt:
        """Each block sends a warp's totals to one block, where the same warp adds them up."""
        if not self._may_split:
            return results
        task, total, owner = self._task, self._task.total, tirx.truncmod(self._warp, self._task.parts)
        terms, part = task.memory.allocate("terms", 4, "float32"), tirx.Var("sender", "int32")

        def place(sender: Expr, four: int) -> Expr:
            return task.stage(0) + (self._warp - owner + sender) * self._warp_bytes + (four * WARP + task.lane) * _FOUR

        sends, sums = [], []
        for four in range(self._plan.totals // 4):
            sends.append(do("fmm_send", owner, place(task.part, four), address(total, 4 * four), self._barrier))
            sums.append(do("fmm_read<uint4>", address(terms, 0), place(part, four)))
            sums += [tirx.BufferStore(total, total[at] + terms[at % 4], [at]) for at in range(4 * four, 4 * four + 4)]
        zeros = (tirx.BufferStore(total, tirx.const(0, "float32"), [at]) for at in range(self._plan.totals))
        adding = tirx.For(part, 0, task.parts, tirx.ForKind.SERIAL, tirx.SeqStmt(sums))
        received = only_if(owner == task.part, do("fmm_barrier_wait", self._barrier, 0), *zeros, adding)
        return tirx.SeqStmt(
            [self.meeting(), only_if(task.parts > 1, *sends, received), only_if(owner == task.part, results)]
        )
