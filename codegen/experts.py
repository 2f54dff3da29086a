"""A CPU's loop over experts: one parallel loop, whose tasks are each a share of one expert's own tasks."""

from collections.abc import Callable

from tvm import tirx

from ..ir.decode import Expr
from ..ir.definition import Definition
from ..ir.matmul import Matmul
from ..ir.tensors import index
from ..schedules import sharing
from .dispatch import counts_of
from .routines import Stmt, serial

_MOST_SHARES = 1024
_EXPERT, _FIRST, _ROWS, _SHARE, _SHARES = _FIELDS = range(5)
Body = Callable[[Expr, Expr, Expr], Stmt]
"""From an expert, its first row and its number of rows."""


def _local(name: str, *shape: int) -> tuple[Stmt, Expr]:
    array = tirx.decl_buffer(shape, "int64", name, scope="local", layout=None)
    return tirx.AllocBuffer(array, {"disable_lower_builtin": tirx.const(1, "int32")}), array


def _counter(name: str) -> tuple[list[Stmt], Expr, Callable[[Expr], Stmt]]:
    """What starts it at zero, its value, and what adds to it."""
    allocation, array = _local(name, 1)
    start = [allocation, tirx.BufferStore(array, index(0), [0])]
    return start, array[0], lambda amount: tirx.BufferStore(array, array[0] + amount, [0])


def unless_refused(matmul: Matmul, given: dict[str, Expr], rows: Expr, body: Stmt) -> Stmt:
    """`body`, if the counts are `rows` in all."""
    (declaration, counts), (start, total, add) = counts_of(matmul, given["counts"]), _counter("total")
    expert, refuse = tirx.Var("expert", "int64"), tirx.call_extern("int32", "fmm_refuse", given["transport"])
    own = counts[expert].astype("int64")
    summing = serial(expert, counts.shape[0], add(tirx.Select(tirx.any(own < 0, own > rows), rows + 1, own)))
    return tirx.SeqStmt([declaration, *start, summing, tirx.IfThenElse(total == rows, body, tirx.Evaluate(refuse))])


def for_each_expert(matmul: Matmul, address: Expr, first: Expr, rows: Expr, body: Body) -> Stmt:
    """For each that has some of these rows, in order."""
    (declaration, counts), (start, before, add) = counts_of(matmul, address), _counter("before")
    expert, own_first, own_rows = (tirx.Var(name, "int64") for name in ("expert", "own_first", "own_rows"))
    steps = [
        tirx.Bind(own_first, tirx.max(before, first)),
        add(counts[expert].astype("int64")),
        tirx.Bind(own_rows, tirx.min(before, first + rows) - own_first),
        tirx.IfThenElse(own_rows > 0, body(expert, own_first, own_rows), None),
    ]
    return tirx.SeqStmt([declaration, *start, serial(expert, counts.shape[0], tirx.SeqStmt(steps))])


def in_parallel(definition: Definition, address: Expr, first: Expr, rows: Expr, body: Body) -> Stmt:
    """`body` launches a parallel loop of its own, of which `fmm_share` has each task run only its share."""
    matmul = definition.matmul
    assert matmul.experts
    allocation, table = _local("tasks", (matmul.experts.count + _MOST_SHARES) * len(_FIELDS))
    (start_work, work, add_work), (start_tasks, tasks, add_tasks) = _counter("work"), _counter("listed")
    wanted, shares, share, task = (tirx.Var(name, "int64") for name in ("wanted", "shares", "share", "task"))
    workers = tirx.call_extern("int64", "fmm_workers", work)

    def listed(expert: Expr, own_first: Expr, own_rows: Expr) -> Stmt:
        values = zip(_FIELDS, (expert, own_first, own_rows, share, shares), strict=True)
        stores = [tirx.BufferStore(table, value, [(tasks + share) * len(_FIELDS) + field]) for field, value in values]
        part = tirx.truncdiv(sharing.cycles(definition, own_rows) * wanted, work + 1) + 1
        return tirx.SeqStmt([tirx.Bind(shares, part), serial(share, shares, tirx.SeqStmt(stores)), add_tasks(shares)])

    own = {field: tirx.Var("own", "int64") for field in _FIELDS}
    one_task = [
        *(tirx.Bind(name, table[task * len(_FIELDS) + field]) for field, name in own.items()),
        tirx.Evaluate(tirx.call_extern("int32", "fmm_share", own[_SHARE], own[_SHARES])),
        body(own[_EXPERT], own[_FIRST], own[_ROWS]),
        tirx.Evaluate(tirx.call_extern("int32", "fmm_share", index(0), index(0))),
    ]
    count = tirx.Var("count", "int64")
    return tirx.SeqStmt(
        [
            *(allocation, *start_work, *start_tasks),
            for_each_expert(matmul, address, first, rows, lambda _, __, own: add_work(sharing.cycles(definition, own))),
            tirx.Bind(wanted, tirx.min((workers - 1) * sharing.PIECES_PER_WORKER, index(_MOST_SHARES))),
            for_each_expert(matmul, address, first, rows, listed),
            tirx.Bind(count, tasks),
            tirx.Evaluate(tirx.call_extern("int32", "fmm_plan", count, work)),
            tirx.For(task, index(0), count, tirx.ForKind.PARALLEL, tirx.SeqStmt(one_task)),
        ]
    )
