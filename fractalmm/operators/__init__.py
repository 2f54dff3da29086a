"""The operators. An instance is all that a kernel is compiled for, which the numbers of rows and ranks are not."""

from .all_gather import AllGatherMatmul
from .base import Operator
from .weight_quant import WeightQuantMatmul

__all__ = ["KINDS", "AllGatherMatmul", "Operator", "WeightQuantMatmul"]

KINDS: dict[str, type[Operator]] = {
    each.kind: each
    for each in (
        WeightQuantMatmul,
        AllGatherMatmul,
    )
}
