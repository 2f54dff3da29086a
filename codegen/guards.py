"""Moves bounds checks out of vector loops, which TVM would otherwise make scalar, and out of copies."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import tvm_ffi
from tvm import ir, sym, tirx

from ..ir.decode import Expr
from ..ir.tensors import PrimFunc, index
from .rewriting import collect, rebuilt, substitute, uses, with_llvm
from .routines import Stmt

# LLVM 22 would vectorise a guarded loop with masked stores, and where a narrowing one has a single lane left, its
# x86 back end writes that lane at its old width: past the end of the array. It leaves loops with assembly alone.
_STAY_SCALAR = """
define i32 @fmm_stay_scalar() alwaysinline {
  call void asm sideeffect "", ""()
  ret i32 0
}
"""
_CONDITIONALS = tirx.IfThenElse, ir.Call
_IF_THEN_ELSE = tirx.if_then_else(tirx.Var("condition", "bool"), 0, 1).op


def _branches(node: Any) -> tuple[Expr, Any, Any] | None:
    """The condition and the two sides of a conditional statement or expression."""
    if isinstance(node, tirx.IfThenElse):
        return node.condition, node.then_case, tirx.Evaluate(0) if node.else_case is None else node.else_case
    return tuple(node.args) if node.op.same_as(_IF_THEN_ELSE) else None


def _never_falls(value: Expr, lane: Expr) -> bool:
    """Whether `value` is sure not to decrease as `lane` increases."""
    if value.same_as(lane) or not uses(value, lane):
        return True
    if isinstance(value, tirx.Add):
        return _never_falls(value.a, lane) and _never_falls(value.b, lane)
    if isinstance(value, tirx.Sub):
        return _never_falls(value.a, lane) and not uses(value.b, lane)
    by_constant = isinstance(value, tirx.Mul | tirx.FloorDiv) and isinstance(value.b, tirx.IntImm)
    return by_constant and int(value.b) > 0 and _never_falls(value.a, lane)


def _is_upper_bound(condition: Expr, lane: Expr) -> bool:
    """Whether it holds for all the lanes before any for which it holds."""
    if not uses(condition, lane):
        return True
    if isinstance(condition, tirx.And | tirx.Or):
        return _is_upper_bound(condition.a, lane) and _is_upper_bound(condition.b, lane)
    is_less = isinstance(condition, tirx.LT | tirx.LE)
    return is_less and _never_falls(condition.a, lane) and not uses(condition.b, lane)


def _is_guard(condition: Expr, loop: Stmt) -> bool:
    """Whether it is an upper bound on the loop's variable that reads no data."""
    return not collect(condition, (ir.TensorLoad, ir.Call)) and _is_upper_bound(condition, loop.loop_var)


def _guards(loop: Stmt) -> list[Expr]:
    """Its conditions that are upper bounds on its variable, and can be evaluated before it."""
    # TVM vectorises a choice of values that all lanes share. As a guard, it would have to agree with the others.
    conditions = [
        found[0]
        for node in collect(loop.body, _CONDITIONALS)
        if (found := _branches(node)) and (isinstance(node, tirx.IfThenElse) or uses(found[0], loop.loop_var))
    ]
    known = {loop.loop_var, *tirx.analysis.undefined_vars(loop, [])} if conditions else set()
    return [
        condition
        for condition in conditions
        if _is_guard(condition, loop) and known.issuperset(tirx.analysis.undefined_vars(condition, []))
    ]


def _scalar(loop: Stmt) -> Stmt:
    body = tirx.SeqStmt([tirx.Evaluate(tirx.call_extern("int32", "fmm_stay_scalar")), loop.body])
    return rebuilt(loop, kind=tirx.ForKind.SERIAL, body=body)


