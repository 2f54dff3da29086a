"""The warpgroups that multiply. Each decodes its next batch of weights while the tensor cores work on the last."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
import os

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


def _joined(row_scale: Expr, column_scale: Expr) -> Expr:
    """Their product, or if that has lost bits, the NaN that sends a result to float64."""
    both = row_scale * column_scale
    # With `and`, the compiler would branch.
    least = tirx.Select(tirx.min(tirx.abs(row_scale), tirx.abs(column_scale)) > 0, _LEAST_NORMAL, 0.0)
    return tirx.Select(tirx.abs(both) < least, math.nan, both)


@dataclass(frozen=True)
class _Batch:
    number: int
    """Within its chunk."""
    chunk: Expr
    stage: Expr
    exists: Expr = None
    """If its chunk may be past the last."""


class Consumer:
    """Team number `team`. It takes every `teams`th of a task's chunks, from the stages that hold those."""

    def __init__(self, task: Task, ring: Ring, team: Expr) -> None:
        self._task, self._plan, self._nest, self._ring = task, task.plan, task.nest, ring
        self._stage, self._phase = (task.memory.allocate(name, 1, "int32") for name in ("stage", "phase"))
        self._batches, self._decoding = self._plan.blocks * self._plan.batches, task.loop(task.nest.decoding)
        self._decoding = task.at(self._decoding, {task.nest.row_pass: 0})
        self._fetches_ahead = self._batches % 2 == 0 and self._plan.decoded_batches == 2 and os.environ.get("FETCH") != "B"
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
        first, second = (_Batch(number, self._first_chunk, self._stage[0]) for number in (0, 1))
        begin = tirx.SeqStmt([*self._arrival(first), self._fetching(first), self._converting(first)])
        begin = tirx.SeqStmt([begin, self._fetching(second)]) if self._fetches_ahead else begin
        turn = {"pragma_unroll": self._plan.chunks_in_a_turn}
        begin = only_if(self._chunks > 0, begin) if self._teams > 1 else begin
        loop = tirx.For(chunk, 0, self._chunks, tirx.ForKind.SERIAL, self._chunk(chunk), annotations=turn)
        if not self._plan.carries:
            return tirx.SeqStmt([task.loop(nest.zeroed_total), begin, loop])

        def once(variable: Var) -> Stmt:
            return task.at(task.memory.placed(task.loop(variable)), {nest.chunk: 0, nest.block: 0, nest.row_pass: 0})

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

    def _in_batch(self, body: Stmt, batch: _Batch, *phases: str) -> Stmt:
        task, nest, (block, number) = self._task, self._nest, divmod(batch.number, self._plan.batches)
        body = task.at(body, {nest.block: block, nest.batch: number})
        return task.at(task.expanded(body, task.stage(batch.stage), phases), {nest.chunk: batch.chunk})

    def _arrival(self, batch: _Batch) -> list[Stmt]:
        waiting = self._ring.wait_until_full(batch.stage, self._phase[0])
        return [waiting if batch.exists is None else only_if(batch.exists, waiting)] * (batch.number == 0)

    def _fetching(self, batch: _Batch) -> Stmt:
        return self._in_batch(self._decoding, batch, "fetch")

    def _converting(self, batch: _Batch) -> Stmt:
        converting = self._in_batch(self._decoding, batch, "convert")
        if self._plan.scales_weights and batch.number % self._plan.batches == 0:
            factors = self._with_factors(sequence([*map(self._task.loop, self._nest.factors)]), batch)
            return tirx.SeqStmt([factors, converting])
        return converting

    def _products(self, batch: _Batch, row_pass: int) -> Stmt:
        task = self._task
        _, products = task.at(task.loop(self._nest.batch).body, {self._nest.row_pass: row_pass}).seq
        if self._plan.row_sums and batch.number % self._plan.batches == 0:
            products = tirx.SeqStmt([products, task.loop(self._nest.adding_rows)])
        return tirx.SeqStmt([self._in_batch(products, batch), do("fmm_wgmma_commit")])

    def _scaling(self, batch: _Batch, row_pass: int) -> tuple[list[Stmt], list[Stmt]]:
        """What can be done while a block is multiplied, and what then adds its sums to the totals.

        If the rows share a scale, it joins the columns' and saves a product.
        """
        task = self._task
        scaling = task.at(task.loop(self._nest.scaling), {self._nest.row_pass: row_pass})
        before = [*map(task.loop, self._nest.factors)]
        if "row_scale" in self._plan.factors:
            loads = accesses(scaling, self._nest.in_shared["row_scale"])
            shared = tirx.Var("shared_scale", "float32")
            without = tvm_ffi.structural_map(
                scaling, (ir.TensorLoad, lambda load: _ONE if load.source.same_as(loads[0].source) else load)
            )
            own = loads[0].source[task.row + row_pass * self._plan.pass_rows, loads[0].indices[1]]
            before += [tirx.Bind(shared, tirx.Select(task.one_scale, own, _ONE)), self._each_scale(partial(_joined, shared))]
            scaling = tirx.IfThenElse(task.one_scale, _fused(without), scaling)
        return [self._with_factors(sequence(before), batch)], [self._with_factors(task.if_inside(scaling), batch)]

    def _with_factors(self, body: Stmt, batch: _Batch) -> Stmt:
        task, block = self._task, batch.number // self._plan.batches
        for name in self._plan.factors:
            body = factor_place(task, name, task.stage(batch.stage), body)
        return task.at(task.memory.placed(body), {self._nest.block: block, self._nest.chunk: batch.chunk})

    def _chunk(self, done: Expr) -> Stmt:
        task, plan, stage, count = self._task, self._plan, tirx.Var("here", "int32"), self._batches
        chunk, wraps = self._first_chunk + done * self._teams, stage >= self._ring.stages - self._teams
        batches = [_Batch(number, chunk, stage) for number in range(count)]
        # The last chunk decodes its own weights again. A guard would keep the fetched words in registers throughout.
        more = done + 1 < self._chunks
        batches += [_Batch(n, chunk + self._teams, tirx.Select(more, self._stage[0], stage), more) for n in (0, 1)]
        sums = [pinned(task.dot, 0, plan.sums), *([pinned(task.row_sum, 0, plan.row_sums)] if plan.row_sums else [])]
        statements = [
            tirx.Bind(stage, self._stage[0]),
            tirx.BufferStore(self._stage, tirx.Select(wraps, self._team, stage + self._teams), [0]),
            tirx.BufferStore(self._phase, self._phase[0] ^ wraps.astype("int32"), [0]),
        ]
        busy = False
        for number, row_pass in product(range(count), range(plan.passes)):
            following, is_last = batches[number + 1], number == count - 1
            # Batches alternate between two sets of registers, and a chunk's first takes the first, which may be in use.
            late = plan.decoded_batches == 1 or (is_last and count % 2 == 1)
            decodes = row_pass == plan.passes - 1
            statements += [*sums * (not busy), self._products(batches[number], row_pass)]
            fetch = sequence([*self._arrival(following), self._fetching(following)])
            mode = os.environ.get("FETCH") == "C" and plan.passes > 1
            if mode and decodes:
                statements.append(sequence(self._arrival(following)))
                fetch = self._fetching(following)
            statements += [fetch] * (decodes and not self._fetches_ahead and not mode)
            if number % plan.batches == 0:
                factors, scaling = [[]] * 2 if plan.carries else self._scaling(batches[number], row_pass)
                statements += factors
            if not late:
                statements += [*[do("fmm_wgmma_wait<1>")] * busy, self._converting(following)]
            if self._fetches_ahead:
                ahead = batches[number + 2]
                statements += [*self._arrival(ahead), self._fetching(ahead)]
            busy = not is_last if plan.carries else (number + 1) % plan.batches > 0
            if not busy:
                statements += [do("fmm_wgmma_wait<0>"), *sums, *[fetch] * (mode and decodes), *scaling]
            statements += [self._converting(following)] * (late and decodes)
        return tirx.SeqStmt([*statements, self._ring.release(stage, task.lane)])
