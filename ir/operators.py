"""Each operator's modes as instances of the one `Matmul`."""

from ..formats.table import FORMATS, cdiv
from ..signatures import Operator, WeightQuantMatmul
from .layout import WeightLayout
from .matmul import Factor, Matmul


def describe(op: Operator) -> Matmul:
    return _weight_quant(op)


def _per_column(argument: str, rule: str | None, n: int) -> Factor | None:
    return Factor(argument, rule, n, lambda depth, j: j) if rule else None


def _weight_quant(op: WeightQuantMatmul) -> Matmul:
    group = op.group_size if op.group_size < op.k else 0

    def like_scale(argument: str, rule: str | None) -> Factor | None:
        if rule and op.per_tensor:
            return Factor(argument, rule, 1, lambda depth, j: 0)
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
    )
