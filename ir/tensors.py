"""TE's constructors with 64-bit extents, and the stages that more than one definition has."""

from collections.abc import Callable
from typing import Any

from tvm import te, tirx

from .decode import Expr, constant

Tensor = Any
PrimFunc = Any


def index(value: Expr) -> Expr:
    return tirx.const(value, "int64") if isinstance(value, int) else value


def compute(name: str, shape: tuple[Expr, ...], body: Any) -> Tensor:
    return te.compute(tuple(map(index, shape)), body, name=name)


def placeholder(name: str, shape: tuple[Expr, ...], dtype: str) -> Tensor:
    return te.placeholder(tuple(map(index, shape)), dtype, name=name)


def reduce_axis(name: str, extent: Expr) -> Any:
    return te.reduce_axis((index(0), index(extent)), name)


def zero_unless(inside: Expr, value: Expr) -> Expr:
    return tirx.if_then_else(inside, value, constant(0, value))


def block_maxima(
    name: str, shape: tuple[Expr, Expr], lanes: int, parts: tuple[Expr, ...], term: Callable[..., Expr]
) -> Tensor:
    """The greatest `term(i, b, lane, *part)` of each block (i, b). The stage `lane_NAME` first finds each lane's."""
    axes, lane = [reduce_axis("part", extent) for extent in parts], reduce_axis("lane", lanes)
    own = compute(f"lane_{name}", (*shape, lanes), lambda i, b, c: te.max(term(i, b, c, *axes), axis=axes))
    return compute(name, shape, lambda i, b: te.max(own[i, b, lane], axis=lane))
