"""From scheduled functions to kernels: the program of one thread."""

from dataclasses import dataclass
from functools import reduce

import tvm_ffi
from tvm import tirx

from ...formats.table import cdiv
from ...ir.decode import Expr
from ...ir.definition import PrimFunc, index
from ...schedules.cuda.nests import Nest, schedule_multiply, schedule_prepare, task_order
from ...schedules.cuda.tiling import Plan
from ...targets.cuda.instructions import WARP
from ...targets.cuda.intrinsics import DECODE, MULTIPLY, Expansion
from ...targets.declaration import Stmt
from ..rewriting import map_loops, rebuilt, substitute
from .memory import Memory, accesses
from .pipeline import Pipeline
from .second_look import with_second_look
from .statements import as_threads, find_loop, only_if, plain_loops, sequence

PARTIAL_SUMS = "total_rf"
"""What TVM calls the array between the two kernels of a split k."""
_ELEMENTWISE_THREADS = 256


@dataclass(frozen=True)
class Kernel:
    func: PrimFunc
    blocks: Expr
    """In terms of the function's own `rows`."""
    threads: int
    shared_bytes: int = 0


class _Threads:
    def __init__(self, plan: Plan, count: int) -> None:
        self._sizes = plan.definition.sizes
        self.count, self.block, self.thread = count, tirx.Var("block", "int32"), tirx.Var("thread", "int32")

    def kernel(self, memory: Memory, body: Stmt, blocks: Expr, shared_bytes: int = 0) -> Kernel:
        body = memory.placed(body)
        body = tirx.SeqStmt([*memory.declarations, body])
        for variable, tag, extent in ((self.thread, "threadIdx.x", self.count), (self.block, "blockIdx.x", 2**31 - 1)):
            axis = tirx.IterVar((0, extent), variable, tirx.IterVar.ThreadIndex, tag)
            body = tirx.AttrStmt(axis, "thread_extent", extent, body)
        return Kernel(tirx.PrimFunc([*self._sizes, *memory.pointers.values()], body), blocks, self.count, shared_bytes)


def _elementwise(plan: Plan, memory: Memory, loops: list[Stmt]) -> Kernel:
    threads = _Threads(plan, _ELEMENTWISE_THREADS)
    item = threads.block.astype("int64") * threads.count + threads.thread.astype("int64")
    body = [only_if(item < loop.extent, as_threads(loop, {loop.loop_var: item})) for loop in loops]
    return threads.kernel(
        memory, sequence(body), cdiv(reduce(tirx.max, [loop.extent for loop in loops]), threads.count)
    )


def _prepare(plan: Plan) -> dict[str, Kernel]:
    scheduled = schedule_prepare(plan)
    if not scheduled.items:
        return {}
    body = plain_loops(scheduled.func)
    memory, size, rows = Memory(body), plan.multiply.operand_bytes, plan.rows
    memory.in_registers("lane_sum_local", 16, "float32", lambda i, b, lane: lane)
    if rows.in_cores:
        (width,), _ = plan.definition.prepared["a"]
        memory.lay_out(
            "a", lambda i, q: i // rows.rows * rows.rows * width + rows.offset(i % rows.rows, q * size) // size
        )
    for name in ("a",) if plan.matmul.order else ("x", "a"):
        body = map_loops(body, scheduled.runs, lambda loop: memory.widened(loop, name, plan.definition.rows))  # noqa: B023
    return {"prepare": _elementwise(plan, memory, [find_loop(body, item) for item in scheduled.items])}


def _origin(memory: Memory, copy: Stmt) -> list[Expr]:
    """The indices of the first element that the two loops of `copy` write."""
    inner = copy.body
    (store,) = (access for name in ("a_shared", "staged_shared") for access in accesses(inner, name))
    at_start = (substitute(substitute(at, copy.loop_var, index(0)), inner.loop_var, index(0)) for at in store.indices)
    return [memory.simplify(at) for at in at_start]