def _lanes(loop: Stmt, first: int, end: int, inside: bool, guards: list[Expr]) -> Stmt:
    """Those lanes of `loop`, with all of `guards` taken to hold or to fail."""

    def decide(node: Any) -> Any:
        found = _branches(node)
        return found[1 if inside else 2] if found and any(map(found[0].same_as, guards)) else node

    body = tvm_ffi.structural_map(loop.body, (_CONDITIONALS, decide))
    if end - first == 1:
        return substitute(body, loop.loop_var, index(first))
    # Which nibble a lane takes is a constant, but only the loop's extent shows it.
    analyzer = sym.Analyzer()
    analyzer.bind(loop.loop_var, ir.Range(index(0), index(end - first)))
    body = substitute(body, loop.loop_var, loop.loop_var + first)
    body = tvm_ffi.structural_map(body, (tirx.FloorMod, analyzer.simplify))
    vector = rebuilt(loop, extent=index(end - first), body=body)
    # Any other condition on a store would make TVM's loop scalar, and LLVM would then mask it.
    return _scalar(vector) if collect(body, tirx.IfThenElse) else vector


def _ragged_widths(loop: Stmt, guards: list[Expr], usual: Mapping[Expr, int]) -> set[int]:
    """How many lanes may be left at an edge, for the extents that are constants or have a `usual` value."""
    bounds = (bound.b for bound in collect(guards, tirx.LT) if uses(bound.a, loop.loop_var))
    by_lane = (index(usual.get(extent, extent)) for extent in bounds)
    return {int(extent) % int(loop.extent) for extent in by_lane if isinstance(extent, tirx.IntImm)} - {0}


def _is_copy(body: Stmt) -> bool:
    if isinstance(body, tirx.For):
        return _is_copy(body.body)
    return isinstance(body, tirx.BufferStore) and isinstance(body.value, ir.TensorLoad)


def _around_copy(loop: Stmt) -> Stmt:
    """A guard costs more than the copy that it guards. So the last iteration's is tried first, for them all."""
    guarded = loop.body
    if not (
        isinstance(guarded, tirx.IfThenElse) and _is_copy(guarded.then_case) and _is_guard(guarded.condition, loop)
    ):
        return loop
    for_all = substitute(guarded.condition, loop.loop_var, loop.min + loop.extent - 1)
    return tirx.IfThenElse(for_all, rebuilt(loop, body=guarded.then_case), loop)


def _hoist(usual: Mapping[Expr, int], loop: Stmt) -> Stmt:
    """Every guard is an upper bound, so one lane speaks for all those before it, or all those after."""
    if loop.kind != tirx.ForKind.VECTORIZED:
        return _around_copy(loop) if loop.kind == tirx.ForKind.SERIAL else loop
    guards, lanes = _guards(loop), int(loop.extent)
    whole = _lanes(loop, 0, lanes, True, guards)
    if not guards:
        return whole

    def hold(lane: int) -> Expr:
        return substitute(tirx.all(*guards), loop.loop_var, index(lane))

    def fail(lane: int) -> Expr:
        return tirx.Not(substitute(tirx.any(*guards), loop.loop_var, index(lane)))

    rest = tirx.IfThenElse(fail(0), _lanes(loop, 0, lanes, False, guards), _scalar(loop))
    for width in sorted(_ragged_widths(loop, guards, usual)):
        edge = tirx.SeqStmt([_lanes(loop, 0, width, True, guards), _lanes(loop, width, lanes, False, guards)])
        rest = tirx.IfThenElse(tirx.all(hold(width - 1), fail(width)), edge, rest)
    return tirx.IfThenElse(hold(lanes - 1), whole, rest)


def hoist_guards(func: PrimFunc, usual: Mapping[Expr, int] | None = None) -> PrimFunc:
    """A guarded vector loop becomes a whole vector, a narrower one at the edge, and nothing or zeros past it.

    A condition that reads data, or bounds the lanes from below, stays within the loop.
    """
    return func.with_body(
        with_llvm(_STAY_SCALAR, tvm_ffi.structural_map(func.body, (tirx.For, partial(_hoist, usual or {}))))
    )
