"""From a user's function of TE expressions to the text of its formula."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from numbers import Real
from typing import Any
from unittest.mock import patch

from tvm import ir, tirx
from tvm.error import InternalError

from ..errors import ArgumentError
from ..formats.formula import FUNCTIONS
from .decode import Expr

_SYMBOLS = {
    tirx.Add: "+",
    tirx.Sub: "-",
    tirx.Mul: "*",
    tirx.Div: "/",
    tirx.And: "and",
    tirx.Or: "or",
    tirx.BitwiseAnd: "and",
    tirx.BitwiseOr: "or",
    tirx.LT: "<",
    tirx.LE: "<=",
    tirx.GT: ">",
    tirx.GE: ">=",
    tirx.EQ: "==",
    tirx.NE: "!=",
}
_RENAMED = {"fabs": "abs", "if_then_else": "where"}
_HIGHEST_POWER = 8
_CONTROL_FLOW = (
    "the epilogue makes a Python decision on a value, which is known only when the kernel runs. Write "
    "te.if_then_else(condition, a, b) for `if`, te.all and te.any for `and` and `or`, and te.min and te.max."
)
_REDUCTION = (
    "the epilogue has a reduction, but it sees one element at a time. Reduce y afterwards, or pass what a reduction "
    "gave as an operand of shape (m, 1) or (n,)."
)
_NUMPY = (
    "the epilogue has a value of NumPy's or PyTorch's. Write float() around a number, and pass an array as an operand."
)
_ONE_AT_A_TIME = threading.RLock()


def _decide(original: Callable[..., Any], comparison: Any) -> bool:
    """TVM lets `if a == b` compare the expressions themselves, which would silently take one branch."""
    raise ArgumentError(_CONTROL_FLOW)


def _multiply(original: Callable[..., Any], a: Expr, b: Any) -> Expr:
    """TVM takes a product with zero for zero, which would lose an operand, and its NaN."""
    is_folded = isinstance(b, Real) and b == 0 and str(a.ty.dtype) == "float32"
    return tirx.Mul(a, tirx.const(float(b), "float32")) if is_folded else original(a, b)


@contextmanager
def _our_operators() -> Iterator[None]:
    """For this thread alone."""
    tracing, value = threading.get_ident(), tirx.Var("value", "float32")

    def patched(example: Any, name: str, ours: Callable[..., Any]) -> Any:
        kind = next(each for each in type(example).__mro__ if name in vars(each))
        original = getattr(kind, name)
        return patch.object(
            kind, name, lambda *given: ours(original, *given) if threading.get_ident() == tracing else original(*given)
        )

    with _ONE_AT_A_TIME, ExitStack() as stack:
        for comparison in (value == 0, value != 0):
            stack.enter_context(patched(comparison, "__bool__", _decide))
        for example, name in product((value, value + 1, tirx.exp(value)), ("__mul__", "__rmul__")):
            stack.enter_context(patched(example, name, _multiply))
        yield


def formula_of(function: Callable[[list[Expr], list[Expr]], Any], parts: int, operands: int) -> str:
    """`function` takes a list of totals and a list of operands."""
    inputs = [[tirx.Var(f"{letter}{i}", "float32") for i in range(n)] for letter, n in (("t", parts), ("a", operands))]
    try:
        with _our_operators():
            result = function(*inputs)
    except ArgumentError:
        raise
    except (TypeError, ValueError, AttributeError, InternalError) as error:
        if "and / or / not" in str(error):
            raise ArgumentError(_CONTROL_FLOW) from error
        if "reducer" in str(error) or getattr(error, "name", None) in ("sum", "mean", "max", "min"):
            raise ArgumentError(_REDUCTION) from error
        if "ffi.Tensor" in str(error):
            raise ArgumentError(_NUMPY) from error
        functions = ", ".join(f"te.{name}" for name in (*FUNCTIONS, "rsqrt", "power") if name != "where")
        raise ArgumentError(f"the epilogue fails on TE expressions ({error}). Use + - * /, and {functions}.") from error
    writer = _Writer({variable: str(variable.name) for each in inputs for variable in each})
    last = writer.name_of(result)
    return "; ".join([*writer.lines, last])


class _Writer:
    def __init__(self, names: dict[Expr, str]) -> None:
        self._names, self.lines = names, list[str]()

    def name_of(self, node: Any) -> str:
        node = node.asobject() if hasattr(node, "asobject") else node
        if isinstance(node, Real | tirx.FloatImm | tirx.IntImm):
            return str(float(getattr(node, "value", node)))
        if not isinstance(node, ir.Expr):
            raise ArgumentError(f"the epilogue gives a {type(node).__name__}, but must return one TE expression.")
        if node not in self._names:
            text = self._text(node)
            self._names[node] = f"v{len(self.lines)}"
            self.lines.append(f"{self._names[node]} = {text}")
        return self._names[node]

    def _text(self, node: Expr) -> str:
        of = self.name_of
        if isinstance(node, tirx.Reduce):
            raise ArgumentError(_REDUCTION)
        if type(node) in _SYMBOLS:
            return f"{of(node.a)} {_SYMBOLS[type(node)]} {of(node.b)}"
        if isinstance(node, tirx.Min | tirx.Max):
            return f"{type(node).__name__.lower()}({of(node.a)}, {of(node.b)})"
        if isinstance(node, tirx.Not | tirx.BitwiseNot):
            return f"not {of(node.a)}"
        if isinstance(node, tirx.Select):
            return f"where({of(node.condition)}, {of(node.true_value)}, {of(node.false_value)})"
        if isinstance(node, tirx.Cast) and str(node.value.ty.dtype) == "bool":
            return f"where({of(node.value)}, 1, 0)"
        if isinstance(node, tirx.Cast) and str(node.ty.dtype) == "float32":
            return of(node.value)
        if isinstance(node, ir.Call):
            return self._call(str(node.op.name).rpartition(".")[2], *map(of, node.args))
        raise ArgumentError(
            f"the epilogue has {str(node)[:60]}, but it computes in float32, from its own arguments alone. "
            "Pass any array as an operand, and choose y's type with out_dtype."
        )

    def _call(self, name: str, *arguments: str) -> str:
        if name == "rsqrt":
            return f"1 / sqrt({arguments[0]})"
        if name == "pow" and arguments[1] in [str(float(power)) for power in range(1, _HIGHEST_POWER + 1)]:
            return " * ".join(arguments[:1] * int(float(arguments[1])))
        if _RENAMED.get(name, name) not in FUNCTIONS:
            raise ArgumentError(
                f"the epilogue calls {name}, but may call only {', '.join(FUNCTIONS)}, rsqrt, and power up to the "
                f"{_HIGHEST_POWER}th. Write it with those."
            )
        return f"{_RENAMED.get(name, name)}({', '.join(arguments)})"
