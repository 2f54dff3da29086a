"""Functions within one kernel, which call each other with plain pointers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from ..ir.decode import Expr
from ..ir.tensors import PrimFunc, index

Stmt = Any


def pointer(name: str) -> Expr:
    return tirx.Var(name, "handle")


def typed(address: Expr, dtype: str, scope: str = "global") -> Expr:
    return tirx.reinterpret(ir.PointerType(ir.PrimType(dtype), scope), address)


def by_address(func: PrimFunc) -> tuple[list[Expr], list[Stmt]]:
    """Its parameters with a pointer for each buffer, and the statements that place the buffers there."""
    params, declarations = [], []
    for param in func.params:
        params.append(pointer(str(param.name)) if tirx.is_buffer_var(param) else param)
        if tirx.is_buffer_var(param):
            declarations.append(tirx.DeclBuffer(param, data=typed(params[-1], str(param.dtype))))
    return params, declarations


def serial(variable: Expr, extent: Expr, body: Stmt) -> Stmt:
    return tirx.For(variable, index(0), extent, tirx.ForKind.SERIAL, body)


@dataclass(frozen=True)
class Routine:
    symbol: Any
    """A `GlobalVar` of the caller's module, or the name of a function in another object file."""
    parameters: tuple[str, ...]

    def __call__(self, arguments: Mapping[str, Expr]) -> Stmt:
        """A call that takes, from `arguments`, the ones that the routine has."""
        given = [arguments[name] for name in self.parameters]
        if isinstance(self.symbol, str):
            return tirx.Evaluate(tirx.call_extern("int32", self.symbol, *given))
        return tirx.Evaluate(ir.Call(self.symbol, given, ret_ty="int32"))


class Routines:
    def __init__(self) -> None:
        self.functions: dict[Any, PrimFunc] = {}

    def add(self, name: str, params: list[Expr], body: Stmt, public: bool = False) -> Routine:
        whole = tirx.SeqStmt([body, tirx.Return(tirx.const(0, "int32"))])
        attributes = {"s_tir": True, **({"global_symbol": name} if public else {})}
        symbol = ir.GlobalVar(name)
        self.functions[symbol] = tirx.PrimFunc(params, whole, ir.PrimType("int32")).with_attr(attributes)
        return Routine(symbol, tuple(str(param.name) for param in params))

    def add_lowered(self, name: str, func: PrimFunc, public: bool = False) -> Routine:
        params, declarations = by_address(func)
        return self.add(name, params, tirx.SeqStmt([*declarations, func.body]), public)


class SeparateRoutines(Routines):
    """Gives each loop nest to `compile_apart` as a module of its own, as soon as it has been lowered."""

    def __init__(self, compile_apart: Callable[[ir.IRModule], None]) -> None:
        super().__init__()
        self._compile_apart, self._count = compile_apart, 0

    def add_lowered(self, name: str, func: PrimFunc, public: bool = False) -> Routine:
        self._count += 1
        symbol, own = f"fmm_{name}_{self._count}", Routines()
        routine = own.add_lowered(symbol, func, public=True)
        self._compile_apart(ir.IRModule(own.functions))
        return Routine(symbol, routine.parameters)
