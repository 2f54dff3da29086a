"""Operator signatures: all that a kernel is compiled for. The numbers of rows and ranks are not part of one."""

import dataclasses

from ..errors import ArgumentError
from .all_gather import AllGatherMatmul
from .weight_quant import WeightQuantMatmul

Operator = WeightQuantMatmul | AllGatherMatmul

__all__ = ["AllGatherMatmul", "Operator", "WeightQuantMatmul", "require_same"]


def require_same(compiled: Operator, needed: Operator) -> None:
    """Refuses arguments that belong to another operator than the one compiled."""
    if needed != compiled:
        names = [f.name for f in dataclasses.fields(needed) if getattr(needed, f.name) != getattr(compiled, f.name)]
        given, expected = (", ".join(f"{name}={getattr(op, name)!r}" for name in names) for op in (needed, compiled))
        raise ArgumentError(
            f"the arguments have {given}, but the kernel was compiled for {expected}. "
            f"Convert them, or compile {type(needed).__name__}.like(...) of these arguments."
        )
