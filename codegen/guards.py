"""Moves bounds checks out of vector loops, which TVM would otherwise make scalar."""

from typing import Any

import tvm_ffi
from tvm import ir, sym, tirx

from ..ir.decode import Expr
from ..ir.definition import PrimFunc, index
from .rewriting import rebuilt, substitute, with_llvm
from .routines import Stmt

# LLVM 22 would vectorise a guarded loop with masked stores, and where a narrowing one has a single lane left, its
# x86 back end writes that lane at its old width: past the end of the array. It leaves loops with assembly alone.
_STAY_SCALAR = """
define i32 @fmm_stay_scalar() alwaysinline {
  call void asm sideeffect "", ""()
  ret i32 0
}
"""


def _lanes(loop: Stmt, first: int, end: int, inside: bool, guards: list[Expr]) -> Stmt:
    """Those lanes of `loop`, with every guard taken to hold or to fail. It adds the guards to `guards`."""

    def decide(node: Any) -> Any:
        if isinstance(node, tirx.IfThenElse):
            guards.append(node.condition)
            return node.then_case if inside else tirx.Evaluate(0)
        if getattr(node.op, "name", "").endswith(".if_then_else"):
            guards.append(node.args[0])
            return node.args[1 if inside else 2]
        return node

    body = tvm_ffi.structural_map(loop.body, ((tirx.IfThenElse, ir.Call), decide))
    if end - first == 1:
        return substitute(body, loop.loop_var, index(first))
    # Which nibble a lane takes is a constant, but only the loop's extent shows it.
    analyzer = sym.Analyzer()
    analyzer.bind(loop.loop_var, ir.Range(index(0), index(end - first)))
    body = substitute(body, loop.loop_var, loop.loop_var + first)
    return rebuilt(
        loop, extent=index(end - first), body=tvm_ffi.structural_map(body, (tirx.FloorMod, analyzer.simplify))
    )


def _ragged_widths(loop: Stmt, guards: list[Expr]) -> set[int]:
    """How many lanes may be left at an edge. Extents are constants, so these are too."""
    bounds: list[Expr] = []
    tvm_ffi.structural_walk(guards, (tirx.LT, bounds.append))
    by_lane = (
        bound.b for bound in bounds if any(map(loop.loop_var.same_as, tirx.analysis.undefined_vars(bound.a, [])))
    )
    return {int(extent) % int(loop.extent) for extent in by_lane if isinstance(extent, tirx.IntImm)} - {0}


def _hoist(loop: Stmt) -> Stmt:
    """Every guard is an upper bound, so one lane speaks for all those before it, or all those after."""
    if loop.kind != tirx.ForKind.VECTORIZED:
        return loop
    guards: list[Expr] = []
    lanes = int(loop.extent)
    whole = _lanes(loop, 0, lanes, True, guards)
    if not guards:
        return whole

    def hold(lane: int) -> Expr:
        return substitute(tirx.all(*guards), loop.loop_var, index(lane))

    def fail(lane: int) -> Expr:
        return tirx.Not(substitute(tirx.any(*guards), loop.loop_var, index(lane)))

    scalar = tirx.SeqStmt([tirx.Evaluate(tirx.call_extern("int32", "fmm_stay_scalar")), loop.body])
    rest = tirx.IfThenElse(
        fail(0), _lanes(loop, 0, lanes, False, []), rebuilt(loop, kind=tirx.ForKind.SERIAL, body=scalar)
    )
    for width in sorted(_ragged_widths(loop, guards)):
        edge = tirx.SeqStmt([_lanes(loop, 0, width, True, []), _lanes(loop, width, lanes, False, [])])
        rest = tirx.IfThenElse(tirx.all(hold(width - 1), fail(width)), edge, rest)
    return tirx.IfThenElse(hold(lanes - 1), whole, rest)


def hoist_guards(func: PrimFunc) -> PrimFunc:
    """A guarded vector loop becomes a whole vector, a narrower one at the edge, and nothing or zeros past it."""
    return func.with_body(with_llvm(_STAY_SCALAR, tvm_ffi.structural_map(func.body, (tirx.For, _hoist))))
