"""The pass over the parallel loop, which tells the threads what it holds and cuts its tasks to suit them."""

from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import tirx

from ..ir.decode import Expr
from ..ir.tensors import index
from ..schedules.scheduled import Cut, RowBlocks, Scheduled
from .rewriting import collect, map_loops, missing, rebuilt, substitute, with_llvm
from .routines import Stmt

_OPAQUE = """
define i64 @fmm_opaque(i64 %value) alwaysinline {
  ret i64 %value
}
"""


def planned(scheduled: Scheduled, tasks: Stmt) -> Stmt:
    around = scheduled.around_task or ()
    body = tirx.stmt_seq(*(tirx.Bind(*p) for p in scheduled.per_task.items()), *around[:1], tasks.body, *around[1:])
    tasks, cut = rebuilt(tasks, body=body), scheduled.cut
    if cut:
        body = _with_height(body, cut.row_blocks) if cut.row_blocks else body
        tasks = _in_pieces(rebuilt(tasks, extent=cut.tasks, body=body), cut)
    plan = tirx.Evaluate(tirx.call_extern("int32", "fmm_plan", tasks.extent, scheduled.work))
    return with_llvm(_OPAQUE, tirx.SeqStmt([*_bound(cut.values), plan, tasks])) if cut else tirx.SeqStmt([plan, tasks])


def _bound(values: dict[Expr, Expr]) -> list[Stmt]:
    """Out of the sight of TVM's simplifier, which would write each into every index, and take minutes over that."""
    return [tirx.Bind(name, tirx.call_extern("int64", "fmm_opaque", value)) for name, value in values.items()]


def _with_height(body: Stmt, blocks: RowBlocks) -> Stmt:
    def replaced(kind: Any, b: Expr, value: Expr) -> tuple[Any, Callable[[Expr], Expr]]:
        return kind, lambda found: value if tvm_ffi.structural_equal(found, kind(blocks.number, b)) else found

    body = tvm_ffi.structural_map(body, replaced(tirx.Mul, index(blocks.padded_height), blocks.first_row))
    # TVM's guards ask whether a block comes before the last one's end, which every block that runs does.
    body = tvm_ffi.structural_map(body, replaced(tirx.Sub, blocks.padded_count, index(-1)))
    if any(tvm_ffi.structural_equal(found, blocks.number) for found in collect(body, type(blocks.number))):
        raise missing("blocks of rows that differ only in where they start")
    return tirx.stmt_seq(*_bound({blocks.first_row: blocks.number * blocks.height}), body)


def _in_pieces(tasks: Stmt, cut: Cut) -> Stmt:
    """`cut.pieces` iterations for each task, which take even shares of its strips."""
    number, piece, (first, last) = tirx.Var("number", "int64"), tirx.Var("piece", "int64"), cut.own_strips
    values = {tasks.loop_var: tirx.truncdiv(number, cut.pieces), piece: tirx.truncmod(number, cut.pieces)}

    def share(strips: Stmt) -> Stmt:
        values[first], values[last] = (tirx.truncdiv(end * strips.extent, cut.pieces) for end in (piece, piece + 1))
        return rebuilt(strips, extent=last - first, body=substitute(strips.body, cut.strip, first + cut.strip))

    body = map_loops(tasks.body, [cut.strip], share)
    return rebuilt(tasks, loop_var=number, extent=tasks.extent * cut.pieces, body=tirx.stmt_seq(*_bound(values), body))
