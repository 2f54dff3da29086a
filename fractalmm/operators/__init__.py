"""Operator signatures: all that a kernel is compiled for. The numbers of rows and ranks are not part of one."""

import dataclasses

from ..errors import ArgumentError
from .all_gather import AllGatherMatmul
from .weight_quant import WeightQuantMatmul

__all__ = ["KINDS", "AllGatherMatmul", "Operator", "WeightQuantMatmul", "if_same"]

Operator = WeightQuantMatmul | AllGatherMatmul
KINDS: dict[str, type[Operator]] = {"weight_quant_matmul": WeightQuantMatmul, "all_gather_matmul": AllGatherMatmul}
"""By their names in files."""


def if_same[Compiled](compiled: Operator, needed: Operator, kernel: Compiled) -> Compiled:
    """`kernel`, unless the arguments belong to another operator than the one that it was compiled for."""
    if needed != compiled:
        names = [f.name for f in dataclasses.fields(needed) if getattr(needed, f.name) != getattr(compiled, f.name)]
        given, expected = (", ".join(f"{name}={getattr(op, name)!r}" for name in names) for op in (needed, compiled))
        raise ArgumentError(
            f"the arguments have {given}, but the kernel was compiled for {expected}. "
            f"Convert them, or compile {type(needed).__name__}.like(...) of these arguments."
        )
    return kernel
