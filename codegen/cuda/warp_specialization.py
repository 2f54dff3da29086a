"""The program of a block on Hopper: one warpgroup copies chunks into a ring of stages, and the others multiply them."""

from tvm import tirx

from ...ir.decode import Expr
from ...targets.cuda.instructions import WARP, do, elected, number
from ...targets.declaration import Stmt
from .cluster import SplitK
from .consumer import Consumer
from .producer import Producer
from .ring import Ring
from .statements import Workers, only_if, sequence
from .task import Task
from .teams import Teams


class WarpSpecialization:
    def __init__(self, task: Task, block: Expr, thread: Expr) -> None:
        self._task, self._plan, self._block, self._thread = task, task.plan, block, thread
        self._warp, self._ring = tirx.Var("warp", "int32"), Ring(task)
        self._teams = Teams(task, self._warp)
        self._split = SplitK(task, self._ring.spare_barrier, block, self._teams)
        self.sizes = self._split.sizes

    def program(self) -> Stmt:
        task, plan, tiling, ring, split = self._task, self._plan, self._plan.tiling, self._ring, self._split
        teams, consumers = self._teams, tiling.all_warps
        producer, consumer = Producer(task, ring, self._warp - consumers), Consumer(task, ring, teams.own)
        # No block may start, or leave, while its peer can still miss it or reach into it.
        with_peer = [only_if(task.peers > 1, do("fmm_cluster_sync"))] * (tiling.multicast > 1)
        producing = [
            do("fmm_wait_for_earlier_kernels"),
            producer.start(),
            split.on_each_task(
                tirx.SeqStmt([task.for_each_half(producer.chunks()), teams.meetings(), split.meeting()])
            ),
            *with_peer,
        ]
        consuming = [
            do("fmm_wait_for_earlier_kernels"),
            *task.bind({task.nest.warp: teams.member}),
            consumer.start(),
            split.on_each_task(
                tirx.SeqStmt([task.for_each_half(consumer.totals()), teams.summed(), split.followed_by(task.results())])
            ),
            *with_peer,
        ]
        if not task.experts:  # their counts may not have been written yet
            producing.insert(0, split.on_first_task(producer.prefetch()))
        multiplying, copying = plan.registers
        if multiplying > copying:
            producing.insert(0, do(f"fmm_keep_registers<{copying}>"))
            consuming.insert(0, do(f"fmm_take_registers<{multiplying}>"))
        barriers = [ring.initialize(producer.arrivals, Workers(self._warp, plan.threads // WARP))]
        barriers += [only_if(self._warp == consumers, *split.initialize()), do("fmm_barrier_publish")]
        return tirx.SeqStmt(
            [
                tirx.Bind(self._warp, number("fmm_uniform", self._thread // WARP)),
                *split.start(),
                task.table(Workers(self._thread, plan.threads)),
                only_if(elected(), *barriers),
                do("__syncthreads"),
                *with_peer,
                tirx.IfThenElse(self._warp >= consumers, sequence(producing), sequence(consuming)),
            ]
        )