def _multiply(plan: Plan, nest: Nest, task: Stmt) -> Kernel:
    tile, layout, threads, memory = plan.tile, plan.matmul.b, _Threads(plan, plan.threads), Memory(task)
    lane, chunk = threads.thread % WARP, tirx.Var("chunk", "int32")
    row, depth = _origin(memory, find_loop(task, nest.row_copy))
    line, unit = _origin(memory, find_loop(task, nest.weight_copy))
    column = layout.orient(line, unit * layout.format.per_unit)[1]
    pipeline = Pipeline(plan, memory, threads.thread, row, column, substitute(depth, nest.chunk, index(0)))

    # Each lane keeps its own share of the warp's tiles.
    count, accumulator, across = tile.rows * tile.panels // 2, plan.multiply.arithmetic.accumulator, 2 * tile.panels
    dot = memory.in_registers("dot_local", count, accumulator, lambda b, i, j: tile.register(i, j))
    total = f"{PARTIAL_SUMS if plan.parts > 1 else 'total'}_local"
    memory.in_registers(total, count, "float32", lambda *indices: tile.register(*indices[-2:]))
    for name in ("column_scale_local", "column_offset_local"):
        if accesses(task, name):
            position = lambda b, j: b % plan.blocks * across + tile.own_column(j)  # noqa: E731
            memory.in_registers(name, plan.blocks * across, "float32", position)
    b = memory.allocate("b", plan.steps * tile.panels * 4, "uint32")
    operands = memory.allocate("operands", 4, "uint32")
    expansion = Expansion(plan.weights, plan.rows, plan.steps, lane, dot, b, operands, plan.table)
    body = _expand_intrinsics(plan, memory, expansion, pipeline, chunk, task)

    if plan.tiling.warpgroups:  # a block's first wgmma overwrites its sums
        body = map_loops(body, [nest.zeroed_dot], lambda loop: tirx.Evaluate(0))
    lanes = dict.fromkeys(nest.row_lanes, lane % 4) | dict.fromkeys(nest.column_lanes, lane // 4)
    body = as_threads(body, {variable: value.astype("int64") for variable, value in lanes.items()})
    if plan.definition.blocks % plan.blocks:
        inside = depth + nest.block * plan.definition.block < plan.matmul.k
        body = map_loops(body, [nest.block], lambda loop: rebuilt(loop, body=only_if(inside, loop.body)))
    body = map_loops(body, nest.unrolled, lambda loop: rebuilt(loop, kind=tirx.ForKind.UNROLLED))
    body = (
        map_loops(body, [nest.results], lambda loop: with_second_look(plan, memory, loop)) if plan.parts == 1 else body
    )
    output = PARTIAL_SUMS if plan.parts > 1 else "y"
    body = map_loops(body, nest.runs, lambda loop: memory.widened(loop, output, plan.definition.rows))

    before, chunks, *after = find_loop(body, nest.warp).body.seq
    factors, multiply = (
        sequence([find_loop(chunks, variable) for variable in nest.factors]),
        find_loop(chunks, nest.block),
    )
    parts = (
        substitute(memory.placed(part), nest.chunk, chunk.astype("int64"))
        for part in (before, factors, multiply, sequence(after))
    )
    program = pipeline.run(chunk, *parts)
    numbers = tirx.Bind(nest.task, task_order(plan, threads.block.astype("int64")))
    warp = tirx.Bind(nest.warp, (threads.thread // WARP).astype("int64"))
    return threads.kernel(memory, tirx.SeqStmt([numbers, warp, program]), task.extent, plan.shared_bytes)


def _expand_intrinsics(
    plan: Plan, memory: Memory, expansion: Expansion, pipeline: Pipeline, chunk: Expr, body: Stmt
) -> Stmt:
    # The last block's padding may hold anything, and zero times NaN is NaN.
    masked = not plan.matmul.b.format.finite and plan.matmul.k % plan.definition.block

    def within(position: Expr, extent: int) -> Expr:
        return memory.simplify(position % extent).astype("int32")

    def expand(statement: Stmt) -> Stmt:
        name, *operands = getattr(statement.value, "args", [None])
        if getattr(name, "value", None) == DECODE:
            depth, column = operands[0].indices
            left = (plan.matmul.k - depth).astype("int32") if masked else None
            place = within(depth, plan.depth), within(column, plan.tiling.task_columns)
            return expansion.decode(pipeline.weights_at(chunk), *place, left)
        if getattr(name, "value", None) == MULTIPLY:
            row, depth = operands[1].indices
            return expansion.multiply(pipeline.rows_at(chunk), within(row, plan.rows.rows), within(depth, plan.depth))
        return statement

    return tvm_ffi.structural_map(body, (tirx.Evaluate, expand))


def kernels_of(plan: Plan) -> dict[str, Kernel]:
    """By their jobs, in the order that they run."""
    nest = schedule_multiply(plan)
    body = plain_loops(nest.func)
    kernels = _prepare(plan)
    kernels["multiply"] = _multiply(plan, nest, find_loop(body, nest.task))
    for item in nest.items:
        loop = map_loops(find_loop(body, item), nest.unrolled, lambda loop: rebuilt(loop, kind=tirx.ForKind.UNROLLED))
        memory = Memory(loop)
        summing, store = loop.body.seq
        kernels["finish"] = _elementwise(
            plan, memory, [rebuilt(loop, body=tirx.SeqStmt([summing, with_second_look(plan, memory, store)]))]
        )
    return kernels
