"""From scheduled functions to kernels: the program of one thread."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from tvm import tirx

from ...formats.table import cdiv
from ...ir.decode import Expr
from ...ir.finish import SUM_SIZES
from ...ir.matmul import Reduction
from ...ir.tensors import PrimFunc
from ...schedules.cuda.nests import Nest, schedule_multiply, schedule_prepare
from ...schedules.cuda.tiling import Plan
from ...schedules.reduction import schedule_sum_on_gpu
from ...targets.cuda.instructions import do
from ...targets.declaration import Stmt
from ..rewriting import map_loops, rebuilt
from .float64_fallback import with_float64_fallback
from .memory import Memory
from .pipeline import Pipeline
from .statements import as_threads, find_loop, only_if, plain_loops, sequence
from .task import Task
from .warp_specialization import WarpSpecialization

ELEMENTWISE_THREADS = 256


@dataclass(frozen=True)
class Kernel:
    func: PrimFunc
    blocks: Expr
    """In terms of the function's own `rows`, and before a cluster splits k."""
    threads: int
    shared_bytes: int = 0


class Threads:
    def __init__(self, sizes: Sequence[Expr], count: int) -> None:
        self.sizes = sizes
        self.count, self.block, self.thread = count, tirx.Var("block", "int32"), tirx.Var("thread", "int32")

    def function(self, memory: Memory, body: Stmt, resident: int = 1, restrict: bool = True) -> PrimFunc:
        body = memory.placed(body)
        body = tirx.SeqStmt([*memory.declarations, body])
        for variable, tag, extent in ((self.thread, "threadIdx.x", self.count), (self.block, "blockIdx.x", 2**31 - 1)):
            axis = tirx.IterVar((0, extent), variable, tirx.IterVar.ThreadIndex, tag)
            body = tirx.AttrStmt(axis, "thread_extent", extent, body)
        # Without a number of blocks, the assembler would spill registers to fit more in a multiprocessor.
        attributes: dict[str, Any] = {"tirx.launch_bounds_min_blocks_per_sm": resident, "tirx.noalias": restrict}
        return tirx.PrimFunc([*self.sizes, *memory.pointers.values()], body).with_attr(attributes)


def _elementwise(sizes: Sequence[Expr], memory: Memory, loops: list[Stmt], early: bool = False) -> Kernel:
    threads = Threads(sizes, ELEMENTWISE_THREADS)
    item = threads.block.astype("int64") * threads.count + threads.thread.astype("int64")
    body = [do("fmm_wait_for_earlier_kernels")] * early
    body += [only_if(item < loop.extent, as_threads(loop, {loop.loop_var: item})) for loop in loops]
    # A load through a restricted pointer may be moved before the wait.
    func = threads.function(memory, sequence(body), restrict=not early)
    return Kernel(func, cdiv(reduce(tirx.max, [loop.extent for loop in loops]), threads.count), threads.count)


def _prepare(plan: Plan) -> dict[str, Kernel]:
    scheduled = schedule_prepare(plan)
    if not scheduled.items:
        return {}
    body = plain_loops(scheduled.func)
    memory = Memory(body)
    if scheduled.total is not None:
        memory.in_registers(scheduled.total, 16, lambda i, b, lane: lane)
    body = memory.with_wide_runs(body, scheduled.runs, plan.definition.rows)
    loops = [find_loop(body, item) for item in scheduled.items]
    return {"prepare": _elementwise(plan.definition.sizes, memory, loops, plan.tiling.warpgroups)}


def sum_kernel(reduction: Reduction) -> Kernel:
    func, item = schedule_sum_on_gpu(reduction)
    loop = find_loop(plain_loops(func), item)
    return _elementwise(func.params[: len(SUM_SIZES)], Memory(loop), [loop])


def _multiply(plan: Plan, nest: Nest, tasks: Stmt) -> Kernel:
    threads, tiling = Threads(plan.definition.sizes, plan.threads), plan.tiling
    task = Task(plan, nest, tasks, threads.thread)
    block = (WarpSpecialization if tiling.warpgroups else Pipeline)(task, threads.block, threads.thread)
    program = block.program()
    count = task.experts.tasks(plan.definition.rows) if task.experts else tasks.extent
    threads.sizes = [task.experts.all_rows if task.experts else threads.sizes[0], *threads.sizes[1:], *block.sizes]
    func = threads.function(task.memory, program, tiling.resident)
    return Kernel(func, count * tiling.multicast, plan.threads, plan.shared_bytes)


def kernels_of(plan: Plan) -> dict[str, Kernel]:
    """By their jobs, in the order that they run."""
    nest = schedule_multiply(plan)
    body = map_loops(plain_loops(nest.func), nest.unrolled, lambda loop: rebuilt(loop, kind=tirx.ForKind.UNROLLED))
    kernels = _prepare(plan)
    kernels["multiply"] = _multiply(plan, nest, find_loop(body, nest.task))
    for item in nest.items:
        loop = find_loop(body, item)
        memory, (summing, store) = Memory(loop, nest.partial_sums), loop.body.seq
        memory.for_each_half(nest.sum_of_parts, plan.matmul.halves)
        store = with_float64_fallback(plan, memory, store, nest.sum_of_parts)
        loops = [rebuilt(loop, body=tirx.SeqStmt([summing, store]))]
        kernels["finish"] = _elementwise(plan.definition.sizes, memory, loops, plan.tiling.warpgroups)
    return kernels
