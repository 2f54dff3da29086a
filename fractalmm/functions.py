"""The operators as plain functions, which compile a kernel the first time that they see a signature."""

from typing import Any

from .compiler import compile
from .formats.weights import QuantizedWeight
from .runtime.weight_quant import WeightQuantCaller

_weight_quant = WeightQuantCaller(lambda op: compile(op).entry(op))


def weight_quant_matmul(
    x: Any,
    w: QuantizedWeight,
    bias: Any = None,
    quant_scale: Any = None,
    quant_offset: Any = None,
    out: Any = None,
) -> Any:
    """`x @ w.dequantize() + bias`, summed in float32 and rounded once to x's dtype.

    `x` is (..., k), in float16, bfloat16 or float32. With `quant_scale` the result is int8:
    `round(result * quant_scale + quant_offset)`, clamped. It is written to `out` if that is given.
    """
    return _weight_quant(x, w, bias, quant_scale, quant_offset, out)
