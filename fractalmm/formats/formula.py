"""What an epilogue computes, as text that files hold. Reading it runs nothing: it is only parsed."""

import ast
import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from ..errors import ArgumentError

MOST_OPERANDS = 4
FUNCTIONS = {"exp": 1, "tanh": 1, "erf": 1, "sigmoid": 1, "sqrt": 1, "abs": 1, "min": 2, "max": 2, "where": 3}
"""With the number of arguments that each takes."""
CONDITIONS = ("<", "<=", "==", "and", "or", "not")
_SYMBOLS = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.And: "and",
    ast.Or: "or",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}
_INPUT = re.compile(rf"t[01]|a[0-{MOST_OPERANDS - 1}]")
_LONGEST, _MOST_STEPS = 8192, 200

Step = tuple[str, tuple[int, ...]]
"""An operation on earlier steps. One with no arguments is a total (t0, t1), an operand (a0, ...) or a float32."""


@dataclass(frozen=True)
class Formula:
    steps: tuple[Step, ...]
    """The last is the result."""

    @cached_property
    def inputs(self) -> set[str]:
        return {name for name, _ in self.steps if _INPUT.fullmatch(name)}

    def evaluate[Value](self, rule: Callable[..., Value], share: Callable[[Value], Value] = lambda v: v) -> Value:
        """`rule(name, *arguments)` gives each step's value, and `share` sees those that are used more than once."""
        uses, values = Counter(at for _, arguments in self.steps for at in arguments), list[Value]()
        for number, (name, arguments) in enumerate(self.steps):
            value = rule(name, *(values[at] for at in arguments))
            values.append(share(value) if arguments and uses[number] > 1 else value)
        return values[-1]

    @cached_property
    def text(self) -> str:
        """The same for any two ways of writing the same steps."""
        lines: list[str] = []

        def written(name: str, *arguments: str) -> str:
            if name in FUNCTIONS or not arguments:
                return f"{name}({', '.join(arguments)})" if arguments else name
            return f"(not {arguments[0]})" if name == "not" else f"({f' {name} '.join(arguments)})"

        def named(text: str) -> str:
            lines.append(f"v{len(lines)} = {text}")
            return f"v{len(lines) - 1}"

        result = self.evaluate(written, named)
        return "; ".join(ast.unparse(ast.parse(line)) for line in (*lines, result))


class _Parser:
    def __init__(self, definitions: dict[str, ast.expr]) -> None:
        self._definitions, self._known, self.steps = definitions, dict[str, int](), dict[Step, int]()

    def _step(self, name: str, *arguments: int) -> int:
        for place, at in enumerate(arguments):
            wanted = name in CONDITIONS[3:] or (name, place) == ("where", 0)
            if (list(self.steps)[at][0] in CONDITIONS) != wanted:
                raise ValueError(f"{name} needs a {'condition' if wanted else 'number'} there")
        if len(self.steps) > _MOST_STEPS:
            raise ValueError(f"it has over {_MOST_STEPS} steps")
        return self.steps.setdefault((name, arguments), len(self.steps))

    def _number(self, value: float) -> int:
        with np.errstate(over="ignore"):
            return self._step(str(np.float32(value)))

    def _binary(self, symbol: str, a: ast.expr, b: ast.expr) -> int:
        if symbol in (">", ">="):
            return self._binary(symbol.replace(">", "<"), b, a)
        if symbol == "!=":
            return self._step("not", self._binary("==", a, b))
        return self._step(symbol, self.visit(a), self.visit(b))

    def visit(self, node: ast.expr) -> int:
        match node:
            case ast.Constant(int(value) | float(value)):
                return self._number(value)
            case ast.Name("inf" | "nan" as name):
                return self._step(name)
            case ast.UnaryOp(ast.USub(), ast.Constant(int(value) | float(value))):
                return self._number(-value)
            case ast.UnaryOp(ast.USub(), ast.Name("inf")):
                return self._number(-math.inf)
            case ast.UnaryOp(ast.USub(), operand):
                return self._step("*", self.visit(operand), self._number(-1))
            case ast.UnaryOp(ast.Not(), operand):
                return self._step("not", self.visit(operand))
            case ast.Name(name) if _INPUT.fullmatch(name):
                return self._step(name)
            case ast.Name(name) if name in self._known:
                return self._known[name]
            case ast.Name(name) if name in self._definitions:
                self._known[name] = self.visit(self._definitions.pop(name))
                return self._known[name]
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) | ast.BoolOp(op, [a, b]) if type(op) in _SYMBOLS:
                return self._binary(_SYMBOLS[type(op)], a, b)
            case ast.BoolOp(op, [*others, b]):
                return self._binary(_SYMBOLS[type(op)], ast.BoolOp(op, others), b)
            case ast.Call(ast.Name(name), arguments, []) if FUNCTIONS.get(name) == len(arguments):
                return self._step(name, *map(self.visit, arguments))
        raise ValueError(f"{ast.unparse(node)[:60]!r} is not part of that language")


def _definitions(statements: list[ast.stmt]) -> dict[str, ast.expr]:
    found = {}
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], value) if name not in found and not _INPUT.fullmatch(name):
                found[name] = value
            case _:
                raise ValueError(f"{ast.unparse(statement)[:60]!r} does not give a value to a new name")
    return found


@lru_cache(1024)
def parse(text: str) -> Formula:
    try:
        if len(text) > _LONGEST:
            raise ValueError(f"it has over {_LONGEST} characters")
        *before, last = ast.parse(text.strip()).body or [ast.Pass()]
        if not isinstance(last, ast.Expr):
            raise ValueError("it does not end with an expression")
        parser = _Parser(_definitions(before))
        parser.visit(last.value)
        if (steps := tuple(parser.steps))[-1][0] in CONDITIONS:
            raise ValueError("its result is a condition, where it needs a number")
    except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError) as error:
        raise ArgumentError(
            f"epilogue is {text[:80]!r}, but {getattr(error, 'msg', error)}. A formula has the totals t0 and t1, the "
            f"operands a0 to a{MOST_OPERANDS - 1}, numbers, + - * /, comparisons, and {', '.join(FUNCTIONS)}."
        ) from error
    return Formula(steps)
