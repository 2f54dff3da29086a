"""The warps that fill the stages: rows by a tensor map, weights in bulk, and factors in bulk where they lie so."""

from collections.abc import Callable, Iterator

import tvm_ffi
from tvm import ir, tirx
from tvm.tirx.type import TensorMapType

from ...formats.table import cdiv
from ...ir.decode import Expr, size_of
from ...ir.matmul import Factor
from ...ir.tensors import index
from ...schedules.cuda.tiling import COPY_BYTES, SharedFactor
from ...targets.cuda.instructions import WARP, do, elected
from ...targets.declaration import Stmt
from ..rewriting import substitute
from .ring import Ring
from .statements import Workers, as_threads, only_if, sequence
from .task import ROW_MAP, Task

Copy = Callable[[Expr, Expr, Expr], Stmt]
"""From a place within a stage, an address in global memory, and a number of bytes."""
_MOST_IN_A_ROW = 16
"""One lane issues up to this many runs in straight code. Lanes that share them take turns, which is slower for few."""
_PREFETCHED_BYTES = 32 << 10
"""What a multiprocessor can fetch in the microsecond for which the kernel before is still ending."""


def factor_place(task: Task, name: str, stage: Expr, body: Stmt) -> Stmt:
    """`body` with one of `Plan.factors` in the stage that starts at `stage`."""
    shared, within = task.plan.factors[name], task.memory.within

    def position(*indices: Expr) -> Expr:
        block, across = indices[-2:] if shared.factor else indices[::-1]
        element = within(block, task.plan.blocks) * shared.across + within(across, shared.across)
        return stage + shared.start + element * size_of(shared.dtype)

    return task.memory.in_shared(body, task.nest.in_shared[name], position, in_pairs=task.plan.tile.span > 1)


def _at_most(most: int, left: Expr, is_ragged: bool) -> Expr:
    """A lone warp takes several cycles for each instruction, so a bound that cannot bind is left out."""
    return tirx.max(tirx.min(index(most), left), index(0)).astype("int32") if is_ragged else tirx.const(most)


