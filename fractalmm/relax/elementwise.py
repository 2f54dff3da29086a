"""Relax's elementwise operators, in the words of an epilogue."""

import math
from collections.abc import Callable
from typing import Any

import tvm

from ..formats.table import FLOATS
from .graph import Expr, dtype_of, operation

_ON_FLOATS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negative": "-{0}",
    "square": "{0} * {0}",
    "maximum": "max({0}, {1})",
    "minimum": "min({0}, {1})",
    "astype": "{0}",
    **{name: name + "({0})" for name in ("abs", "erf", "exp", "sigmoid", "sqrt", "tanh")},
    "rsqrt": "1.0 / sqrt({0})",
    "nn.relu": "max({0}, 0.0)",
    "nn.silu": "{0} * sigmoid({0})",
    "nn.gelu": f"0.5 * {{0}} * (1.0 + erf({{0}} * {math.sqrt(0.5)}))",
    "nn.gelu_tanh": f"0.5 * {{0}} * (1.0 + tanh({math.sqrt(2 / math.pi)} * ({{0}} + 0.044715 * {{0}} * {{0}} * {{0}})))",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
}
_ON_CONDITIONS = {"logical_and": "{0} and {1}", "logical_or": "{0} or {1}", "logical_not": "not {0}"}
_POWERS = {1.0: "{0}", 2.0: "{0} * {0}", 3.0: "{0} * {0} * {0}"}


def literal(number: float) -> str:
    return f"({number})" if math.copysign(1, number) < 0 else str(number)


def _clip(low: Any, high: Any) -> str | None:
    text = "{0}"
    for function, bound, unbounded in (("max", low, -math.inf), ("min", high, math.inf)):
        if not isinstance(bound, tvm.tirx.IntImm | tvm.tirx.FloatImm):
            return None
        if math.isfinite(bound.value):
            text = f"{function}({text}, {literal(float(bound.value))})"
        elif bound.value != unbounded:
            return None
    return text


def formula(call: Expr, number: Callable[[Expr], float | None]) -> tuple[str, list[Expr]] | None:
    """A template, and the tensors for its fields; or None if no epilogue can do it. `number` reads a constant."""
    if not (name := operation(call)):
        return None
    tensors, template = list(call.args), _ON_FLOATS.get(name)
    allowed: list[tuple[str, ...]] = [FLOATS] * len(tensors)
    if name in _ON_CONDITIONS:
        template, allowed = _ON_CONDITIONS[name], [("bool",)] * len(tensors)
    elif name == "where":
        template, allowed[0] = "where({0}, {1}, {2})", ("bool",)
    elif name == "clip":
        template, tensors = _clip(*tensors[1:]), tensors[:1]
    elif name == "power":
        template, tensors = _POWERS.get(number(tensors[1]) or 0), tensors[:1]
    elif name == "nn.leakyrelu":
        template = f"where({{0}} > 0.0, {{0}}, {{0}} * {literal(float(call.attrs.alpha))})"
    elif name == "astype" and dtype_of(call) not in FLOATS:
        return None
    fits = all(dtype_of(tensor) in dtypes for tensor, dtypes in zip(tensors, allowed, strict=False))
    return (template, tensors) if template and fits else None
