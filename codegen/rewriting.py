"""What our passes do to statements."""

from collections.abc import Callable, Iterable
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ..ir.decode import Expr
from .routines import Stmt

KEEP_IN_MEMORY = """
define i32 @fmm_keep_in_memory(ptr %buffer) alwaysinline {
  call void asm sideeffect "", "r,~{memory}"(ptr %buffer)
  ret i32 0
}
"""


def rebuilt(loop: Stmt, **changes: Any) -> Stmt:
    fields = {name: getattr(loop, name) for name in ("loop_var", "min", "extent", "kind", "body", "annotations")}
    return tirx.For(**{**fields, **changes})


def substitute(node: Any, variable: Expr, value: Expr) -> Any:
    return tvm_ffi.structural_map(node, (tirx.Var, lambda found: value if found.same_as(variable) else found))


def map_loops(body: Stmt, variables: Iterable[Expr], change: Callable[[Stmt], Stmt]) -> Stmt:
    """`body` with each loop over one of `variables` changed."""
    chosen = set(variables)
    return tvm_ffi.structural_map(body, (tirx.For, lambda loop: change(loop) if loop.loop_var in chosen else loop))


def keep_in_memory(body: Stmt, name: str = "") -> Stmt:
    """For the first buffer that `body` writes whose name starts so. It needs `KEEP_IN_MEMORY`."""
    stores: list[Stmt] = []
    tvm_ffi.structural_walk(body, (tirx.BufferStore, stores.append))
    buffer = next(store.buffer for store in stores if str(store.buffer.name).startswith(name))
    return tirx.Evaluate(tirx.call_extern("int32", "fmm_keep_in_memory", tirx.reinterpret("handle", buffer.data)))


def with_llvm(source: str, body: Stmt) -> Stmt:
    """`body`, able to call the functions in the LLVM IR `source`."""
    return tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(source), body)
