"""Shares tiles and parts of k among blocks. A cluster adds up its parts, in order, through its shared memory."""

from collections.abc import Sequence

from tvm import tirx

from ...ir.decode import Expr
from ...ir.tensors import index
from ...schedules.cuda.estimate import Launch
from ...schedules.sharing import divided_up
from ...targets.cuda.instructions import do, number
from ...targets.declaration import Stmt
from .statements import only_if, sequence
from .task import Task
from .teams import Teams
from .totals import SharedTotals

_SPLIT_SIZES = "parts", "whole", "cluster", "inverse"


def _inverse(parts: Expr) -> Expr:
    """A product with it divides any number below 2^29, in far fewer instructions before the first copy can start."""
    return divided_up(index(1 << 32), index(0) + parts)


def split_arguments(launch: Launch) -> dict[str, Expr]:
    """For the parameters that say how a launch splits k."""
    return dict(zip(_SPLIT_SIZES, (launch.parts, launch.whole, launch.cluster, _inverse(launch.parts)), strict=True))


class SplitK:
    """Blocks take the whole tiles first, and then each cluster takes one tile. `sizes` are the kernel's parameters."""

    def __init__(self, task: Task, barrier: Expr, block: Expr, teams: Teams) -> None:
        self._task, self._plan, self._barrier, self._block, self._teams = task, task.plan, barrier, block, teams
        self.sizes = [tirx.Var(name, "int64") for name in _SPLIT_SIZES if task.plan.splits_at_launch]
        fixed: Sequence[Expr] = task.plan.parts, 0, task.plan.parts * task.plan.tiling.multicast
        self._parts, self._whole, self._cluster = [size.astype("int32") for size in self.sizes[:-1]] or fixed
        self._may_split, self._totals = max(task.plan.possible_parts) > 1, SharedTotals(task)

    def start(self) -> list[Stmt]:
        """A block's tasks are all whole tiles, or it has only one."""
        task = self._task
        parts = tirx.Select(self._block < self._whole, 1, self._parts) if self.sizes else tirx.const(self._parts)
        first, end = (self._by_parts(part * self._plan.chunks) for part in (task.part, task.part + 1))
        values = {task.parts: parts, task.part: self._left_by_parts(self._block - self._whole), task.first_chunk: first}
        values |= {task.chunks: end - task.first_chunk, task.rank: tirx.truncmod(self._block, self._cluster)}
        return [tirx.Bind(*item) for item in values.items()]

    def _by_parts(self, number: Expr) -> Expr:
        if not self.sizes:
            return tirx.truncdiv(number, self._task.parts)
        return tirx.Select(
            self._task.parts == 1, number, (number.astype("int64") * self.sizes[-1] >> 32).astype("int32")
        )

    def _left_by_parts(self, number: Expr) -> Expr:
        return number - self._by_parts(number) * self._task.parts

    def on_first_task(self, body: Stmt) -> Stmt:
        return self._on_task(self._block, body)

    def on_each_task(self, body: Stmt) -> Stmt:
        """Blocks stay for more tasks, so that one's copies overlap another's results, but not if any tile is cut."""
        if not self._plan.persistent:
            return self.on_first_task(body)
        tiles = self._task.count.astype("int32") * self._plan.tiling.multicast
        end, position = self._whole + (tiles - self._whole) * self._parts, self._task.memory.allocate("at", 1, "int32")
        step = tirx.BufferStore(position, position[0] + number("fmm_blocks"), [0])
        loop = tirx.While(position[0] < end, tirx.SeqStmt([self._on_task(position[0], body), step]))
        return tirx.SeqStmt([tirx.BufferStore(position, self._block, [0]), loop])

    def _on_task(self, position: Expr, body: Stmt) -> Stmt:
        task, peers, tile = self._task, self._plan.tiling.multicast, tirx.Var("tile", "int32")
        found = tirx.Bind(tile, self._whole + self._by_parts(position - self._whole))
        return tirx.SeqStmt([found, *task.bind({task.nest.peer: tile % peers}), task.numbered(tile // peers, body)])

    def initialize(self) -> list[Stmt]:
        task = self._task
        owned = self._by_parts(self._plan.tiling.warps - task.part + task.parts - 1)
        arriving = owned * task.parts * self._totals.slot_bytes
        barrier = [do("fmm_barrier_init", self._barrier, 1), do("fmm_barrier_expect", self._barrier, arriving)]
        return [only_if(task.parts > 1, *barrier)] * self._may_split

    def meeting(self) -> Stmt:
        """The sums land on the stages, so the cluster first synchronises: every warp has then read its last."""
        return sequence([only_if(self._task.parts > 1, do("fmm_cluster_sync"))] * self._may_split)

    def followed_by(self, results: Stmt) -> Stmt:
        """Each block sends a warp's totals to one block, where the same warp adds them up."""
        task, warp, leads = self._task, self._teams.member, self._teams.own == 0
        if not self._may_split:
            return only_if(leads, results)
        owner, part = self._left_by_parts(warp), tirx.Var("sender", "int32")
        sent = self._totals.sent(owner, warp - owner + task.part, self._barrier)
        zeros = (tirx.BufferStore(task.total, tirx.const(0, "float32"), [at]) for at in range(self._plan.totals))
        adding = tirx.For(part, 0, task.parts, tirx.ForKind.SERIAL, self._totals.added(warp - owner + part))
        received = only_if(owner == task.part, do("fmm_barrier_wait", self._barrier, 0), *zeros, adding)
        finished = only_if(task.parts > 1, sent, received), only_if(owner == task.part, results)
        return tirx.SeqStmt([self.meeting(), only_if(leads, *finished)])
