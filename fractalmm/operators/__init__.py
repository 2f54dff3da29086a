"""The operators. An instance is all that a kernel is compiled for, which the numbers of rows and ranks are not."""

from .all_gather import AllGatherMatmul
from .base import Operator
from .gathered import AllGatherWeightQuantMatmul
from .grouped import GroupedMatmul
from .quantizer import QuantizeX1
from .weight_quant import WeightQuantMatmul

__all__ = [
    "KINDS",
    "AllGatherMatmul",
    "AllGatherWeightQuantMatmul",
    "GroupedMatmul",
    "Operator",
    "QuantizeX1",
    "WeightQuantMatmul",
]

KINDS: dict[str, type[Operator]] = {
    each.kind: each
    for each in (
        WeightQuantMatmul,
        AllGatherMatmul,
        AllGatherWeightQuantMatmul,
        GroupedMatmul,
        QuantizeX1,
    )
}
