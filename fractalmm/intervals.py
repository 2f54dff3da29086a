"""A formula on intervals in float64 NumPy, which gives the reference the range that an epilogue's result may lie in."""

import math
from collections.abc import Callable, Mapping
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from .formats.formula import Formula

Interval = tuple[Any, Any]
"""If the first end is NaN, the value is. If only the second is, the value may be NaN or anything else."""
FUNCTION_ERROR = 2.0**-22, 2.0**-126
"""Of exp, tanh, erf and sigmoid: a share of the value, and an amount."""
_ROUNDING_ERROR = 2.0**-24, 2.0**-149
_LARGEST = float(np.finfo(np.float32).max)
_ROUNDED: dict[str, Any] = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "sqrt": np.sqrt}
_APPROXIMATED: dict[str, Any] = {
    "exp": np.exp,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
_EXACT: dict[str, Any] = {
    "min": np.minimum,
    "max": np.maximum,
    "abs": np.abs,
    "<": np.less,
    "<=": np.less_equal,
    "==": np.equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "where": np.where,
}


def _at_corners(function: Callable[..., Any], *arguments: Interval) -> Interval:
    corners = [np.asarray(function(*corner), np.float64) for corner in product(*arguments)]
    return reduce(np.fmin, corners), reduce(np.maximum, corners)


def _widened(low: Any, high: Any, share: float, amount: float) -> Interval:
    """A float32 may also have overflowed."""
    low, high = (end * (1 + way * share * np.sign(end)) + way * amount for end, way in ((low, -1), (high, 1)))
    return np.where(low < -_LARGEST, -np.inf, low), np.where(high > _LARGEST, np.inf, high)


def _has_zero(low: Any, high: Any) -> Any:
    return (low <= 0) & (high >= 0)


def _step(name: str, *arguments: Interval) -> Interval:
    low, high = _at_corners((_ROUNDED | _APPROXIMATED | _EXACT)[name], *arguments)
    (first, last), (least, most) = arguments[0], arguments[-1]
    if name == "abs":
        low = np.where((least < 0) & (most > 0), 0, low)
    elif name == "*":  # zero times infinity is NaN, and the zero need not be at an end
        for one, (start, end) in (arguments, arguments[::-1]):
            high = np.where(_has_zero(*one) & (np.isinf(start) | np.isinf(end)), np.nan, high)
    elif name == "/":
        high = np.where(_has_zero(least, most) & ((least < most) | _has_zero(first, last)), np.nan, high)
    elif name == "==":
        high = np.where((first <= most) & (least <= last), 1, high)
    if name in ("<", "<=", "=="):
        unknown = (np.isnan(last) & ~np.isnan(first)) | (np.isnan(most) & ~np.isnan(least))
        return np.where(unknown, 0, low), np.where(unknown, 1, high)
    return (
        (low, high) if name in _EXACT else _widened(low, high, *_ROUNDING_ERROR if name in _ROUNDED else FUNCTION_ERROR)
    )


def evaluate(formula: Formula, inputs: Mapping[str, Interval]) -> Interval:
    def rule(name: str, *arguments: Interval) -> Interval:
        return _step(name, *arguments) if arguments else inputs.get(name) or (np.float64(np.float32(name)),) * 2

    with np.errstate(all="ignore"):
        return formula.evaluate(rule)
