"""The warpgroups that multiply. Each decodes its next batch of weights while the tensor cores work on the last."""

from dataclasses import dataclass
from itertools import product

from tvm import tirx

from ...ir.decode import Expr
from ...targets.cuda.instructions import do
from ...targets.cuda.intrinsics import pinned
from ...targets.declaration import Stmt
from . import scaling
from .producer import factor_place
from .ring import Ring
from .statements import only_if, sequence
from .task import Task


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
        begin = tirx.SeqStmt([begin, self._fetching(second)]) if self._plan.fetches_ahead else begin
        turn = {"pragma_unroll": self._plan.chunks_in_a_turn}
        begin = only_if(self._chunks > 0, begin) if self._teams > 1 else begin
        loop = tirx.For(chunk, 0, self._chunks, tirx.ForKind.SERIAL, self._chunk(chunk), annotations=turn)
        if not self._plan.carries:
            return tirx.SeqStmt([task.loop(nest.zeroed_total), begin, loop])

        first_block = {nest.chunk: 0, nest.block: 0, nest.row_pass: 0}
        after = tirx.SeqStmt([task.loop(nest.zeroed_total), scaling.for_carried_sums(task)])
        before, after = (task.at(task.memory.placed(each), first_block) for each in (task.loop(nest.zeroed_dot), after))
        return tirx.SeqStmt([before, begin, loop, after])

    def _in_batch(self, body: Stmt, batch: _Batch, *phases: str) -> Stmt:
        task, nest, (block, number) = self._task, self._nest, divmod(batch.number, self._plan.batches)
        body = task.at(body, {nest.block: block, nest.batch: number})
        return task.at(task.expanded(body, task.stage(batch.stage), phases), {nest.chunk: batch.chunk})

    def _arrival(self, batch: _Batch) -> list[Stmt]:
        waiting = self._ring.wait_until_full(batch.stage, self._phase[0])
        return [waiting if batch.exists is None else only_if(batch.exists, waiting)] * (batch.number == 0)

    def _fetching(self, batch: _Batch) -> Stmt:
        factors = scaling.for_weights(self._task) * (batch.number % self._plan.batches == 0)
        fetching = self._in_batch(self._decoding, batch, "fetch")
        return sequence([*(self._with_factors(each, batch) for each in factors), fetching])

    def _converting(self, batch: _Batch) -> Stmt:
        return self._in_batch(self._decoding, batch, "convert")

    def _products(self, batch: _Batch, row_pass: int) -> Stmt:
        task = self._task
        _, products = task.at(task.loop(self._nest.batch).body, {self._nest.row_pass: row_pass}).seq
        if self._plan.row_sums and batch.number % self._plan.batches == 0:
            products = tirx.SeqStmt([products, task.loop(self._nest.adding_rows)])
        return tirx.SeqStmt([self._in_batch(products, batch), do("fmm_wgmma_commit")])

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
        busy, scaled = False, list[Stmt]()
        for number, row_pass in product(range(count), range(plan.passes)):
            is_last, is_last_pass = number == count - 1, row_pass == plan.passes - 1
            wanted = batches[number + 1 + plan.fetches_ahead]
            arrival, fetch = (each * is_last_pass for each in (self._arrival(wanted), [self._fetching(wanted)]))
            convert = [self._converting(batches[number + 1])] * is_last_pass
            fetch, convert = ([], [*fetch, *convert]) if plan.fetches_operands else (fetch, convert)
            factors = []
            if number % plan.batches == 0 and not plan.carries:
                both = scaling.for_block(task, row_pass)
                factors, scaled = ([self._with_factors(each, batches[number])] for each in both)
            free = [do("fmm_wgmma_wait<1>")] * busy
            # Batches alternate between two sets of registers. A chunk's first takes the first set, which may be in use.
            if plan.passes > 1:
                meanwhile, before_scaling, after = [*arrival, *factors], fetch, convert
            elif is_last and count % 2:
                meanwhile, before_scaling, after = [*arrival, *fetch, *factors], [], convert
            elif plan.fetches_ahead:
                meanwhile, before_scaling, after = [*factors, *free, *convert, *arrival, *fetch], [], []
            else:
                meanwhile, before_scaling, after = [*arrival, *fetch, *factors, *free, *convert], [], []
            statements += [*sums * (not busy), self._products(batches[number], row_pass), *meanwhile]
            busy = not is_last if plan.carries else (number + 1) % plan.batches > 0
            statements += [] if busy else [do("fmm_wgmma_wait<0>"), *sums, *before_scaling, *scaled, *after]
        return tirx.SeqStmt([*statements, self._ring.release(stage, task.lane)])
