"""The warps that fill the stages: rows by a tensor map, weights in bulk, and factors in bulk where they lie so."""

from collections.abc import Callable, Iterator

from tvm import ir, tirx
from tvm.tirx.type import TensorMapType

from ...ir.decode import Expr, size_of
from ...ir.tensors import index
from ...schedules.cuda.tiling import COPY_BYTES, SharedFactor
from ...targets.cuda.instructions import WARP, do
from ...targets.declaration import Stmt
from .ring import Ring
from .statements import Workers, as_threads, only_if, sequence
from .task import ROW_MAP, Task


def factor_place(task: Task, name: str, stage: Expr, body: Stmt) -> Stmt:
    """`body` with one of `Plan.factors` in the stage that starts at `stage`."""
    shared, within = task.plan.factors[name], task.memory.within

    def position(*indices: Expr) -> Expr:
        block, across = indices[-2:] if shared.factor else indices[::-1]
        element = within(block, task.plan.blocks) * shared.across + within(across, shared.across)
        return stage + shared.start + element * size_of(shared.dtype)

    return task.memory.in_shared(body, task.nest.in_shared[name], position, in_pairs=task.plan.tile.span > 1)


def _at_most(most: int, left: Expr) -> Expr:
    return tirx.max(tirx.min(index(most), left), index(0)).astype("int32")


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

    def _in_bulk(self, shared: SharedFactor) -> bool:
        """Whether each block's codes lie side by side, from an aligned address."""
        n, factor = self._plan.matmul.n, shared.factor
        aligned = n * size_of(shared.dtype) % COPY_BYTES == 0
        return factor is not None and aligned and factor.index(0, n - 1) - factor.index(0, 0) == n - 1

    def prefetch(self) -> Stmt:
        """The first stages' weights may come as far as L2 while the kernel before this one still runs."""
        chunk, task = tirx.Var("chunk", "int32"), self._task
        weights = self._weights(
            task.first_chunk + chunk, lambda run, source, size: do("fmm_bulk_prefetch", source, size)
        )[1]
        own = only_if(chunk % self._warps == self._own, weights)
        chunks = tirx.For(chunk, 0, tirx.min(task.chunks, self._ring.stages), tirx.ForKind.SERIAL, own)
        return tirx.SeqStmt(
            [
                only_if(task.lane == 0, do("fmm_map_prefetch", self._map)),
                task.for_each_half(chunks, 1),
                do("__syncwarp"),
            ]
        )

    def start(self) -> Stmt:
        return tirx.BufferStore(self._issued, 0, [0])

    def chunks(self) -> Stmt:
        """Those of one task."""
        chunk, issued, stages = tirx.Var("chunk", "int32"), self._issued[0], self._ring.stages
        stage = tirx.Var("stage", "int32")
        own = [tirx.Bind(stage, tirx.truncmod(issued, stages))]
        own += [
            self._ring.wait_until_empty(stage, tirx.truncdiv(issued, stages) % 2),
            *self._fill(self._task.first_chunk + chunk, stage),
        ]
        mine = only_if(tirx.truncmod(issued, self._warps) == self._own, *own, do("__syncwarp"))
        body = tirx.SeqStmt([mine, tirx.BufferStore(self._issued, issued + 1, [0])])
        return tirx.For(chunk, 0, self._task.chunks, tirx.ForKind.SERIAL, body, annotations={"disable_unroll": True})

    def _fill(self, chunk: Expr, stage: Expr) -> list[Stmt]:
        plan, task, start, full = self._plan, self._task, self._task.stage(stage), self._ring.full(stage)

        def copy(run: Expr, source: Expr, size: Expr) -> Stmt:
            return do("fmm_bulk_copy", start + plan.rows.bytes + run * plan.weights.pitch, source, size, full)

        copies = [self._weights(chunk, copy), self._rows(chunk, start, full)]
        copies += [self._codes(plan.factors[n], chunk, start, full) for n in plan.factors if n not in self._by_lanes]
        sizes, statements = zip(*copies, strict=True)
        expect = only_if(task.lane == 0, do("fmm_barrier_expect", full, sum(sizes)))
        if not self._by_lanes:
            return [expect, do("__syncwarp"), *statements]
        stores = (self._elements(name, chunk, start) for name in self._by_lanes)
        stored = do("__syncwarp"), only_if(task.lane == 0, do("fmm_barrier_arrive", full))
        return [expect, do("__syncwarp"), *statements, *stores, *stored]

    def _weights(self, chunk: Expr, copy: Callable[[Expr, Expr, Expr], Stmt]) -> tuple[Expr, Stmt]:
        """Like `_rows` and `_codes`, it gives the bytes that will arrive, and what sends for them."""
        task, weights, (first_run, first_byte) = self._task, self._plan.weights, self._task.first_weights(chunk)
        runs, size = (
            _at_most(weights.runs, task.runs - first_run),
            _at_most(weights.run_bytes, task.spacing - first_byte),
        )

        def one(run: Expr) -> Stmt:
            return only_if(tirx.all(run < runs, size > 0), copy(run, task.stored(first_run + run, first_byte), size))

        return runs * size, self._lanes.distribute(weights.runs, one)

    def _rows(self, chunk: Expr, start: Expr, full: Expr) -> tuple[Expr, Stmt]:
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
        return rows.bytes, only_if(task.lane == 0, copies)

    def _codes(self, shared: SharedFactor, chunk: Expr, start: Expr, full: Expr) -> tuple[Expr, Stmt]:
        plan, task, factor, block = self._plan, self._task, shared.factor, self._plan.definition.block
        assert factor
        lines = _at_most(plan.blocks, plan.definition.blocks - task.depth(chunk) // block)
        size = _at_most(shared.across, plan.matmul.n - task.column) * size_of(shared.dtype)

        def one(line: Expr) -> Stmt:
            first = factor.index(task.depth(chunk) + line * block, task.stored_column) * size_of(shared.dtype)
            source = tirx.handle_add_byte_offset(task.memory.pointer(factor.argument, factor.storage), first)
            into = start + shared.start + line * shared.line_bytes
            return only_if(tirx.all(line < lines, size > 0), do("fmm_bulk_copy", into, source, size, full))

        return lines * size, self._lanes.distribute(plan.blocks, one)

    def _elements(self, name: str, chunk: Expr, start: Expr) -> Stmt:
        """The schedule's own copy, shared among the lanes."""
        task, shared = self._task, self._plan.factors[name]
        outer = task.loop(task.nest.factor_copies[name])
        block, across = (outer.loop_var, outer.body.loop_var)[:: 1 if shared.factor else -1]
        copy = task.memory.placed(factor_place(task, name, start, outer))

        def one(item: Expr) -> Stmt:
            values = {block: (item // shared.across).astype("int64"), across: (item % shared.across).astype("int64")}
            return task.at(as_threads(copy, values), {task.nest.chunk: chunk})

        # Finding where a row's scale lies takes registers, of which these warps have few.
        return self._lanes.distribute(self._plan.blocks * shared.across, one, rolled=name == "row_scale")
