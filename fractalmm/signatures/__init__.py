"""Operator signatures: all that a kernel is compiled for. The number of rows is not part of one."""

from .weight_quant import WeightQuantMatmul

Operator = WeightQuantMatmul

__all__ = ["Operator", "WeightQuantMatmul"]
