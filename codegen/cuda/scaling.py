"""How a warp that multiplies with wgmma applies each block's scales and offsets. The tensor cores wait meanwhile."""

import math
from collections.abc import Callable

import tvm_ffi
from tvm import ir, tirx

from ...ir.decode import Expr
from ...targets.cuda.instructions import fused
from ...targets.cuda.words import packed_twice
from ...targets.declaration import Buffer, Stmt
from ..rewriting import collect, with_value
from .memory import accesses
from .statements import sequence
from .task import Task

_ONE, _LEAST_NORMAL = tirx.const(1, "float32"), 2.0**-126
_LARGEST_SHIFT = 128
"""Its sum with any int8 is exact in bfloat16."""


def _each(registers: Buffer, value: Callable[[int], Expr]) -> Stmt:
    return tirx.SeqStmt([tirx.BufferStore(registers, value(own), [own]) for own in range(int(registers.shape[0]))])


def _fused(sums: Stmt) -> Stmt:
    """With each `total + a * b` as one operation. The compiler would share the additions with the other branch."""

    def fuse(store: Stmt) -> Stmt:
        total, term = store.value.a, store.value.b
        return tirx.BufferStore(store.buffer, fused(term.a, term.b, total), store.indices)

    return tvm_ffi.structural_map(sums, (tirx.BufferStore, fuse))


def _joined(row_scale: Expr, column_scale: Expr) -> Expr:
    """Their product, or if that has lost bits, the NaN that sends a result to float64."""
    both = row_scale * column_scale
    least = tirx.Select(tirx.min(tirx.abs(row_scale), tirx.abs(column_scale)) > 0, _LEAST_NORMAL, 0.0)
    return tirx.Select(tirx.abs(both) < least, math.nan, both)


def _shift(offset: Expr) -> Expr:
    """The offset if the weights can take it exactly, and otherwise zero."""
    return tirx.Select(tirx.all(tirx.abs(offset) <= _LARGEST_SHIFT, tirx.floor(offset) == offset), offset, 0.0)


def _factors(task: Task, *names: str) -> list[Stmt]:
    return [task.loop(loop) for name, loop in task.nest.factors.items() if name in names or not names]


def for_weights(task: Task) -> list[Stmt]:
    """What is fetched with a block's first weights."""
    plan = task.plan
    if plan.shifts_weights:
        shifts = _each(task.shifts, lambda own: packed_twice(_shift(task.offsets[own]), plan.arithmetic.b))
        return [*_factors(task, "column_offset"), shifts]
    return _factors(task) * plan.scales_weights


def for_carried_sums(task: Task) -> Stmt:
    """Every block has the same scales, unless the weights have had them already."""
    factors = [_each(task.scales, lambda own: _ONE)] if task.plan.scales_weights else _factors(task)
    return sequence([*factors, task.loop(task.nest.scaling)])


def for_block(task: Task, row_pass: int) -> tuple[Stmt, Stmt]:
    """What can be done while a block is multiplied, and what then adds its sums to the totals."""
    before, scaling = _factors(task), task.at(task.loop(task.nest.scaling), {task.nest.row_pass: row_pass})
    if "row_scale" in task.plan.factors:
        more, scaling = _with_shared_row_scale(task, scaling, task.row + row_pass * task.plan.pass_rows)
    else:
        more, scaling = _with_shifted_weights(task, scaling) if task.plan.shifts_weights else ([], scaling)
    return sequence([*before, *more]), task.if_inside(scaling)


def _with_shared_row_scale(task: Task, scaling: Stmt, first_row: Expr) -> tuple[list[Stmt], Stmt]:
    """If the rows share a scale, it joins the columns' and saves a product."""
    scales, shared = task.nest.in_shared["row_scale"], tirx.Var("shared_scale", "float32")
    (load,) = accesses(scaling, scales)
    without, first = with_value(scaling, load, _ONE), scales[first_row, load.indices[1]]
    before = [
        tirx.Bind(shared, tirx.Select(task.one_scale, first, _ONE)),
        _each(task.scales, lambda own: _joined(shared, task.scales[own])),
    ]
    return before, tirx.IfThenElse(task.one_scale, _fused(without), scaling)


def _with_shifted_weights(task: Task, scaling: Stmt) -> tuple[list[Stmt], Stmt]:
    """The rows' sums are needed only for offsets that the weights could not take."""
    sums, offsets, all_taken = task.nest.in_shared["row_sum"], task.offsets, tirx.Var("all_taken", "bool")

    def without_sums(term: Expr) -> Expr:
        return term.a if any(load.source.same_as(sums) for load in collect(term.b, ir.TensorLoad)) else term

    taken = tirx.all(*(offsets[own] == _shift(offsets[own]) for own in range(int(offsets.shape[0]))))
    # By then the registers hold the next block's offsets.
    others = *_factors(task, "column_offset"), _each(offsets, lambda own: offsets[own] - _shift(offsets[own])), scaling
    without = _fused(tvm_ffi.structural_map(scaling, (tirx.Add, without_sums)))
    before = [tirx.Bind(all_taken, tirx.call_extern("bool", "fmm_all", taken))]
    return before, tirx.IfThenElse(all_taken, without, sequence(others))
