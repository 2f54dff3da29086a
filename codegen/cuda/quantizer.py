"""A quantiser's kernels on a GPU, and the host's part that launches them."""

from functools import partial, reduce

from tvm import tirx

from ...formats.table import cdiv
from ...ir.decode import Expr
from ...ir.quantizer import Quantization
from ...ir.tensors import PrimFunc
from ...schedules.cuda.quantizer import RUN, GpuQuantizer, schedule_quantizer
from ...targets.cuda import Gpu
from ...targets.cuda.instructions import WARP, Multiply, do, number, word
from ...targets.declaration import Buffer, Stmt
from ..quantizer import parameters_of
from ..rewriting import collect, map_loops, rebuilt, substitute
from ..routines import Routine, Routines
from .driver import launch
from .lower import ELEMENTWISE_THREADS, Kernel, Threads
from .memory import Memory, accesses
from .statements import as_threads, find_loop, only_if, plain_loops

_UNROLLED = 4
"""The most runs that a thread loads at once."""


class GpuQuantizerDriver:
    instructions: tuple[Multiply, ...] = ()

    def __init__(self, quantization: Quantization, gpu: Gpu) -> None:
        self._quantizer, self.kernels = GpuQuantizer(quantization, gpu), dict[str, Kernel]()
        self.stages = self._quantizer.functions

    def workspace_size(self, rows: Expr) -> Expr:
        return rows * self._quantizer.quantization.workspace_per_row

    def add_routines(self, routines: Routines) -> Routine:
        given, launches = parameters_of(self._quantizer.quantization, "launcher"), []
        arguments = {"extents": given["workspace"]} | given
        self.kernels = {f"find_{name}": self._kernel(func) for name, func in self.stages().items()}
        for place, kernel in enumerate(self.kernels.values()):
            launches += launch(place, kernel, substitute(kernel.blocks, self._quantizer.rows, given["rows"]), arguments)
        return routines.add("quantizer", list(given.values()), tirx.SeqStmt(launches))

    def _kernel(self, func: PrimFunc) -> Kernel:
        quantizer, nest = self._quantizer, schedule_quantizer(self._quantizer, func)
        body, alone = find_loop(plain_loops(nest.func), nest.items[0]), quantizer.lanes == 1
        inner = collect(body.body, tirx.For)
        short = [loop.loop_var for loop in inner if isinstance(loop.extent, tirx.IntImm) and loop.extent <= _UNROLLED]
        unrolled = [*short, *(run for run, _ in nest.runs)]
        body = map_loops(body, unrolled, lambda loop: rebuilt(loop, kind=tirx.ForKind.UNROLLED))
        memory, threads = Memory(body), Threads([quantizer.rows], ELEMENTWISE_THREADS if alone else quantizer.lanes)
        if nest.nearest is not None:
            memory.in_registers(nest.nearest, RUN, lambda i, depth: depth % RUN)
        body, warps = memory.with_wide_runs(body, nest.runs, quantizer.rows), quantizer.lanes // WARP
        for place, (lanes, *buffers) in enumerate(nest.reductions if warps else ()):
            body = map_loops(
                body, [lanes], partial(_across_threads, threads, memory.shared() + 4 * warps * place, *buffers)
            )
        block, thread = threads.block.astype("int64"), threads.thread.astype("int64")
        item, lane = (block * threads.count + thread, 0 * thread) if alone else (block, thread)
        program = as_threads(body, {nest.items[0]: item} | dict.fromkeys(nest.lanes, lane))
        func = threads.function(memory, only_if(item < body.extent, program))
        blocks = cdiv(body.extent, threads.count) if alone else body.extent
        return Kernel(func, blocks, threads.count, 4 * warps * len(nest.reductions))


def _across_threads(threads: Threads, start: Expr, values: Buffer, largest: Buffer, loop: Stmt) -> Stmt:
    """In place of `loop`. Each warp leaves its greatest in shared memory from `start` on, where all read them."""
    (own, *_), (result, *_) = (accesses(substitute(loop.body, loop.loop_var, loop.min), b) for b in (values, largest))
    warps, in_warp = range(threads.count // WARP), tirx.Var("in_warp", "int32")
    found = reduce(tirx.max, (word("fmm_load<int32_t>", start + 4 * warp).astype("int32") for warp in warps))
    return tirx.SeqStmt(
        [
            tirx.Bind(in_warp, number("fmm_warp_max", own.astype("int32"))),
            only_if(threads.thread % WARP == 0, do("fmm_store<int32_t>", start + threads.thread // WARP * 4, in_warp)),
            do("__syncthreads"),
            tirx.BufferStore(largest, found.astype(str(largest.dtype)), result.indices),
        ]
    )
