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
        self._reduction, self._n, self._m, self._ranks = matmul.reduction, index(matmul.n), m, ranks
        is_small = (ranks - 1) * m * self._n * _PART_BYTES <= _ONE_STEP_BYTES
        self._may_take_one_step = tirx.const(False) if self._reduction.scatter else is_small
        self._slot = tirx.Select(self._may_take_one_step, m, cdiv(m, ranks)) * self._n
        self._inbox_start = round_up(m * self._n * _PART_BYTES, 64)
        inbox_bytes = tirx.Select(ranks > 1, ranks * self._slot * _PART_BYTES, index(0))
        self.workspace_bytes = self._inbox_start + round_up(inbox_bytes, 64)

    def _piece(self, owner: Expr, chunk: Expr, chunk_rows: Expr) -> _Piece:
        m, n, ranks = self._m, self._n, self._ranks
        first, share = owner * (m // ranks) + tirx.min(owner, m % ranks), cdiv(m - owner, ranks)
        height, done = tirx.Select(chunk_rows > 0, chunk_rows, m), chunk * chunk_rows
        of_rows = _Piece(first + done, tirx.max(tirx.min(height, share - done), index(0)), index(0), n)
        if self._reduction.scatter:
            return of_rows
        # With fewer rows than ranks, several ranks share each row, or its owner's link would carry everything.
        each = tirx.max(ranks // m, index(1))
        column = tirx.min(owner % each * (width := round_up(cdiv(n, each), PANEL)), n)
        of_columns = _Piece(owner // each, (owner < m * each).astype("int64"), column, tirx.min(width, n - column))
        for condition, other in ((m < ranks, of_columns), (self._may_take_one_step, _Piece(index(0), m, index(0), n))):
            pairs = zip(other, of_rows, strict=True)
            of_rows = _Piece(*(tirx.Select(tirx.all(chunk_rows == 0, condition), *pair) for pair in pairs))
        return of_rows

    def statement(
        self, pipeline: Pipeline, given: dict[str, Expr], multiply: Callable[[Expr, Expr], Stmt], add: Routine
    ) -> Stmt:
        """`multiply(first, count)` writes those rows of this rank's part, and `add` is `sum_of_parts`."""
        ranks, rank, chunk_rows, n, reduction = (
            self._ranks,
            pipeline.rank,
            pipeline.chunk_rows,
            self._n,
            self._reduction,
        )
        chunks = tirx.Select(chunk_rows > 0, cdiv(cdiv(self._m, ranks), tirx.max(chunk_rows, index(1))), index(1))
        chunk, y_bytes, offset = tirx.Var("chunk", "int64"), size_of(reduction.out.storage), tirx.handle_add_byte_offset
        share = self._piece(rank, index(0), chunk_rows)
        inbox, first_of_y = offset(given["workspace"], self._inbox_start), share.row if reduction.scatter else index(0)

        def in_part(piece: _Piece) -> Expr:
            return offset(given["workspace"], (piece.row * n + piece.column) * _PART_BYTES)

        def in_inbox(piece: _Piece, source: Expr) -> Expr:
            return offset(inbox, (source * self._slot + (piece.row - share.row) * n) * _PART_BYTES)

        def in_y(piece: _Piece) -> Expr:
            return offset(given["y"], ((piece.row - first_of_y) * n + piece.column) * y_bytes)

        def for_peers(count: Expr, body: Callable[[Expr, Expr], Stmt]) -> Stmt:
            """Each step sends as many ranks ahead as it receives from behind. This rank itself comes last."""
            step = tirx.Var("step", "int64")
            return serial(step, count, body((rank + step + 1) % ranks, (rank + ranks - step - 1) % ranks))

        def send_part(to: Expr, source: Expr) -> Stmt:
            theirs, own = self._piece(to, chunk, chunk_rows), self._piece(rank, chunk, chunk_rows)
            sides = (
                to,
                in_part(theirs),
                theirs.size * _PART_BYTES,
                source,
                in_inbox(own, source),
                own.size * _PART_BYTES,
            )
            in_chunks = tirx.IfThenElse(chunk_rows > 0, pipeline.overlapping(multiply(theirs.row, theirs.rows)), None)
            return tirx.SeqStmt(
                [in_chunks, tirx.IfThenElse(to != rank, pipeline.call("fmm_swap", 2 * chunk, *sides), None)]
            )

        # The last chunk is added up only now, so that it has had this one's arithmetic to arrive in.
        last = self._piece(rank, chunk - 1, chunk_rows)
        arguments = given | {"rows": last.rows, "width": last.width, "ranks": ranks, "slot": self._slot}
        arguments |= {"own": in_part(last), "inbox": in_inbox(last, index(0)), "y": in_y(last)}
        if reduction.bias:
            arguments["bias"] = offset(given["bias"], last.column * size_of(reduction.bias.storage))
        for each in reduction.epilogue.operands:
            first = (last.row - first_of_y) * each.width * each.by_row + last.column * (each.width > 1)
            arguments[each.argument] = offset(given[each.argument], first * size_of(each.storage))

        def send_sum(to: Expr, source: Expr) -> Stmt:
            theirs = self._piece(source, chunk - 1, chunk_rows)
            sides = to, in_y(last), last.size * y_bytes, source, in_y(theirs), theirs.size * y_bytes
            return pipeline.call("fmm_swap", 2 * chunk + 1, *sides)

        sums = [tirx.IfThenElse(last.size > 0, add(arguments), None)]
        if not reduction.scatter:
            takes_two_steps = tirx.any(chunk_rows > 0, tirx.Not(self._may_take_one_step))
            sums.append(tirx.IfThenElse(takes_two_steps, for_peers(ranks - 1, send_sum), None))
        once_arrived = tirx.IfThenElse(pipeline.wait(2 * chunk - 2) > 0, tirx.stmt_seq(*sums), None)
        each_chunk = [
            tirx.IfThenElse(chunk < chunks, for_peers(ranks, send_part), None),
            tirx.IfThenElse(chunk > 0, once_arrived, None),
        ]
        return tirx.SeqStmt(
            [
                tirx.IfThenElse(chunk_rows == 0, multiply(index(0), self._m), None),
                serial(chunk, chunks + 1, tirx.SeqStmt(each_chunk)),
                tirx.Evaluate(pipeline.wait(2 * chunks + 1)),
            ]
        )