class Producer:
    """Warps take whole chunks round-robin, so that one's wait for a load delays no other. This is number `own`."""

    def __init__(self, task: Task, ring: Ring, own: Expr) -> None:
        self._task, self._plan, self._ring, self._own = task, task.plan, ring, own
        self._lanes, self._issued = Workers(task.lane, WARP), task.memory.allocate("issued", 1, "int32")
        # With more warps than stages, one could be two phases ahead, which a barrier's parity cannot tell from none.
        self._warps = min(4, ring.stages)
        self._map = task.memory.pointers.setdefault(ROW_MAP, tirx.Var(ROW_MAP, ir.PointerType(TensorMapType())))
        self._by_lanes = [name for name, shared in self._plan.factors.items() if not self._in_bulk(shared)]
        self.arrivals = 1 + bool(self._by_lanes)
        """At a stage's barrier."""
        self._ragged_k, self._ragged_n = self._plan.matmul.k % self._plan.depth > 0, self._plan.ragged_n

    def _in_bulk(self, shared: SharedFactor) -> bool:
        """Whether each block's codes lie side by side, from an aligned address."""
        n, factor = self._plan.matmul.n, shared.factor
        aligned = n * size_of(shared.dtype) % COPY_BYTES == 0
        return factor is not None and aligned and factor.index(0, n - 1) - factor.index(0, 0) == n - 1

    def prefetch(self) -> Stmt:
        """What the block reads first, and last, may come as far as L2 while the kernel before this one still runs."""
        task, plan, weights = self._task, self._plan, self._plan.weights
        count = cdiv(_PREFETCHED_BYTES, plan.tiling.resident * weights.runs * weights.run_bytes)

        def fetch(chunk: Expr) -> list[Stmt]:
            return self._in_runs(task.first_chunk + chunk, lambda place, *run: do("fmm_bulk_prefetch", *run))[1]

        chunks = task.for_each_half(self._own_chunks(tirx.const(0), tirx.min(task.chunks, count), fetch), 1)
        last = only_if(self._own == self._warps - 1, task.for_each_half(sequence([*self._for_results()])))
        return tirx.SeqStmt([only_if(elected(), do("fmm_map_prefetch", self._map)), chunks, last])

    def _for_results(self) -> Iterator[Stmt]:
        """Prefetches the columns' factors that no stage holds."""
        task, matmul, step = self._task, self._plan.matmul, self._plan.tiling.task_columns // WARP
        scale = None if "column_scale_codes" in self._plan.factors else matmul.column_scale
        column = task.stored_column + task.lane.astype("int64") * step
        for factor in filter(None, (scale, matmul.bias, matmul.column_factor)):
            yield only_if(column < matmul.b.n, do("fmm_prefetch", self._address(factor, index(0), column)))

    def _address(self, factor: Factor, depth: Expr, column: Expr) -> Expr:
        array = self._task.memory.pointer(factor.argument, factor.storage)
        return tirx.handle_add_byte_offset(array, factor.index(depth, column) * size_of(factor.storage))

    def start(self) -> Stmt:
        return tirx.BufferStore(self._issued, 0, [0])

    def chunks(self) -> Stmt:
        """Those of one task."""
        task, issued, stages = self._task, self._issued[0], tirx.const(self._ring.stages, "uint32")

        def fill(chunk: Expr) -> list[Stmt]:
            number, stage = (issued + chunk).astype("uint32"), tirx.Var("stage", "int32")
            return [
                tirx.Bind(stage, tirx.truncmod(number, stages).astype("int32")),
                self._ring.wait_until_empty(stage, tirx.truncdiv(number, stages).astype("int32") % 2),
                *self._fill(task.first_chunk + chunk, stage),
            ]

        own = self._own_chunks(issued, task.chunks, fill)
        return tirx.SeqStmt([own, tirx.BufferStore(self._issued, issued + task.chunks, [0])])

    def _own_chunks(self, before: Expr, count: Expr, body: Callable[[Expr], list[Stmt]]) -> Stmt:
        """This warp's among `count`, after all the warps have taken `before`."""
        warps, turn, first = self._warps, tirx.Var("turn", "int32"), tirx.Var("own_first", "int32")
        turns, own = tirx.truncdiv(count - first + (warps - 1), warps), [*body(first + turn * warps), do("__syncwarp")]
        loop = tirx.For(turn, 0, turns, tirx.ForKind.SERIAL, sequence(own), annotations={"disable_unroll": True})
        return only_if(self._own < warps, tirx.Bind(first, (self._own - before) % warps), loop)

    def _fill(self, chunk: Expr, stage: Expr) -> list[Stmt]:
        task, start, full = self._task, self._task.stage(stage), self._ring.full(stage)
        size, copies = self._in_runs(chunk, lambda place, *run: do("fmm_bulk_copy", start + place, *run, full))
        expect = do("fmm_barrier_expect", full, size + self._plan.rows.bytes)
        copies.append(only_if(elected(), self._rows(chunk, start, full), expect))
        if not self._by_lanes:
            return copies
        stores = (self._elements(name, chunk, start) for name in self._by_lanes)
        return [*copies, *stores, do("__syncwarp"), only_if(task.lane == 0, do("fmm_barrier_arrive", full))]

    def _in_runs(self, chunk: Expr, copy: Copy) -> tuple[Expr, list[Stmt]]:
        """The bytes of a chunk's weights and factors that come in bulk, and what sends for them."""
        factors = (shared for name, shared in self._plan.factors.items() if name not in self._by_lanes)
        sizes, copies = zip(self._weights(chunk, copy), *(self._codes(f, chunk, copy) for f in factors), strict=True)
        return sum(sizes), list(copies)

    def _weights(self, chunk: Expr, copy: Copy) -> tuple[Expr, Stmt]:
        task, weights, (first_run, first_byte) = self._task, self._plan.weights, self._task.first_weights(chunk)
        along_k = self._plan.matmul.b.along_k
        runs = _at_most(weights.runs, task.runs - first_run, self._ragged_n if along_k else self._ragged_k)
        size = _at_most(weights.run_bytes, task.spacing - first_byte, self._ragged_k if along_k else self._ragged_n)

        def one(run: Expr) -> Stmt:
            place, source = self._plan.rows.bytes + run * weights.pitch, task.stored(first_run + run, first_byte)
            return only_if(tirx.all(run < runs, size > 0), copy(place, source, size))

        if weights.runs > _MOST_IN_A_ROW:
            return runs * size, self._lanes.distribute(weights.runs, one)
        return runs * size, only_if(elected(), *(one(tirx.const(run)) for run in range(weights.runs)))

    def _rows(self, chunk: Expr, start: Expr, full: Expr) -> Stmt:
        """Blocks that share their rows each fetch a share of them, for all."""
        plan, task, rows, shares = self._plan, self._task, self._plan.rows, self._plan.tiling.multicast
        first = (task.row + (task.experts.first if task.experts else 0)).astype("int32")

        def boxes(share: Expr, instruction: str, *mask: Expr) -> Iterator[Stmt]:
            row = share * (rows.rows // shares)
            for byte in range(0, rows.size, rows.span):
                along = (task.depth(chunk) * plan.multiply.operand_bytes + byte).astype("int32")
                yield do(instruction, start + rows.offset(row, byte), self._map, along, first + row, full, *mask)

        copies = sequence([box for share in range(shares) for box in boxes(share, "fmm_box_copy")])
        if shares > 1:
            pair = tirx.const(3) << task.rank // 2 * 2
            copies = tirx.IfThenElse(
                task.peers > 1, sequence([*boxes(task.rank % 2, "fmm_box_multicast", pair)]), copies
            )
        return copies

    def _codes(self, shared: SharedFactor, chunk: Expr, copy: Copy) -> tuple[Expr, Stmt]:
        plan, task, factor, block = self._plan, self._task, shared.factor, self._plan.definition.block
        assert factor
        lines = _at_most(plan.blocks, plan.definition.blocks - task.depth(chunk) // block, self._ragged_k)
        size = _at_most(shared.across, plan.matmul.n - task.column, self._ragged_n) * size_of(shared.dtype)

        def one(line: Expr) -> Stmt:
            source = self._address(factor, task.depth(chunk) + line * block, task.stored_column)
            return only_if(
                tirx.all(line < lines, size > 0), copy(shared.start + line * shared.line_bytes, source, size)
            )

        return lines * size, only_if(elected(), *(one(tirx.const(line)) for line in range(plan.blocks)))

    def _elements(self, name: str, chunk: Expr, start: Expr) -> Stmt:
        """The schedule's own copy, shared among the lanes."""
        task, shared = self._task, self._plan.factors[name]
        outer = task.loop(task.nest.factor_copies[name])
        block, across = (outer.loop_var, outer.body.loop_var)[:: 1 if shared.factor else -1]

        def shared_out(loops: Stmt, rolled: bool = False) -> Stmt:
            copy = task.memory.placed(factor_place(task, name, start, loops))

            def one(item: Expr) -> Stmt:
                place = (item // shared.across).astype("int64"), (item % shared.across).astype("int64")
                return task.at(
                    as_threads(copy, dict(zip((block, across), place, strict=True))), {task.nest.chunk: chunk}
                )

            return self._lanes.distribute(self._plan.blocks * shared.across, one, rolled)

        def from_first_row(store: Stmt) -> Stmt:
            first = across // self._plan.pass_rows * self._plan.pass_rows if self._plan.passes > 1 else index(0)
            return tirx.BufferStore(store.buffer, substitute(store.value, across, first), store.indices)

        if name != "row_scale":
            return shared_out(outer)
        # Finding where a row's scale lies takes a division, and registers, of which these warps have few.
        alike = tvm_ffi.structural_map(outer, (tirx.BufferStore, from_first_row))
        return tirx.IfThenElse(task.one_scale, shared_out(alike), shared_out(outer, rolled=True))
