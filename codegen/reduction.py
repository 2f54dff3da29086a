"""The loops of a sum across ranks. Each rank owns a piece of y: it gets every rank's part of that, and adds them.

In an all-reduce it then sends the rounded piece to the others. Chunk c's parts are the transport's chunk 2c.
"""

from collections.abc import Callable
from typing import NamedTuple

from tvm import tirx

from ..formats.table import cdiv, round_up
from ..ir.decode import Expr, size_of
from ..ir.layout import PANEL
from ..ir.matmul import Matmul
from ..ir.tensors import index
from .pipeline import Pipeline
from .routines import Routine, Stmt, serial

_PART_BYTES = 4
_offset = tirx.handle_add_byte_offset
_ONE_STEP_BYTES = 64 << 10
"""If a rank's whole part for every peer is no more, an all-reduce sends that, which saves the second step's wait."""


class _Piece(NamedTuple):
    """Whole rows, or some columns of one, so its elements lie side by side."""

    row: Expr
    rows: Expr
    column: Expr
    width: Expr

    @property
    def size(self) -> Expr:
        return self.rows * self.width


class Reducer:
    """For `m` rows on each of `ranks`. The workspace starts with this rank's part, and a slot for each rank's."""

    def __init__(self, matmul: Matmul, m: Expr, ranks: Expr) -> None:
        assert matmul.reduction
        self.reduction, self.n, self.m, self.ranks = matmul.reduction, index(matmul.n), m, ranks
        is_small = (ranks - 1) * m * self.n * _PART_BYTES <= _ONE_STEP_BYTES
        self.may_take_one_step = tirx.const(False) if self.reduction.scatter else is_small
        self.slot = tirx.Select(self.may_take_one_step, m, cdiv(m, ranks)) * self.n
        self.inbox_start = round_up(m * self.n * _PART_BYTES, 64)
        inbox_bytes = tirx.Select(ranks > 1, ranks * self.slot * _PART_BYTES, index(0))
        self.workspace_bytes = self.inbox_start + round_up(inbox_bytes, 64)

    def piece(self, owner: Expr, chunk: Expr, chunk_rows: Expr) -> _Piece:
        m, n, ranks = self.m, self.n, self.ranks
        first, share = owner * (m // ranks) + tirx.min(owner, m % ranks), cdiv(m - owner, ranks)
        height, done = tirx.Select(chunk_rows > 0, chunk_rows, m), chunk * chunk_rows
        of_rows = _Piece(first + done, tirx.max(tirx.min(height, share - done), index(0)), index(0), n)
        if self.reduction.scatter:
            return of_rows
        # With fewer rows than ranks, several ranks share each row, or its owner's link would carry everything.
        each = tirx.max(ranks // m, index(1))
        column = tirx.min(owner % each * (width := round_up(cdiv(n, each), PANEL)), n)
        of_columns = _Piece(owner // each, (owner < m * each).astype("int64"), column, tirx.min(width, n - column))
        for condition, other in ((m < ranks, of_columns), (self.may_take_one_step, _Piece(index(0), m, index(0), n))):
            pairs = zip(other, of_rows, strict=True)
            of_rows = _Piece(*(tirx.Select(tirx.all(chunk_rows == 0, condition), *pair) for pair in pairs))
        return of_rows

    def statement(
        self, pipeline: Pipeline, given: dict[str, Expr], multiply: Callable[[Expr, Expr], Stmt], add: Routine
    ) -> Stmt:
        """`multiply(first, count)` writes those rows of this rank's part, and `add` is `sum_of_parts`."""
        loops = _Loops(self, pipeline, given, multiply, add)
        whole = tirx.IfThenElse(pipeline.chunk_rows == 0, multiply(index(0), self.m), None)
        return tirx.SeqStmt([whole, *(loops.reduce_scatter() if self.reduction.scatter else loops.all_reduce())])


class _Loops:
    def __init__(
        self,
        plan: Reducer,
        pipeline: Pipeline,
        given: dict[str, Expr],
        multiply: Callable[[Expr, Expr], Stmt],
        add: Routine,
    ) -> None:
        self._plan, self._pipeline, self._given, self._multiply, self._add = plan, pipeline, given, multiply, add
        self._rank, self._chunk, height = pipeline.rank, tirx.Var("chunk", "int64"), pipeline.chunk_rows
        self._chunks = tirx.Select(height > 0, cdiv(cdiv(plan.m, plan.ranks), tirx.max(height, index(1))), index(1))
        self._first = self._piece(self._rank, index(0))
        self._first_of_y = self._first.row if plan.reduction.scatter else index(0)
        self._y_bytes = size_of(plan.reduction.out.storage)

    def reduce_scatter(self) -> list[Stmt]:
        """This rank's own rows come last, in one matmul, while the others' are still on their way."""
        share = self._plan.piece(self._rank, index(0), index(0))
        return [
            serial(self._chunk, self._chunks, self._for_peers(self._send_part)),
            self._multiplied(share),
            self._once_arrived(2 * self._chunks, self._summed(share)),
        ]

    def all_reduce(self) -> list[Stmt]:
        """A chunk is added up after the next one's arithmetic, which gives it time to arrive."""
        chunk, last = self._chunk, self._piece(self._rank, self._chunk - 1)
        takes_two_steps = tirx.any(self._pipeline.chunk_rows > 0, tirx.Not(self._plan.may_take_one_step))
        parts = tirx.SeqStmt([self._for_peers(self._send_part), self._multiplied(self._piece(self._rank, chunk))])
        sums = tirx.SeqStmt(
            [self._summed(last), tirx.IfThenElse(takes_two_steps, self._for_peers(self._send_sum), None)]
        )
        each_chunk = [
            tirx.IfThenElse(chunk < self._chunks, parts, None),
            tirx.IfThenElse(chunk > 0, self._once_arrived(2 * chunk - 2, sums), None),
        ]
        return [
            serial(chunk, self._chunks + 1, tirx.SeqStmt(each_chunk)),
            tirx.Evaluate(self._pipeline.wait(2 * self._chunks + 1)),
        ]

    def _piece(self, owner: Expr, chunk: Expr) -> _Piece:
        return self._plan.piece(owner, chunk, self._pipeline.chunk_rows)

    def _for_peers(self, body: Callable[[Expr, Expr], Stmt]) -> Stmt:
        """Each step sends as many ranks ahead as it receives from behind."""
        step, ranks = tirx.Var("step", "int64"), self._plan.ranks
        return serial(step, ranks - 1, body((self._rank + step + 1) % ranks, (self._rank + ranks - step - 1) % ranks))

    def _once_arrived(self, number: Expr, then: Stmt) -> Stmt:
        return tirx.IfThenElse(self._pipeline.wait(number) > 0, then, None)

    def _multiplied(self, piece: _Piece) -> Stmt:
        overlapped = self._pipeline.overlapping(self._multiply(piece.row, piece.rows))
        return tirx.IfThenElse(self._pipeline.chunk_rows > 0, overlapped, None)

    def _send_part(self, to: Expr, source: Expr) -> Stmt:
        theirs, own = self._piece(to, self._chunk), self._piece(self._rank, self._chunk)
        sent = to, self._in_part(theirs), theirs.size * _PART_BYTES
        received = source, self._in_inbox(own, source), own.size * _PART_BYTES
        return tirx.SeqStmt(
            [self._multiplied(theirs), self._pipeline.call("fmm_swap", 2 * self._chunk, *sent, *received)]
        )

    def _send_sum(self, to: Expr, source: Expr) -> Stmt:
        own, theirs = (self._piece(owner, self._chunk - 1) for owner in (self._rank, source))
        sent, received = (
            (to, self._in_y(own), own.size * self._y_bytes),
            (source, self._in_y(theirs), theirs.size * self._y_bytes),
        )
        return self._pipeline.call("fmm_swap", 2 * self._chunk + 1, *sent, *received)

    def _summed(self, piece: _Piece) -> Stmt:
        plan, given, bias = self._plan, self._given, self._plan.reduction.bias
        arguments = given | {"rows": piece.rows, "width": piece.width, "ranks": plan.ranks, "slot": plan.slot}
        arguments |= {"own": self._in_part(piece), "inbox": self._in_inbox(piece, index(0)), "y": self._in_y(piece)}
        if bias:
            arguments["bias"] = _offset(given["bias"], piece.column * size_of(bias.storage))
        for each in plan.reduction.epilogue.operands:
            first = (piece.row - self._first_of_y) * each.width * each.by_row + piece.column * (each.width > 1)
            arguments[each.argument] = _offset(given[each.argument], first * size_of(each.storage))
        return tirx.IfThenElse(piece.size > 0, self._add(arguments), None)

    def _in_part(self, piece: _Piece) -> Expr:
        return _offset(self._given["workspace"], (piece.row * self._plan.n + piece.column) * _PART_BYTES)

    def _in_inbox(self, piece: _Piece, source: Expr) -> Expr:
        element = source * self._plan.slot + (piece.row - self._first.row) * self._plan.n
        return _offset(self._given["workspace"], self._plan.inbox_start + element * _PART_BYTES)

    def _in_y(self, piece: _Piece) -> Expr:
        return _offset(self._given["y"], ((piece.row - self._first_of_y) * self._plan.n + piece.column) * self._y_bytes)
