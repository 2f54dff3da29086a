"""Relax's elementwise operators, in the words of an epilogue."""

from collections.abc import Callable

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
    "nn.gelu": "0.5 * {0} * (1.0 + erf({0} * 0.70710678))",
    "nn.gelu_tanh": "0.5 * {0} * (1.0 + tanh(0.79788456 * ({0} + 0.044715 * {0} * {0} * {0})))",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
}
_ON_CONDITIONS = {"logical_and": "{0} and {1}", "logical_or": "{0} or {1}", "logical_not": "not {0}"}
_POWERS = {1.0: "{0}", 2.0: "{0} * {0}", 3.0: "{0} * {0} * {0}"}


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
        bounds = [float(each.value) for each in tensors[1:] if isinstance(each, tvm.tirx.IntImm | tvm.tirx.FloatImm)]
        template, tensors = f"min(max({{0}}, {bounds[0]}), {bounds[1]})" if len(bounds) == 2 else None, tensors[:1]
    elif name == "power":
        template, tensors = _POWERS.get(number(tensors[1]) or 0), tensors[:1]
    elif name == "nn.leakyrelu":
        template = f"where({{0}} > 0.0, {{0}}, {{0}} * {float(call.attrs.alpha)})"
    elif name == "astype" and dtype_of(call) not in FLOATS:
        return None
    fits = all(dtype_of(tensor) in dtypes for tensor, dtypes in zip(tensors, allowed, strict=False))
    return (template, tensors) if template and fits else None
