"""A formula as one TE expression. exp, tanh and erf are float32 polynomials, so they stay in vectors on any target."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import starmap

import numpy as np
from tvm import tirx

from ..formats.formula import CONDITIONS, Formula
from .decode import INFINITY_BITS, Expr, bitcast, cast, constant, magnitude_bits
from .rounding import ROUNDING_SUM

# Least-squares fits at Chebyshev nodes, lowest power first. Each is off by under 2^-28 of the function's value.
_EXP = 0.5, 0.16666515, 0.04166626, 0.00836924, 0.0013946588
"""(exp(r) - 1 - r) / r^2, within ln(2) / 2 of zero."""
_TANH = -0.333333, 0.13331915, -0.053783294, 0.020794617, -0.005893945
"""(tanh(x) / x - 1) / x^2 in x^2, up to x = 0.6."""
_ERF = 1.1283791, -0.37612626, 0.11283597, -0.026854329, 0.005189312, -0.0008018855, 7.8824974e-05
"""erf(x) / x in x^2, up to x = 1."""
_LOG_ERFC = -0.00034196235, -1.1270889, -0.63814247, -0.10311145, 0.021841707, -0.0029489459, 0.00018655171
"""From 1 to 4, beyond which erf is 1 in float32."""
_LN2_HIGH = 0.693359375
"""It has so few bits that its multiples are exact."""
_OPERATORS: dict[str, Callable[..., Expr]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": tirx.Div,
    "<": tirx.LT,
    "<=": tirx.LE,
    "==": tirx.EQ,
    "and": tirx.And,
    "or": tirx.Or,
    "not": tirx.Not,
    "where": tirx.Select,
    "sqrt": tirx.sqrt,
    "abs": tirx.abs,
}


def _at_least(a: Expr, bound: float) -> Expr:
    """NaN stays NaN."""
    return tirx.Select(a < bound, constant(bound, a), a)


def _at_most(a: Expr, bound: float) -> Expr:
    return tirx.Select(a > bound, constant(bound, a), a)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    return reduce(lambda higher, coefficient: higher * x + coefficient, coefficients[-2::-1], coefficients[-1])


class Builder:
    """It names each value that is used twice, since TVM would walk and emit that again at each use."""

    def __init__(self, real: str) -> None:
        self._real, self._bindings = real, list[tuple[Expr, Expr]]()

    def name(self, value: Expr) -> Expr:
        if isinstance(value, tirx.Var | tirx.FloatImm):
            return value
        if str(value.expr_ty().dtype) == "bool":  # TVM cannot name a vector of those
            return self.name(tirx.Select(value, tirx.const(1.0, "float32"), tirx.const(0.0, "float32"))) > 0
        self._bindings.append((tirx.Var("term", value.expr_ty()), value))
        return self._bindings[-1][0]

    def closed(self, body: Expr) -> Expr:
        """`body`, with what the names stand for."""
        return reduce(lambda inner, binding: tirx.Let(*binding, inner), reversed(self._bindings), body)

    def evaluate(self, formula: Formula, inputs: Mapping[str, Expr]) -> Expr:
        def rule(name: str, *arguments: Expr) -> Expr:
            if not arguments:
                return inputs[name] if name in inputs else tirx.const(float(np.float32(name)), self._real)
            if name in ("min", "max"):
                return self._extreme(name == "max", *map(self.name, arguments))
            if name in _OPERATORS:
                return self._as_written(name, *arguments)
            return cast(getattr(self, f"_{name}")(self.name(cast(arguments[0], "float32"))), self._real)

        return self.name(formula.evaluate(rule, self.name))

    def _hidden(self, value: Expr) -> Expr:
        """The same number, of which TVM's simplifier knows nothing."""
        return bitcast(self.name(bitcast(value, self._real.replace("float", "int"))), self._real)

    def _as_written(self, name: str, *arguments: Expr) -> Expr:
        """The simplifier knows neither NaN nor rounding. It would drop `(a + b) - b`, `a == a` and `a * 0`, turn
        `not a < b` round, divide by multiplying, and do all that within the branches of a choice."""

        def argument(place: int, value: Expr) -> Expr:
            is_folded = isinstance(value, tirx.FloatImm) and (name == "/" or (name == "*" and value.value == 0))
            is_repeated = name in ("-", "/", "<=", "==") and place == 1 and value.same_as(arguments[0])
            return self._hidden(value) if is_folded or is_repeated else value

        result = _OPERATORS[name](*starmap(argument, enumerate(arguments)))
        if name == "where":
            return self._hidden(result)
        return self.name(result) if name in ("+", "-", *CONDITIONS) else result

    def _extreme(self, greatest: bool, a: Expr, b: Expr) -> Expr:
        """NaN if either is."""
        a, b = (b, a) if isinstance(a, tirx.FloatImm) else (a, b)
        chosen = tirx.Select(a < b if greatest else a > b, b, a)
        if not isinstance(b, tirx.FloatImm) or math.isnan(b.value):
            chosen = tirx.Select(magnitude_bits(cast(b, "float32")) > INFINITY_BITS, b, chosen)
        return self._hidden(chosen)

    def _reduced(self, x: Expr) -> tuple[Expr, Expr]:
        """exp(x) as a number near 1, and an int32 whose low bits are the power of two that it lacks."""
        nearest = self.name(x * (1 / math.log(2)) + ROUNDING_SUM)
        power = self.name(nearest - ROUNDING_SUM)
        r = self.name(power * (_LN2_HIGH - math.log(2)) + (power * -_LN2_HIGH + x))
        return _polynomial(r, (1, 1, *_EXP)), bitcast(nearest, "int32")

    def _normal_exp(self, x: Expr) -> Expr:
        """For x from -87 to 89, where the power of two is a normal float32 or, from 88.38, infinite."""
        near_one, power = self._reduced(self.name(x))
        return near_one * bitcast((power << 23) + (127 << 23), "float32")

    def _exp(self, x: Expr) -> Expr:
        near_one, power = self._reduced(self.name(_at_most(self.name(_at_least(x, -104)), 89)))
        half = self.name(power >> 1)  # in two factors, it reaches both the subnormals and the largest numbers
        first, second = (bitcast((each << 23) + (127 << 23), "float32") for each in (half, power - half))
        return near_one * first * second

    def _sigmoid(self, x: Expr) -> Expr:
        return 1 / (self._normal_exp(_at_most(self.name(_at_least(self.name(-x), -87)), 89)) + 1)

    def _tanh(self, x: Expr) -> Expr:
        size, square = self.name(_at_most(self.name(tirx.abs(x)), 10)), self.name(x * x)
        small, large = _polynomial(square, _TANH) * square * size + size, 1 - 2 / (self._normal_exp(size + size) + 1)
        return self._signed(tirx.Select(size < 0.6, small, large), x)

    def _erf(self, x: Expr) -> Expr:
        size, square = self.name(_at_most(self.name(tirx.abs(x)), 4)), self.name(x * x)
        small, large = _polynomial(square, _ERF) * size, 1 - self._normal_exp(_polynomial(size, _LOG_ERFC))
        return self._signed(tirx.Select(size < 1, small, large), x)

    def _signed(self, size: Expr, x: Expr) -> Expr:
        return bitcast(bitcast(size, "int32") | bitcast(x, "int32") ^ magnitude_bits(x), "float32")
