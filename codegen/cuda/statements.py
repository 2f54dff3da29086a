"""Finding, changing and building the statements of a kernel."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import tvm_ffi
from tvm import s_tir, tirx

from ...formats.table import cdiv
from ...ir.decode import Expr
from ...ir.tensors import PrimFunc
from ...schedules.scheduled import Var
from ...targets.declaration import Stmt
from ..lower import run_passes
from ..rewriting import collect, map_loops, missing


def sequence(statements: Sequence[Stmt]) -> Stmt:
    return tirx.SeqStmt(statements) if len(statements) > 1 else statements[0] if statements else tirx.Evaluate(0)


def only_if(condition: Expr, *statements: Stmt) -> Stmt:
    return tirx.IfThenElse(condition, sequence(statements), None)


def plain_loops(func: PrimFunc) -> Stmt:
    """Its body without blocks or allocations. Unlike TVM's own pass, this keeps loops of one iteration."""

    def unwrap(realize: Stmt) -> Stmt:
        always = isinstance(realize.predicate, tirx.IntImm)
        return realize.block.body if always else only_if(realize.predicate, realize.block.body)

    passes = (
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LowerMatchBuffer(),
    )
    return tvm_ffi.structural_map(run_passes(func, *passes).body, (s_tir.SBlockRealize, unwrap))


def find_loop(body: Stmt, variable: Var) -> Stmt:
    for loop in collect(body, tirx.For):
        if loop.loop_var.same_as(variable):
            return loop
    raise missing(f"a loop over {variable.name}")


def as_threads(body: Stmt, values: Mapping[Var, Expr]) -> Stmt:
    """`body` with just one iteration of each of these loops."""
    return map_loops(
        body, values, lambda loop: tirx.SeqStmt([tirx.Bind(loop.loop_var, values[loop.loop_var]), loop.body])
    )


@dataclass(frozen=True)
class Workers:
    """`count` threads, of which this is number `own`."""

    own: Expr
    count: int

    def distribute(self, items: int, body: Callable[[Expr], Stmt], rolled: bool = False) -> Stmt:
        iteration, iterations = tirx.Var("iteration", "int32"), cdiv(items, self.count)
        item = iteration * self.count + self.own
        statement = only_if(item < items, body(item)) if items % self.count else body(item)
        kind = tirx.ForKind.SERIAL if rolled or iterations > 16 else tirx.ForKind.UNROLLED
        return tirx.For(
            iteration, 0, iterations, kind, statement, annotations={"disable_unroll": True} if rolled else {}
        )
