"""The warpgroups that multiply. Each decodes its next batch of weights while the tensor cores work on the last."""

from collections.abc import Callable

import tvm_ffi
from tvm import ir, tirx

from ...ir.decode import Expr
from ...schedules.scheduled import Var
from ...targets.cuda.instructions import do
from ...targets.cuda.intrinsics import pinned
from ...targets.declaration import Stmt
from .memory import accesses
from .producer import factor_place
from .ring import Ring
from .statements import only_if, sequence
from .task import Task

_ONE, _LEAST_NORMAL = tirx.const(1, "float32"), 2.0**-126


def _fused(sums: Stmt) -> Stmt:
    """With each `total + a * b` as one operation. The compiler would share the additions with the other branch."""

    def fuse(store: Stmt) -> Stmt:
        total, term = store.value.a, store.value.b
        return tirx.BufferStore(
            store.buffer, tirx.call_pure_extern("float32", "fmaf", term.a, term.b, total), store.indices
        )

    return tvm_ffi.structural_map(sums, (tirx.BufferStore, fuse))


class Consumer:
    def __init__(self, task: Task, ring: Ring) -> None:
        self._task, self._plan, self._nest, self._ring = task, task.plan, task.nest, ring
        self._stage, self._phase = (task.memory.allocate(name, 1, "int32") for name in ("stage", "phase"))
        self._in_block = self._plan.definition.block // (self._plan.steps * self._plan.multiply.step)
        """Batches."""
        self._one_scale = tirx.Var("one_scale", "bool")

    def start(self) -> Stmt:
        zeros = (tirx.BufferStore(register, 0, [0]) for register in (self._stage, self._phase))
        return tirx.SeqStmt([*zeros, *self._task.start])

    def totals(self) -> Stmt:
        """Those of one task."""
        task, nest, chunk = self._task, self._nest, tirx.Var("chunk", "int32")
        begin, turn = self._begin(task.first_chunk), {"pragma_unroll": self._plan.chunks_in_a_turn}
        loop = tirx.For(chunk, 0, task.chunks, tirx.ForKind.SERIAL, self._chunk(chunk), annotations=turn)
        if not self._plan.carries:
            return tirx.SeqStmt([*self._rows_share_a_scale(), task.loop(nest.zeroed_total), begin, loop])

        def once(variable: Var) -> Stmt:
            return task.at(task.memory.placed(task.loop(variable)), {nest.chunk: 0, nest.block: 0})

        zeroed_dot, zeroed_total, scaling = map(once, (nest.zeroed_dot, nest.zeroed_total, nest.scaling))
        # Every block has the same scales, unless the weights have had them already.
        if self._plan.scales_weights:
            factors = self._each_scale(lambda scale: _ONE)
        else:
            factors = sequence([*map(once, nest.factors)])
        return tirx.SeqStmt([zeroed_dot, begin, loop, zeroed_total, factors, scaling])

    def _each_scale(self, change: Callable[[Expr], Expr]) -> Stmt:
        scales = self._task.scales
        return tirx.SeqStmt(
            [tirx.BufferStore(scales, change(scales[own]), [own]) for own in range(int(scales.shape[0]))]
        )

    def _begin(self, chunk: Expr) -> Stmt:
        """Waits for the next stage, and decodes its first batch."""
        arrived = self._ring.wait_until_full(self._stage[0], self._phase[0])
        return tirx.SeqStmt([arrived, self._decoding(0, chunk, self._stage[0])])

    def _in_batch(self, body: Stmt, number: int, chunk: Expr, stage: Expr) -> Stmt:
        task, nest, (block, batch) = self._task, self._nest, divmod(number, self._in_block)
        expanded = task.expanded(task.at(body, {nest.block: block, nest.batch: batch}), task.stage(stage))
        return task.at(expanded, {nest.chunk: chunk})

    def _decoding(self, number: int, chunk: Expr, stage: Expr) -> Stmt:
        decoding = self._in_batch(self._task.loop(self._nest.decoding), number, chunk, stage)
        if self._plan.scales_weights and number % self._in_block == 0:
            return tirx.SeqStmt([self._factors(number // self._in_block, chunk, stage), decoding])
        return decoding

    def _products(self, number: int, chunk: Expr, stage: Expr) -> Stmt:
        _, products = self._task.loop(self._nest.batch).body.seq
        if self._plan.row_sums and number % self._in_block == 0:
            products = tirx.SeqStmt([products, self._task.loop(self._nest.adding_rows)])
        return tirx.SeqStmt([self._in_batch(products, number, chunk, stage), do("fmm_wgmma_commit")])

    def _factors(self, block: int, chunk: Expr, stage: Expr) -> Stmt:
        return self._with_factors(sequence([*map(self._task.loop, self._nest.factors)]), block, chunk, stage)

    def _scaling(self, block: int, chunk: Expr, stage: Expr) -> Stmt:
        """Adds a block's sums to the totals. If the rows share a scale, it joins the columns' and saves a product."""
        task, scaling = self._task, self._task.loop(self._nest.scaling)
        if "row_scale" in self._plan.factors:
            loads = accesses(scaling, self._nest.in_shared["row_scale"])
            shared, own = tirx.Var("shared_scale", "float32"), range(int(task.scales.shape[0]))
            without = tvm_ffi.structural_map(
                scaling, (ir.TensorLoad, lambda load: _ONE if load.source.same_as(loads[0].source) else load)
            )
            normal = (tirx.any(tirx.abs(task.scales[n] * shared) >= _LEAST_NORMAL, task.scales[n] == 0) for n in own)
            joined = tirx.SeqStmt([self._each_scale(lambda scale: scale * shared), _fused(without)])
            first = tirx.Bind(shared, loads[0].source[task.row, loads[0].indices[1]])
            scaling = tirx.SeqStmt([first, tirx.IfThenElse(tirx.all(self._one_scale, *normal), joined, scaling)])
        return self._with_factors(task.if_inside(scaling), block, chunk, stage)

    def _rows_share_a_scale(self) -> list[Stmt]:
        """A later row never has an earlier scale, so the tile's first and last rows tell."""
        plan, row, definition = self._plan, self._task.row, self._plan.definition
        if "row_scale" not in plan.factors or not plan.matmul.row_scale:
            return []
        ends = row, tirx.min(row + plan.tiling.task_rows, definition.rows) - 1
        first, last = (plan.matmul.row_scale.index(0, definition.first + end) for end in ends)
        return [tirx.Bind(self._one_scale, first == last)]

    def _with_factors(self, body: Stmt, block: int, chunk: Expr, stage: Expr) -> Stmt:
        task = self._task
        for name in self._plan.factors:
            body = factor_place(task, name, task.stage(stage), body)
        return task.at(task.memory.placed(body), {self._nest.block: block, self._nest.chunk: chunk})

    def _chunk(self, done: Expr) -> Stmt:
        task, plan, stage = self._task, self._plan, tirx.Var("here", "int32")
        chunk = task.first_chunk + done
        count, wraps, sums = (
            plan.blocks * self._in_block,
            stage == self._ring.stages - 1,
            pinned(task.dot, 0, plan.sums),
        )
        sums = tirx.SeqStmt([sums, pinned(task.row_sum, 0, plan.row_sums)]) if plan.row_sums else sums
        statements = [
            tirx.Bind(stage, self._stage[0]),
            tirx.BufferStore(self._stage, tirx.Select(wraps, 0, stage + 1), [0]),
            tirx.BufferStore(self._phase, self._phase[0] ^ wraps.astype("int32"), [0]),
        ]
        next_chunk, busy = only_if(done + 1 < task.chunks, self._begin(chunk + 1)), False
        for number in range(count):
            last = number == count - 1
            statements += [sums] * (not busy) + [self._products(number, chunk, stage)]
            # Batches alternate between two sets of registers, and a chunk's first always takes the first set.
            statements += [do("fmm_wgmma_wait<1>")] * busy
            statements += [next_chunk] * (count % 2 == 0) if last else [self._decoding(number + 1, chunk, stage)]
            busy = not last if plan.carries else (number + 1) % self._in_block > 0
            if busy:
                continue
            finished = [do("fmm_wgmma_wait<0>"), sums]
            if not plan.carries:
                place = number // self._in_block, chunk, stage
                finished = [self._factors(*place), *finished, self._scaling(*place)]
            statements += finished
        return tirx.SeqStmt([*statements, self._ring.release(stage, task.lane), *[next_chunk] * (count % 2)])
