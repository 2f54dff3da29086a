"""Each operator's modes as instances of the one `Matmul`."""

from collections.abc import Callable
from typing import Any

from tvm import te

from ..formats.table import E8M0, FORMATS, cdiv
from ..formats.weights import MX_GROUP
from ..operators import AllGatherMatmul, Operator, WeightQuantMatmul
from ..operators.all_gather import SCALE_BLOCK
from .decode import Expr
from .definition import index
from .layout import WeightLayout
from .matmul import Factor, Matmul, Ranks


def describe(op: Operator) -> Matmul:
    return _weight_quant(op) if isinstance(op, WeightQuantMatmul) else _all_gather(op)


def _per_column(argument: str, rule: str | None, n: int) -> Factor | None:
    return Factor(argument, rule, n, lambda depth, j: j) if rule else None


def _per_block(argument: str, rule: str, k: int, n: int, side: int) -> Factor:
    across = cdiv(n, side)
    return Factor(argument, rule, cdiv(k, side) * across, lambda depth, j: depth // side * across + j // side)


def _weight_quant(op: WeightQuantMatmul) -> Matmul:
    group = op.group_size if op.group_size < op.k else 0

    def like_scale(argument: str, rule: str | None) -> Factor | None:
        if rule and op.per_tensor:
            return Factor(argument, rule, 1, lambda depth, j: 0)
        if rule and op.per_block:
            return _per_block(argument, rule, op.k, op.n, op.group_size)
        if rule and group:
            return Factor(argument, rule, cdiv(op.k, group) * op.n, lambda depth, j: depth // group * op.n + j)
        return _per_column(argument, rule, op.n)

    if op.quant_scale == "uint64":
        factor, shift = (_per_column("quant_scale", rule, op.n) for rule in ("packed_scale", "packed_offset"))
    else:
        factor = _per_column("quant_scale", op.quant_scale, op.n)
        shift = _per_column("quant_offset", "float32" if op.quant_offset else None, op.n)
    return Matmul(
        a=FORMATS[op.x],
        b=WeightLayout(FORMATS[op.weight], op.k, op.n, transposed=op.transposed),
        out=FORMATS[op.out],
        group=group,
        column_scale=like_scale("scale", op.scale),
        offset=like_scale("offset", op.offset),
        bias=_per_column("bias", op.bias, op.n),
        column_factor=factor,
        shift=shift,
        order=Factor("order", "index", op.k, lambda depth, i: depth) if op.order else None,
    )


def _all_gather(op: AllGatherMatmul) -> Matmul:
    ranks, n = Ranks(te.var("ranks", "int64"), te.var("shard_rows", "int64")), op.n
    m = ranks.rows

    def gathered(rule: str, shard_size: Expr, place: Callable[[Expr, Expr], Expr]) -> Factor:
        return Factor("x1_scale", rule, ranks.count * shard_size, place, shard_size)

    scaling: dict[str, Any] = {}
    if op.mode == "per_tensor":
        own, scaling["column_factor"] = (
            Factor(argument, "float32", 1, lambda depth, position: 0) for argument in ("x1_scale", "x2_scale")
        )
        scaling["row_factor"] = own if op.local_scale else gathered("float32", index(1), lambda depth, i: i // m)
    elif op.mode in ("per_channel", "per_token"):
        scaling["column_factor"] = _per_column("x2_scale", "packed_scale" if op.packed_scale else "float32", n)
        if op.mode == "per_token":
            scaling["row_factor"] = gathered("float32", m, lambda depth, i: i)
    elif op.mode == "per_block":
        size = scaling["group"] = SCALE_BLOCK
        down, along = cdiv(m, size), cdiv(op.k, size)
        scaling["row_scale"] = gathered(
            "float32", down * along, lambda depth, i: (i // m * down + i % m // size) * along + depth // size
        )
        scaling["column_scale"] = _per_block("x2_scale", "float32", op.k, n, size)
    elif op.mode == "mx":
        size = scaling["group"] = MX_GROUP
        along = 2 * cdiv(op.k, 2 * size)

        def of_line(depth: Expr, line: Expr) -> Expr:
            return line * along + depth // size

        def of_column(depth: Expr, j: Expr) -> Expr:
            return (depth // (2 * size) * n + j) * 2 + depth // size % 2

        scaling["row_scale"] = gathered(E8M0, m * along, of_line)
        scaling["column_scale"] = Factor("x2_scale", E8M0, along * n, of_line if op.scale_transposed else of_column)
    return Matmul(
        a=FORMATS[op.x1],
        b=WeightLayout(FORMATS[op.x2], op.k, n, op.layout == "nz", op.transposed),
        out=FORMATS[op.out],
        bias=_per_column("bias", op.bias, n),
        ranks=ranks,
        fast_accumulate=op.fast_accumulate,
        **scaling,
    )
