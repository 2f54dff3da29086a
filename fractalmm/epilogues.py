"""Epilogues: `epilogue` makes one of a function of TE expressions, and the rest are the usual ones."""

import inspect
import math
import operator
from collections.abc import Callable
from functools import partial, update_wrapper
from numbers import Integral, Real
from typing import Any

from . import checks
from .errors import ArgumentError
from .formats.formula import MOST_OPERANDS, parse
from .operators.epilogue import BoundEpilogue

_ARRAY = "an array"


class Epilogue:
    """Call it with its operands, and pass what that gives as `epilogue=`."""

    def __init__(self, function: Callable[..., Any], parts: int) -> None:
        if not callable(function):
            raise ArgumentError(
                f"function is a {type(function).__name__}. Write @fm.epilogue, or @fm.epilogue(parts=2)."
            )
        self.parts, self._function = checks.integer("parts", parts, 1, 2), function
        self._signature, self._formulas = inspect.signature(function), dict[str, tuple[Any, ...]]()
        update_wrapper(self, function)

    def __call__(self, *operands: Any, **named: Any) -> BoundEpilogue:
        """Arrays are read at each call. Any other value becomes part of the formula, so a new one compiles anew."""
        given = dict(enumerate(operands)) | named
        formula, keys, names = _traced(self, tuple([(key, _form_of(value)) for key, value in given.items()]))
        return BoundEpilogue(formula, self.parts, tuple([given[key] for key in keys]), names)

    def _trace(self, form: dict[Any, Any]) -> tuple[Any, ...]:
        from .ir.tracing import formula_of

        keys = tuple(key for key, value in form.items() if value == _ARRAY)
        if len(keys) > MOST_OPERANDS:
            raise ArgumentError(f"there are {len(keys)} arrays, but an epilogue takes {MOST_OPERANDS}. Combine some.")

        def split(totals: Any, values: dict[Any, Any]) -> tuple[list[Any], dict[str, Any]]:
            positional = [value for key, value in values.items() if isinstance(key, int)]
            return [*totals, *positional], {key: value for key, value in values.items() if isinstance(key, str)}

        arguments, named = split([None] * self.parts, form)
        try:
            self._signature.bind(*arguments, **named)
        except TypeError as error:
            raise ArgumentError(f"the epilogue takes {self.parts} total(s) and then its operands: {error}.") from error
        listed = list(self._signature.parameters)[self.parts :]
        variadic = any(each.kind == each.VAR_POSITIONAL for each in self._signature.parameters.values())
        # However they were passed, operands are numbered in the order of the parameters.
        keys = tuple(sorted(keys, key=lambda key: key if isinstance(key, int) else [*listed, key].index(key)))

        def applied(totals: Any, operands: Any) -> Any:
            arguments, named = split(totals, form | dict(zip(keys, operands, strict=True)))
            return self._function(*arguments, **named)

        names = (
            key if isinstance(key, str) else f"operand {key}" if key >= len(listed) - variadic else listed[key]
            for key in keys
        )
        return parse(formula_of(applied, self.parts, len(keys))).text, keys, tuple(names)


def _form_of(value: Any) -> Any:
    """NumPy's numbers have DLPack too. PyTorch's compiler makes a changing number symbolic, until its text is read."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return _ARRAY if hasattr(value, "__dlpack__") else value
    return operator.index(value) if isinstance(value, Integral) else float.fromhex(float(value).hex())


def _traced(epilogue: Epilogue, form: tuple[tuple[Any, Any], ...]) -> tuple[Any, ...]:
    """The formula, and the keys and names of its operands. PyTorch's compiler calls this, and does not trace it.

    It is no method, since a graph checks that it has the same arguments, but not the same `self`.
    """
    for key, value in form:
        if not isinstance(value, str | Real | None):
            raise ArgumentError(f"operand {key} is a {type(value).__name__}, but must be an array or a number.")
    if (text := repr(form)) not in epilogue._formulas:  # as keys, 0.0 and -0.0 are equal
        epilogue._formulas[text] = epilogue._trace(dict(form))
    return epilogue._formulas[text]


_traced._dynamo_marked_constant = True  # type: ignore[attr-defined]


def epilogue(function: Any = None, *, parts: int = 1) -> Any:
    """A decorator, which makes a function of TE expressions into one that a matmul can apply to its results.

    Args:
        function: It gets the float32 total, bias included, and then its own operands.
        parts: With 2, the weight has 2n columns, y has n, and the function gets the totals of columns j and n + j.
    """
    return partial(epilogue, parts=parts) if function is None else Epilogue(function, parts)


# These are written as formulas, so that a package that has their kernels serves them with no TVM.
def residual(values: Any) -> BoundEpilogue:
    """total + `values`."""
    return BoundEpilogue("t0 + a0", 1, (values,), ("values",))


def relu() -> BoundEpilogue:
    """max(total, 0)."""
    return BoundEpilogue("max(t0, 0.0)")


def gelu() -> BoundEpilogue:
    """As PyTorch's."""
    return BoundEpilogue(f"0.5 * t0 * (1.0 + erf(t0 * {math.sqrt(0.5)}))")


def gelu_tanh() -> BoundEpilogue:
    """As PyTorch's, with approximate="tanh"."""
    # (1 + tanh(z)) / 2 is sigmoid(2z), which is cheaper, and accurate where it is small.
    gain = math.sqrt(8 / math.pi)
    return BoundEpilogue(f"t0 * sigmoid(t0 * ({gain} + {gain * 0.044715} * t0 * t0))")


def silu() -> BoundEpilogue:
    """total * sigmoid(total)."""
    return BoundEpilogue("t0 * sigmoid(t0)")


def swiglu() -> BoundEpilogue:
    """silu(gate) * up, for a weight that has gate's columns and then up's."""
    return BoundEpilogue("t0 * sigmoid(t0) * t1", 2)


def clamped_swiglu(alpha: float = 1.702, limit: float = 7.0) -> BoundEpilogue:
    """gpt-oss's: g * sigmoid(`alpha` * g) * (u + 1), where g is at most `limit`, and u within ±`limit`."""
    gate, up = f"min(t0, {float(limit)})", f"max(min(t1, {float(limit)}), {-float(limit)})"
    return BoundEpilogue(f"{gate} * sigmoid({gate} * {float(alpha)}) * ({up} + 1.0)", 2)
