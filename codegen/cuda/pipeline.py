"""The pass that turns the loop over chunks, with its two copies to shared memory, into an asynchronous pipeline."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from ...formats.table import cdiv
from ...ir import decode
from ...ir.decode import Expr, size_of
from ...ir.definition import index
from ...schedules.cuda.tiling import COPY_BYTES, Plan, copies_whole
from ...targets.cuda.instructions import C_TYPES, WARP, do
from ...targets.declaration import Stmt
from .memory import Memory
from .statements import only_if, sequence

_SECTOR = 32
_BARRIER = 8


def _narrow(value: Expr) -> Expr:
    return value.astype("int32")


@dataclass(frozen=True)
class Workers:
    """`count` threads, of which this is number `own`."""

    own: Expr
    count: int

    def share(self, items: int, body: Callable[[Expr], Stmt]) -> Stmt:
        turn, turns = tirx.Var("turn", "int32"), cdiv(items, self.count)
        item = turn * self.count + self.own
        statement = only_if(item < items, body(item)) if items % self.count else body(item)
        return tirx.For(turn, 0, turns, tirx.ForKind.UNROLLED if turns <= 16 else tirx.ForKind.SERIAL, statement)


class Pipeline:
    """For the block whose tile starts at (`row`, `column`), and whose part of k starts at `depth`.

    Weights past their array's edges are not copied. What lies in their place meets rows of zeros, or is masked as it
    is decoded, or goes to columns that are not stored. Rows past the last are not copied either, and are not stored.
    """

    def __init__(self, plan: Plan, memory: Memory, thread: Expr, row: Expr, column: Expr, depth: Expr) -> None:
        self._plan, self._memory, self._thread = plan, memory, thread
        self._row, self._column, self._first_depth = row, column, depth
        layout, stages = plan.matmul.b, plan.tiling.stages
        self._chunks = _narrow(tirx.min(index(cdiv(plan.chunks, plan.parts)), plan.chunks - depth // plan.depth))
        tiles, lines, units = layout.shape
        self._runs, self._spacing = (tiles, lines * units) if layout.nz else (lines, units)
        self._spacing *= size_of(layout.format.storage)
        (width,), dtype = plan.definition.prepared["a"]
        self._a = memory.pointer("x", plan.matmul.a.storage) if plan.reads_x else memory.pointer("a", dtype)
        self._row_bytes = (plan.matmul.k if plan.reads_x else width) * plan.multiply.operand_bytes
        self._w = memory.pointer("w", layout.format.storage)
        self._full = lambda chunk: chunk % stages * _BARRIER
        self._empty = lambda chunk: (chunk % stages + stages) * _BARRIER

    def rows_at(self, chunk: Expr) -> Expr:
        """Where a chunk's rows lie in shared memory."""
        return self._plan.first_stage + chunk % self._plan.tiling.stages * self._plan.stage_bytes

    def weights_at(self, chunk: Expr) -> Expr:
        return self.rows_at(chunk) + self._plan.rows.bytes

    def _depth(self, chunk: Expr) -> Expr:
        return self._first_depth + chunk.astype("int64") * self._plan.depth

    def _first_weights(self, chunk: Expr) -> tuple[Expr, Expr]:
        found = self._plan.weights.locate(*self._plan.matmul.b.orient(self._depth(chunk), self._column))
        return self._memory.simplify(found[0]), self._memory.simplify(found[1])

    def _stored(self, run: Expr, byte: Expr) -> Expr:
        return tirx.handle_add_byte_offset(self._w, run * self._spacing + byte)

    def run(self, chunk: Expr, before: Stmt, factors: Stmt, multiply: Stmt, after: Stmt) -> Stmt:
        """The whole kernel. `factors` and `multiply` are for the iteration `chunk`, and the latter needs its copies."""
        table, everyone = [], Workers(self._thread, self._plan.threads)
        if self._plan.table:
            table.append(everyone.share(1 << self._plan.matmul.b.format.bits, self._table_entry))
        run = self._with_a_producer if self._plan.tiling.warpgroups else self._all_together
        return tirx.SeqStmt([*table, *run(chunk, before, factors, multiply, after)])

    def _table_entry(self, code: Expr) -> Stmt:
        names: list[Stmt] = []

        def name(value: Expr) -> Expr:
            names.append(tirx.Bind(tirx.Var("term", value.ty), value))
            return names[-1].var

        value = decode.value_of(code.astype("uint8"), self._plan.matmul.b.format.name, name)
        bits = decode.bitcast(decode.to_operand(value, self._plan.multiply.arithmetic.b), "uint16")
        return sequence([*names, do("fmm_store<uint16_t>", self._plan.table + code * 2, bits)])

    def _loop(self, chunk: Expr, *body: Stmt) -> Stmt:
        return tirx.For(chunk, 0, self._chunks, tirx.ForKind.SERIAL, tirx.SeqStmt(body))

    def _all_together(self, chunk: Expr, before: Stmt, factors: Stmt, multiply: Stmt, after: Stmt) -> list[Stmt]:
        """Every thread copies, with cp.async. The barrier both publishes a chunk and frees the one before."""
        workers, ahead = Workers(self._thread, self._plan.threads), self._plan.tiling.stages - 1

        def start(number: Expr) -> Stmt:
            copies = (copy(workers, number) for copy in (self._copy_weights, self._copy_rows, self._prefetch_factors))
            return tirx.SeqStmt([only_if(number < self._chunks, *copies), do("fmm_copy_commit")])

        early = tirx.Var("early", "int32")
        arrived = do(f"fmm_copy_wait<{ahead - 1}>"), do("__syncthreads")
        filling = tirx.For(early, 0, ahead, tirx.ForKind.SERIAL, start(early))
        return [filling, before, self._loop(chunk, factors, *arrived, start(chunk + ahead), multiply), after]

    def _copy_rows(self, workers: Workers, chunk: Expr) -> Stmt:
        plan, pieces = self._plan, self._plan.rows.size // COPY_BYTES

        def copy(item: Expr) -> Stmt:
            row, byte = item // pieces, item % pieces * COPY_BYTES
            along = self._depth(chunk) * plan.multiply.operand_bytes + byte
            whole = plan.chunks * plan.rows.size <= self._row_bytes
            size = COPY_BYTES if whole else tirx.Select(along < self._row_bytes, COPY_BYTES, 0)
            source = tirx.handle_add_byte_offset(self._a, (self._row + row) * self._row_bytes + along)
            copied = do("fmm_copy", self.rows_at(chunk) + plan.rows.offset(row, byte), source, size)
            return only_if(self._row + row < plan.definition.rows, copied)

        return workers.share(plan.rows.rows * pieces, copy)

    def _copy_weights(self, workers: Workers, chunk: Expr) -> Stmt:
        weights, matmul = self._plan.weights, self._plan.matmul
        size = COPY_BYTES if copies_whole(matmul) else size_of(matmul.b.format.storage)
        pieces, (first_run, first_byte) = weights.run_bytes // size, self._first_weights(chunk)

        def copy(item: Expr) -> Stmt:
            run, byte = item // pieces, item % pieces * size
            into, source = (
                self.weights_at(chunk) + run * weights.pitch + byte,
                self._stored(first_run + run, first_byte + byte),
            )
            copied = (
                do("fmm_copy", into, source, size)
                if size == COPY_BYTES
                else do(f"fmm_copy_now<{C_TYPES[size]}>", into, source)
            )
            inside = [first_run + run < self._runs] * bool(self._runs % weights.runs)
            inside += [first_byte + byte < self._spacing] * bool(self._spacing % weights.run_bytes)
            return only_if(tirx.all(*inside), copied) if inside else copied

        return workers.share(weights.runs * pieces, copy)

    def _prefetch_factors(self, workers: Workers, chunk: Expr) -> Stmt:
        """Their rows need not be aligned, so they are read from the cache instead of from shared memory."""
        plan, matmul = self._plan, self._plan.matmul

        def prefetch(factor: Any) -> Stmt:
            size = size_of(factor.storage)
            sectors = plan.tiling.task_columns * size // _SECTOR

            def one(item: Expr) -> Stmt:
                depth = self._depth(chunk) + item // sectors * plan.definition.block
                column = self._column + item % sectors * (_SECTOR // size)
                array = self._memory.pointer(factor.argument, factor.storage)
                fetch = do("fmm_prefetch", tirx.handle_add_byte_offset(array, factor.index(depth, column) * size))
                return only_if(tirx.all(depth < matmul.k, column < matmul.n), fetch)

            return workers.share(plan.blocks * sectors, one)

        return sequence(
            [prefetch(factor) for factor in (matmul.column_scale, matmul.offset) if factor and matmul.group]
        )

    def _with_a_producer(self, chunk: Expr, before: Stmt, factors: Stmt, multiply: Stmt, after: Stmt) -> list[Stmt]:
        """A warp of one more warpgroup only copies, in bulk. The others are free to take turns at wgmma."""
        tiling, lane = self._plan.tiling, self._thread % WARP
        stage, number = tirx.Var("stage", "int32"), tirx.Var("chunk", "int32")
        barriers = (
            do("fmm_barrier_init", self._full(stage), 1),
            do("fmm_barrier_init", self._empty(stage), tiling.warps),
        )
        setting_up = tirx.For(stage, 0, tiling.stages, tirx.ForKind.UNROLLED, tirx.SeqStmt(barriers))

        # A new barrier counts as having just finished a phase of parity 1, so the first round does not wait.
        free = do("fmm_barrier_wait", self._empty(number), (number // tiling.stages + 1) % 2)
        lanes = Workers(lane, WARP)
        producer = self._loop(number, free, *self._bulk_copies(lanes, number), self._prefetch_factors(lanes, number))
        arrived = do("fmm_barrier_wait", self._full(chunk), chunk // tiling.stages % 2)
        done = only_if(lane == 0, do("fmm_barrier_arrive", self._empty(chunk)))
        consuming = self._loop(chunk, factors, arrived, do("__syncwarp"), multiply, do("__syncwarp"), done)
        produces = tirx.call_extern("int32", "fmm_uniform", self._thread // (4 * WARP)) == tiling.warps // 4
        producer = only_if(self._thread < (tiling.warps + 1) * WARP, producer)
        if tiling.warps == 8:  # three warpgroups start with 168 registers a thread
            producer = tirx.SeqStmt([do("fmm_keep_registers<40>"), producer])
            before = tirx.SeqStmt([do("fmm_take_registers<232>"), before])
        return [
            only_if(self._thread == 0, setting_up, do("fmm_barrier_publish")),
            do("__syncthreads"),
            tirx.IfThenElse(produces, producer, tirx.SeqStmt([before, consuming, after])),
        ]

    def _bulk_copies(self, lanes: Workers, chunk: Expr) -> list[Stmt]:
        """`prepare` has laid the rows out so that a chunk of them is contiguous."""
        plan, weights, full = self._plan, self._plan.weights, self._full(chunk)
        (first_run, first_byte), along = self._first_weights(chunk), self._depth(chunk) * plan.multiply.operand_bytes
        row_bytes = _narrow(tirx.min(index(plan.rows.size), self._row_bytes - along)) * plan.rows.rows
        runs = _narrow(tirx.min(index(weights.runs), self._runs - first_run))
        run_bytes = _narrow(tirx.min(index(weights.run_bytes), self._spacing - first_byte))
        rows = tirx.handle_add_byte_offset(self._a, self._row * self._row_bytes + along * plan.rows.rows)

        def copy(run: Expr) -> Stmt:
            into, source = self.weights_at(chunk) + run * weights.pitch, self._stored(first_run + run, first_byte)
            return only_if(run < runs, do("fmm_bulk_copy", into, source, run_bytes, full))

        expect = do("fmm_barrier_expect", full, row_bytes + runs * run_bytes)
        first = only_if(lanes.own == 0, expect, do("fmm_bulk_copy", self.rows_at(chunk), rows, row_bytes, full))
        return [do("__syncwarp"), first, do("__syncwarp"), lanes.share(weights.runs, copy)]
