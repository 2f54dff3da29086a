"""A scheduled function, with what TVM's schedule primitives cannot say about its loops."""

from dataclasses import dataclass, field
from typing import Any

from ..ir.decode import Expr
from ..ir.definition import PrimFunc

Var = Any


@dataclass(frozen=True)
class Prefetch:
    argument: str
    byte: Expr


@dataclass(frozen=True)
class RowTile:
    """A loop over register tiles, whose last one may be short."""

    loop: Var
    rows_left: Expr
    row_loops: list[Var]
    heights: range
    """The numbers of rows that a tile can have."""


@dataclass
class Scheduled:
    """TVM tensorizes only whole tiles, so extents are padded. `codegen.loops` then keeps the loops off the padding."""

    func: PrimFunc
    work: Expr
    """Roughly the cycles that one core needs, which decides how many are worth waking."""
    limits: dict[Var, Expr] = field(default_factory=dict)
    """The loops that may stop early, and after how many iterations."""
    row_tile: RowTile | None = None
    prefetches: dict[Var, list[Prefetch]] = field(default_factory=dict)
    """What to fetch at the top of each iteration of a loop."""
