"""The program of a block on Hopper: one warpgroup copies chunks into a ring of stages, and the others multiply them."""

from tvm import tirx

from ...ir.decode import Expr
from ...targets.cuda.instructions import WARP, do, number
from ...targets.declaration import Stmt
from .cluster import SplitKReduction
from .consumer import Consumer
from .producer import Producer
from .ring import Ring
from .statements import Workers, only_if, sequence
from .task import Task


class WarpSpecialization:
    def __init__(self, task: Task, block: Expr, thread: Expr) -> None:
        self._task, self._plan, self._block, self._thread = task, task.plan, block, thread
        self._warp, self._rank = tirx.Var("warp", "int32"), block % task.plan.cluster

    def program(self) -> Stmt:
        task, plan, tiling, nest = self._task, self._plan, self._plan.tiling, self._task.nest
        ring, zero = Ring(plan), tirx.const(0)
        producer, consumer = Producer(task, ring, self._warp - tiling.warps), Consumer(task, ring)
        initialize = [ring.initialize(producer.arrivals)]
        if plan.parts > 1:
            parts = SplitKReduction(task, ring.spare_barrier, self._rank, self._warp)
            initialize.append(parts.initialize())
            finishing = parts.followed_by(task.results())
        else:
            finishing = task.results()
        # No block of a cluster may leave while another can still reach into it.
        cluster_sync = [do("fmm_cluster_sync")] * (plan.cluster > 1)
        producing = [
            do("fmm_wait_for_earlier_kernels"),
            producer.start(),
            self._each_task(task.for_each_half(producer.chunks())),
            *cluster_sync,
        ]
        consuming = [
            do("fmm_wait_for_earlier_kernels"),
            *task.bind({nest.warp: self._warp}),
            consumer.start(),
            self._each_task(tirx.SeqStmt([task.for_each_half(consumer.totals()), finishing])),
            *cluster_sync * (plan.parts == 1),
        ]
        if not task.experts:  # their counts may not have been written yet
            producing.insert(
                0, only_if(self._first < task.count, self._task.numbered(self._first, producer.prefetch()))
            )
        multiplying, copying = plan.registers
        if multiplying > copying:
            producing.insert(0, do(f"fmm_keep_registers<{copying}>"))
            consuming.insert(0, do(f"fmm_take_registers<{multiplying}>"))
        ranks = (self._rank, zero) if plan.parts > 1 else (zero, self._rank)
        return tirx.SeqStmt(
            [
                tirx.Bind(self._warp, number("fmm_uniform", self._thread // WARP)),
                *task.bind(dict(zip((nest.part, nest.peer), ranks, strict=True))),
                task.table(Workers(self._thread, plan.threads)),
                only_if(self._thread == 0, *initialize, do("fmm_barrier_publish")),
                do("__syncthreads"),
                *cluster_sync * (plan.parts == 1),
                tirx.IfThenElse(self._warp >= tiling.warps, sequence(producing), sequence(consuming)),
            ]
        )

    @property
    def _first(self) -> Expr:
        return self._block // self._plan.cluster

    def _each_task(self, body: Stmt) -> Stmt:
        """Blocks stay for more tasks, so that one's copies overlap another's results. A part of k has only one."""
        if self._plan.parts > 1:
            return self._task.numbered(self._first, body)
        iteration, clusters = tirx.Var("round", "int32"), number("fmm_blocks") // self._plan.cluster
        iterations = tirx.truncdiv(self._task.count.astype("int32") - self._first + clusters - 1, clusters)
        return tirx.For(
            iteration, 0, iterations, tirx.ForKind.SERIAL, self._task.numbered(self._first + iteration * clusters, body)
        )
