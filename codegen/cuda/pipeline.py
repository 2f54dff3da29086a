"""The program of a block whose threads all copy, with cp.async, and all multiply, with mma.sync."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from ...ir.decode import Expr, size_of
from ...schedules.cuda.tiling import COPY_BYTES, copies_whole
from ...targets.cuda.instructions import C_TYPES, WARP, do
from ...targets.declaration import Stmt
from ..rewriting import map_loops, rebuilt
from .statements import Workers, only_if, sequence
from .task import Task

_SECTOR = 32


class Pipeline:
    """The loop over chunks, with its copies running ahead. Rows past the last are not copied, and are not stored."""

    sizes: Sequence[Expr] = ()

    def __init__(self, task: Task, block: Expr, thread: Expr) -> None:
        self._task, self._plan, self._block, self._thread = task, task.plan, block, thread

    def program(self) -> Stmt:
        """One barrier both publishes a chunk and frees the one before."""
        task, plan, nest = self._task, self._plan, self._task.nest
        workers, ahead = Workers(self._thread, plan.threads), plan.tiling.stages - 1

        def start(number: Expr) -> Stmt:
            copies = (copy(workers, number) for copy in (self._copy_weights, self._copy_rows, self._prefetch_factors))
            return tirx.SeqStmt([only_if(number < task.chunks, *copies), do("fmm_copy_commit")])

        chunk, early = tirx.Var("chunk", "int32"), tirx.Var("early", "int32")
        multiply = task.expanded(task.loop(nest.block), self._stage(chunk))
        multiply = map_loops(multiply, [nest.block], lambda loop: rebuilt(loop, body=task.if_inside(loop.body)))
        arrived = do(f"fmm_copy_wait<{ahead - 1}>"), do("__syncthreads")
        body = tirx.SeqStmt([*map(task.loop, nest.factors.values()), *arrived, start(chunk + ahead), multiply])
        totals = [
            tirx.For(early, 0, ahead, tirx.ForKind.SERIAL, start(early)),
            task.loop(nest.zeroed_total),
            tirx.For(chunk, 0, task.chunks, tirx.ForKind.SERIAL, task.at(body, {nest.chunk: chunk})),
            *[do("__syncthreads")] * (plan.matmul.halves > 1),  # the next half's copies would land on what is in use
        ]
        program = tirx.SeqStmt(
            [
                *task.bind({nest.warp: self._thread // WARP, nest.peer: tirx.const(0)}),
                task.table(workers),
                *task.start,
                task.for_each_half(tirx.SeqStmt(totals)),
                task.results(),
            ]
        )
        return task.numbered(self._block, program)

    def _stage(self, chunk: Expr) -> Expr:
        return self._task.stage(chunk % self._plan.tiling.stages)

    def _copy_rows(self, workers: Workers, chunk: Expr) -> Stmt:
        plan, pieces = self._plan, self._plan.rows.size // COPY_BYTES

        def copy(item: Expr) -> Stmt:
            row, byte = item // pieces, item % pieces * COPY_BYTES
            along = self._task.depth(chunk) * plan.multiply.operand_bytes + byte
            whole = plan.chunks * plan.rows.size <= self._task.row_bytes
            size = COPY_BYTES if whole else tirx.Select(along < self._task.row_bytes, COPY_BYTES, 0)
            source = tirx.handle_add_byte_offset(self._task.rows, (self._task.row + row) * self._task.row_bytes + along)
            copied = do("fmm_copy", self._stage(chunk) + plan.rows.offset(row, byte), source, size)
            return only_if(self._task.row + row < plan.definition.rows, copied)

        return workers.distribute(plan.rows.rows * pieces, copy)

    def _copy_weights(self, workers: Workers, chunk: Expr) -> Stmt:
        weights, matmul = self._plan.weights, self._plan.matmul
        size = COPY_BYTES if copies_whole(matmul) else size_of(matmul.b.format.storage)
        pieces, (first_run, first_byte) = weights.run_bytes // size, self._task.first_weights(chunk)

        def copy(item: Expr) -> Stmt:
            run, byte = item // pieces, item % pieces * size
            into, source = (
                self._stage(chunk) + self._plan.rows.bytes + run * weights.pitch + byte,
                self._task.stored(first_run + run, first_byte + byte),
            )
            copied = (
                do("fmm_copy", into, source, size)
                if size == COPY_BYTES
                else do(f"fmm_copy_now<{C_TYPES[size]}>", into, source)
            )
            inside = [first_run + run < self._task.runs] * bool(self._task.runs % (matmul.halves * weights.runs))
            inside += [first_byte + byte < self._task.spacing] * bool(
                self._task.spacing % (matmul.halves * weights.run_bytes)
            )
            return only_if(tirx.all(*inside), copied) if inside else copied

        return workers.distribute(weights.runs * pieces, copy)

    def _prefetch_factors(self, workers: Workers, chunk: Expr) -> Stmt:
        """Their rows need not be aligned, so they are read from the cache instead of from shared memory."""
        plan, matmul = self._plan, self._plan.matmul

        def prefetch(factor: Any) -> Stmt:
            size = size_of(factor.storage)
            sectors = plan.tiling.task_columns * size // _SECTOR

            def one(item: Expr) -> Stmt:
                depth = self._task.depth(chunk) + item // sectors * plan.definition.block
                column = self._task.stored_column + item % sectors * (_SECTOR // size)
                array = self._task.memory.pointer(factor.argument, factor.storage)
                fetch = do("fmm_prefetch", tirx.handle_add_byte_offset(array, factor.index(depth, column) * size))
                return only_if(tirx.all(depth < matmul.k, column < matmul.b.n), fetch)

            return workers.distribute(plan.blocks * sectors, one)

        return sequence(
            [prefetch(factor) for factor in (matmul.column_scale, matmul.offset) if factor and matmul.group]
        )
