"""The warpgroups that multiply. Each decodes its next batch of weights while the tensor cores work on the last."""

from collections.abc import Callable
from functools import partial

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
    """Team number `team`. It takes every `teams`th of a task's chunks, from the stages that hold those."""

    def __init__(self, task: Task, ring: Ring, team: Expr) -> None:
        self._task, self._plan, self._nest, self._ring = task, task.plan, task.nest, ring
        self._stage, self._phase = (task.memory.allocate(name, 1, "int32") for name in ("stage", "phase"))
        self._in_block = self._plan.definition.block // (self._plan.steps * self._plan.multiply.step)
        """Batches."""
        self._team, self._teams = team, self._plan.tiling.teams
        # The turns go on from one half of the weight's columns to the next.
        before = 0 if task.nest.half is None else task.nest.half.astype("int32") * task.chunks
        skipped = (team - before) % self._teams
        self._first_chunk = task.first_chunk + skipped
        self._chunks = tirx.truncdiv(task.chunks + (self._teams - 1) - skipped, self._teams)

    def start(self) -> Stmt:
        first = tirx.BufferStore(self._stage, self._team, [0]), tirx.BufferStore(self._phase, 0, [0])
        return tirx.SeqStmt([*first, *self._task.start])

    def totals(self) -> Stmt:
        """Those of one task."""
        task, nest, chunk = self._task, self._nest, tirx.Var("chunk", "int32")
        begin, turn = self._begin(self._first_chunk), {"pragma_unroll": self._plan.chunks_in_a_turn}
        begin = only_if(self._chunks > 0, begin) if self._teams > 1 else begin
        loop = tirx.For(chunk, 0, self._chunks, tirx.ForKind.SERIAL, self._chunk(chunk), annotations=turn)
        if not self._plan.carries:
            return tirx.SeqStmt([task.loop(nest.zeroed_total), begin, loop])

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

    def _begin(self, chunk: Expr, aside: bool = False) -> Stmt:
        """Waits for the next stage, and decodes its first batch."""
        arrived = self._ring.wait_until_full(self._stage[0], self._phase[0])
        return tirx.SeqStmt([arrived, self._decoding(0, chunk, self._stage[0], aside)])

    def _in_batch(self, body: Stmt, number: int, chunk: Expr, stage: Expr, aside: bool = False) -> Stmt:
        task, nest, (block, batch) = self._task, self._nest, divmod(number, self._in_block)
        expanded = task.expanded(task.at(body, {nest.block: block, nest.batch: batch}), task.stage(stage), aside)
        return task.at(expanded, {nest.chunk: chunk})

    def _decoding(self, number: int, chunk: Expr, stage: Expr, aside: bool = False) -> Stmt:
        decoding = self._in_batch(self._task.loop(self._nest.decoding), number, chunk, stage, aside)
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

    def _scaling(self, block: int, chunk: Expr, stage: Expr) -> tuple[Stmt, Stmt]:
        """What can be done while a block is multiplied, and what then adds its sums to the totals.

        If the rows share a scale, it joins the columns' and saves a product.
        """
        task, scaling = self._task, self._task.loop(self._nest.scaling)
        before = [*map(task.loop, self._nest.factors)]
        if "row_scale" in self._plan.factors:
            loads = accesses(scaling, self._nest.in_shared["row_scale"])
            shared, joins = tirx.Var("shared_scale", "float32"), tirx.Var("joins", "bool")
            without = tvm_ffi.structural_map(
                scaling, (ir.TensorLoad, lambda load: _ONE if load.source.same_as(loads[0].source) else load)
            )
            scales = [task.scales[own] for own in range(int(task.scales.shape[0]))]
            normal = (tirx.any(tirx.abs(scale * shared) >= _LEAST_NORMAL, scale == 0) for scale in scales)
            before += [
                tirx.Bind(shared, loads[0].source[task.row, loads[0].indices[1]]),
                tirx.Bind(joins, tirx.call_extern("bool", "fmm_all", tirx.all(task.one_scale, *normal))),
                self._each_scale(lambda scale: scale * tirx.Select(joins, shared, _ONE)),
            ]
            scaling = tirx.IfThenElse(joins, _fused(without), scaling)
        placed = partial(self._with_factors, block=block, chunk=chunk, stage=stage)
        return placed(sequence(before)), placed(task.if_inside(scaling))

    def _with_factors(self, body: Stmt, block: int, chunk: Expr, stage: Expr) -> Stmt:
        task = self._task
        for name in self._plan.factors:
            body = factor_place(task, name, task.stage(stage), body)
        return task.at(task.memory.placed(body), {self._nest.block: block, self._nest.chunk: chunk})

    def _chunk(self, done: Expr) -> Stmt:
        task, plan, stage = self._task, self._plan, tirx.Var("here", "int32")
        chunk = self._first_chunk + done * self._teams
        count, wraps, sums = (
            plan.blocks * self._in_block,
            stage >= self._ring.stages - self._teams,
            pinned(task.dot, 0, plan.sums),
        )
        sums = tirx.SeqStmt([sums, pinned(task.row_sum, 0, plan.row_sums)]) if plan.row_sums else sums
        statements = [
            tirx.Bind(stage, self._stage[0]),
            tirx.BufferStore(self._stage, tirx.Select(wraps, self._team, stage + self._teams), [0]),
            tirx.BufferStore(self._phase, self._phase[0] ^ wraps.astype("int32"), [0]),
        ]
        # Batches alternate between two sets of registers, and a chunk's first takes the first set. If that is in use,
        # it is decoded aside; or later, where carried sums leave no registers for that, and no scaling to wait for.
        late, aside, busy = count % 2 == 1 and plan.carries, count % 2 == 1 and not plan.carries, False
        next_chunk = only_if(done + 1 < self._chunks, self._begin(chunk + self._teams, aside))
        for number in range(count):
            last, nothing = number == count - 1, sequence([])
            statements += [sums] * (not busy) + [self._products(number, chunk, stage)]
            if number % self._in_block == 0:
                place = number // self._in_block, chunk, stage
                factors, scaling = (nothing, nothing) if plan.carries else self._scaling(*place)
                statements.append(factors)
            statements += [do("fmm_wgmma_wait<1>")] * busy
            statements += [next_chunk] * (not late) if last else [self._decoding(number + 1, chunk, stage)]
            busy = not last if plan.carries else (number + 1) % self._in_block > 0
            statements += [do("fmm_wgmma_wait<0>"), sums, scaling] * (not busy)
        statements.append(self._ring.release(stage, task.lane))
        return tirx.SeqStmt([*statements, *[next_chunk] * late, *[task.from_aside()] * aside])
