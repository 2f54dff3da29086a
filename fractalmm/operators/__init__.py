"""The operators. An instance is all that a kernel is compiled for, which the numbers of rows and ranks are not."""

from collections.abc import Iterable

from .all_gather import AllGatherMatmul
from .base import Operator
from .gathered import AllGatherWeightQuantMatmul
from .gradient import WeightQuantGradient
from .grouped import GroupedMatmul
from .quantizer import QuantizeX1
from .reduce_scaled import MatmulReduce
from .reduce_weight_quant import WeightQuantMatmulReduce
from .weight_quant import WeightQuantMatmul

__all__ = [
    "KINDS",
    "AllGatherMatmul",
    "AllGatherWeightQuantMatmul",
    "GroupedMatmul",
    "MatmulReduce",
    "Operator",
    "QuantizeX1",
    "WeightQuantGradient",
    "WeightQuantMatmul",
    "WeightQuantMatmulReduce",
]

KINDS: dict[str, type[Operator]] = {
    each.kind: each
    for each in (
        WeightQuantMatmul,
        AllGatherMatmul,
        AllGatherWeightQuantMatmul,
        WeightQuantMatmulReduce,
        MatmulReduce,
        WeightQuantGradient,
        GroupedMatmul,
        QuantizeX1,
    )
}


def named(operators: Iterable[tuple[str, Operator]]) -> dict[str, Operator]:
    """Each distinct operator, under the first word that it comes with and its weight's shape."""
    names: dict[Operator, str] = {}
    for word, op in operators:
        name = f"{word}_{op.k}x{getattr(op, 'columns', op.n)}"
        names.setdefault(op, name if name not in names.values() else f"{name}_{len(names)}")
    return {name: op for op, name in names.items()}
