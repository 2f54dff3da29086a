"""A block's tile of y and its part of k: the scheduled loops for one thread, and where their operands lie."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import tvm_ffi
from tvm import tirx

from ...formats.table import cdiv
from ...ir import decode
from ...ir.decode import Expr, size_of
from ...ir.tensors import index
from ...schedules.cuda.nests import Nest, task_order
from ...schedules.cuda.tiling import Plan
from ...schedules.scheduled import Var
from ...targets.cuda.fragments import Decoding
from ...targets.cuda.instructions import WARP, do
from ...targets.cuda.intrinsics import ADD_ROWS, DECODE, MULTIPLY, Expansion
from ...targets.cuda.words import scaled, shifted
from ...targets.declaration import Buffer, Stmt
from ..rewriting import collect, map_loops, missing, substitute
from .early_loads import with_early_loads
from .edges import with_guarded_stores, with_narrow_guards, without_guards
from .experts import ExpertTiles
from .float64_fallback import with_float64_fallback
from .memory import Memory
from .statements import Workers, as_threads, find_loop, only_if, sequence

ROW_MAP = "row_map"
"""The parameter that holds the tensor map of `row_source`."""


def row_source(plan: Plan) -> tuple[str, int]:
    """The array whose rows are multiplied, and the bytes in each."""
    (width,), _ = plan.definition.prepared["a"]
    name, operands = ("x", plan.matmul.k) if plan.reads_x else ("a", width)
    return name, operands * plan.multiply.operand_bytes


class Task:
    """Its tile starts at (`row`, `column`), and it has `chunks` chunks from `first_chunk`. They are in terms of the
    nest's variables, and in a cluster of its `part` of `parts`.

    Weights past their array's edges are not copied. What lies in their place meets rows of zeros, or is masked as it
    is decoded, or goes to columns that are not stored.
    """

    def __init__(self, plan: Plan, nest: Nest, tasks: Stmt, thread: Expr) -> None:
        self.plan, self.nest, self.memory, self.lane = plan, nest, Memory(tasks, nest.partial_sums), thread % WARP
        self.shared = self.memory.shared(in_a_register=plan.tiling.warpgroups)
        self.experts = ExpertTiles(plan, self.memory, self.lane) if plan.matmul.experts else None
        self.count: Expr = self.experts.tasks(self.experts.all_rows) if self.experts else tasks.extent
        row, group = (value.astype("int64") for value in (self.lane % 4, plan.tile.group(self.lane)))
        self._body = as_threads(tasks, dict.fromkeys(nest.row_lanes, row) | dict.fromkeys(nest.column_lanes, group))
        self._place_registers()

        layout = plan.matmul.b
        self.row, self._depth = self._origin(nest.row_copy)
        *_, line, unit = self._origin(nest.weight_copy)
        self.column = layout.orient(line, unit * layout.format.per_unit)[1]
        self.stored_column = self.column + (0 if nest.half is None else nest.half * plan.matmul.n)
        if plan.tiling.warpgroups:
            names = "rank", "part", "parts_of_tile", "first_chunk", "chunks"
            self.rank, self.part, self.parts, self.first_chunk, self.chunks = (tirx.Var(n, "int32") for n in names)
            self.peers = tirx.Select(self.parts == 1, plan.tiling.multicast, 1)
            """The blocks that share its rows. Their ranks in the cluster differ only in the last bit."""
            self.one_scale = tirx.Var("one_scale", "bool")
        else:
            left = plan.chunks - self.depth(index(0)) // plan.depth
            self.chunks = self.memory.simplify(tirx.min(index(cdiv(plan.chunks, plan.parts)), left)).astype("int32")
        tiles, lines, units = layout.shape
        self.runs, spacing = (tiles, lines * units) if layout.nz else (lines, units)
        self.spacing, self.row_bytes = spacing * size_of(layout.format.storage), row_source(plan)[1]

    def _place_registers(self) -> None:
        """Each lane keeps its own share of the warp's tiles."""
        plan, tile, memory = self.plan, self.plan.tile, self.memory
        self.dot = memory.in_registers(self.nest.dot, plan.sums, lambda *at: tile.register(*at[-2:]))

        def total_register(*at: Expr) -> Expr:
            earlier = at[-3] if plan.matmul.halves > 1 else at[-2] // tile.rows % plan.passes
            return earlier * plan.sums + tile.register(*at[-2:])

        self.total = memory.in_registers(self.nest.total, plan.totals, total_register)
        blocks, across = 1 if plan.tiling.warpgroups else plan.blocks, 2 * tile.panels
        factors = {
            stage: memory.in_registers(
                buffer, blocks * across, lambda *at: at[-2] % blocks * across + tile.own_column(at[-1])
            )
            for stage, buffer in self.nest.in_registers.items()
        }
        self.scales: Buffer = factors.get("column_scale")
        self.offsets: Buffer = factors.get("column_offset")
        self.shifts: Buffer = memory.allocate("shifts", across, "uint32") if plan.shifts_weights else None
        """What is added to each column's words of weights."""

        def adjust(weights: Expr, own: int) -> Expr:
            if plan.shifts_weights:
                return shifted(weights, plan.arithmetic.a, self.shifts[own])
            return scaled(weights, self.scales[own]) if plan.scales_weights else weights

        self._expansion = Expansion(
            plan.weights,
            plan.rows,
            plan.steps,
            self.lane,
            self.dot,
            b=memory.allocate("b", plan.decoded_batches * plan.steps * tile.panels * 4, "uint32"),
            fetched=memory.allocate("fetched", plan.steps * plan.weights.words, "uint32"),
            operands=memory.allocate("operands", 4, "uint32"),
            adjust=adjust,
            table=self.shared + plan.table,
            carries=plan.carries,
            block=plan.definition.block,
        )
        self.start: list[Stmt] = []
        """What a thread that multiplies does once."""
        if plan.row_sums:
            self.row_sum = memory.in_registers(self.nest.row_sum, plan.row_sums, lambda i, b: tile.register(i, 0))
            self._ones = memory.allocate("ones", 4, "uint32")
            self.start.append(self._expansion.fill_ones(self._ones))

    def _origin(self, copy: Var) -> list[Expr]:
        """The indices of the first element that the two loops of a copy write."""
        loop = self.loop(copy)
        (store,), first = collect(loop, tirx.BufferStore), {copy: 0, loop.body.loop_var: 0}
        return [self.memory.simplify(self.at(position, first)) for position in store.indices]

    def loop(self, variable: Var) -> Stmt:
        return find_loop(self._body, variable)

    @staticmethod
    def at(node: Stmt, values: Mapping[Var, Expr]) -> Stmt:
        """`node` in one iteration of each of these loops."""
        for variable, value in values.items():
            node = substitute(node, variable, index(value) if isinstance(value, int) else value.astype("int64"))
        return node

    @staticmethod
    def bind(values: Mapping[Var, Expr]) -> list[Stmt]:
        return [tirx.Bind(variable, value.astype("int64")) for variable, value in values.items()]

    def numbered(self, number: Expr, body: Stmt) -> Stmt:
        """`body` for the task that starts as `number`."""

        def on(task: Expr) -> Stmt:
            # Unless TVM can tell that it is not negative, dividing it puts huge constants into every address.
            return tirx.SeqStmt([*self.bind({self.nest.task: tirx.max(task, 0)}), *self._rows_share_a_scale(), body])

        return self.experts.on_task(number, on) if self.experts else on(task_order(self.plan, number))

    def _rows_share_a_scale(self) -> list[Stmt]:
        """Those of each pass. A later row never has an earlier scale, so its first and last rows tell."""
        plan, definition = self.plan, self.plan.definition
        if "row_scale" not in plan.factors or not plan.matmul.row_scale:
            return []

        def scale(row: int) -> Expr:
            assert plan.matmul.row_scale
            return plan.matmul.row_scale.index(0, definition.first + tirx.min(self.row + row, definition.rows - 1))

        firsts = range(0, plan.tiling.task_rows, plan.pass_rows)
        return [tirx.Bind(self.one_scale, tirx.all(*(scale(at) == scale(at + plan.pass_rows - 1) for at in firsts)))]

    def for_each_half(self, body: Stmt, count: int = 2) -> Stmt:
        """The totals are in registers, so it is unrolled."""
        half = self.nest.half
        return body if half is None else tirx.For(half, index(0), index(count), tirx.ForKind.UNROLLED, body)

    def depth(self, chunk: Expr) -> Expr:
        return self.at(self._depth, {self.nest.chunk: chunk})

    def stage(self, number: Expr) -> Expr:
        """Where a stage's rows lie in shared memory. Its weights follow them."""
        return self.shared + self.plan.first_stage + number * self.plan.stage_bytes

    @cached_property
    def rows(self) -> Expr:
        dtype = self.plan.matmul.a.storage if self.plan.reads_x else self.plan.definition.prepared["a"][1]
        return self.memory.pointer(row_source(self.plan)[0], dtype)

    def first_weights(self, chunk: Expr) -> tuple[Expr, Expr]:
        """The first of the weight's `runs` that a chunk reads, and its first byte in each."""
        run, byte = self.plan.weights.locate(*self.plan.matmul.b.orient(self.depth(chunk), self.stored_column))
        return self.memory.simplify(run), self.memory.simplify(byte)

    def stored(self, run: Expr, byte: Expr) -> Expr:
        weight = self.memory.pointer("w", self.plan.matmul.b.format.storage)
        return tirx.handle_add_byte_offset(weight, run * self.spacing + byte)

    def if_inside(self, body: Stmt) -> Stmt:
        """`body`, unless the nest's block only pads the last chunk."""
        plan = self.plan
        inside = self._depth + self.nest.block * plan.definition.block < plan.matmul.k
        return only_if(inside, body) if plan.definition.blocks % plan.blocks else body

    def expanded(self, body: Stmt, stage: Expr, phases: Sequence[str] = Decoding._fields) -> Stmt:
        """`body` with instructions for its intrinsics, on the chunk at `stage`. Decoding gets only these `phases`."""
        plan, within = self.plan, self.memory.within
        # Padding that is summed may hold anything, and zero times NaN is NaN.
        summed = plan.depth if plan.carries else plan.definition.block
        masked = plan.matmul.k % summed and (plan.scales_weights or not plan.matmul.b.format.finite)

        def expand(statement: Stmt) -> Stmt:
            name, *operands = getattr(statement.value, "args", [None])
            name = getattr(name, "value", None)
            if name == DECODE:
                *_, depth, column = operands[0].indices
                left = (plan.matmul.k - depth).astype("int32") if masked else None
                place = within(depth, plan.depth), within(column, plan.tiling.task_columns)
                decoding = self._expansion.decode(stage + plan.rows.bytes, *place, left)
                return sequence([each for phase in phases for each in getattr(decoding, phase)])
            if name not in (MULTIPLY, ADD_ROWS):
                return statement
            row, depth = operands[1].indices
            rows = stage, within(row, plan.rows.rows), within(depth, plan.depth)
            if name == MULTIPLY:
                return self._expansion.multiply(*rows)
            return self._expansion.add_rows(*rows, self.row_sum, self._ones)

        expanded = tvm_ffi.structural_map(body, (tirx.Evaluate, expand))
        if expanded.same_as(body):
            raise missing(f"a call of {DECODE} or {MULTIPLY}")
        return self.memory.placed(expanded)

    def results(self) -> Stmt:
        """From the totals to y, or to the second kernel."""
        plan, nest, memory, body = self.plan, self.nest, self.memory, self.loop(self.nest.results)
        if not plan.second_kernel:
            # Results past y's edges are computed too, which saves branches. mma.sync has no registers for that.
            body = without_guards(body) if plan.tiling.warpgroups else body
            body = with_float64_fallback(plan, memory, body, nest.total)
            if plan.tiling.warpgroups and plan.matmul.n % plan.tile.span:  # otherwise a run has one guard
                body = map_loops(body, [nest.results], partial(with_guarded_stores, plan))
            body = map_loops(body, [nest.results], partial(with_early_loads, plan, memory, self.row))
        return with_narrow_guards(memory, memory.with_wide_runs(body, nest.runs, plan.definition.rows))

    def table(self, workers: Workers) -> Stmt:
        """Fills in the values of a format that is looked up."""
        plan, format = self.plan, self.plan.matmul.b.format

        def entry(code: Expr) -> Stmt:
            names: list[Stmt] = []

            def name(value: Expr) -> Expr:
                names.append(tirx.Bind(tirx.Var("term", value.ty), value))
                return names[-1].var

            value = decode.value_of(code.astype("uint8"), format.name, name)
            bits = decode.bitcast(decode.to_operand(value, plan.arithmetic.b), "uint16")
            return sequence([*names, do("fmm_store<uint16_t>", self._expansion.table + code * 2, bits)])

        return workers.distribute(1 << format.bits, entry) if plan.table else sequence([])
