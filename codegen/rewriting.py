"""How our passes find and change statements."""

from collections.abc import Callable, Iterable
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx

from ..ir.decode import Expr
from ..schedules.scheduled import STAGE
from ..targets.declaration import Buffer
from .routines import Stmt

ACCESSES = ir.TensorLoad, tirx.BufferStore
KEEP_IN_MEMORY = """
define i32 @fmm_keep_in_memory(ptr %buffer) alwaysinline {
  call void asm sideeffect "", "r,~{memory}"(ptr %buffer)
  ret i32 0
}
"""


def missing(what: str) -> RuntimeError:
    """For when a schedule and a pass disagree. An error class of our own would not survive TVM's traversals."""
    return RuntimeError(f"a pass needs {what}, but the function has none. Its schedule must provide that.")


def rebuilt(loop: Stmt, **changes: Any) -> Stmt:
    fields = {name: getattr(loop, name) for name in ("loop_var", "min", "extent", "kind", "body", "annotations")}
    return tirx.For(**{**fields, **changes})


def substitute(node: Any, variable: Expr, value: Expr) -> Any:
    return tvm_ffi.structural_map(node, (tirx.Var, lambda found: value if found.same_as(variable) else found))


def renamed(loop: Stmt, **changes: Any) -> Stmt:
    """`rebuilt` with a variable of its own, so that it can stand beside `loop`."""
    variable = tirx.Var(str(loop.loop_var.name), loop.loop_var.ty)
    return rebuilt(loop, loop_var=variable, body=substitute(loop.body, loop.loop_var, variable), **changes)


def uses(node: Any, variable: Expr) -> bool:
    return any(map(variable.same_as, tirx.analysis.undefined_vars(node, [])))


def collect(node: Any, kinds: Any) -> list[Any]:
    """The nodes of these types within `node`, inner ones first."""
    found: list[Any] = []
    tvm_ffi.structural_walk(node, (kinds, found.append))
    return found


def map_loops(body: Stmt, variables: Iterable[Expr], change: Callable[[Stmt], Stmt]) -> Stmt:
    """`body` with each loop over one of `variables` changed. There must be one over each."""
    chosen, seen = set(variables), set()

    def visit(loop: Stmt) -> Stmt:
        seen.add(loop.loop_var)
        return change(loop) if loop.loop_var in chosen else loop

    changed = tvm_ffi.structural_map(body, (tirx.For, visit))
    if absent := chosen - seen:
        raise missing(f"a loop over {', '.join(sorted(str(variable.name) for variable in absent))}")
    return changed


def buffer_of(access: Any) -> Buffer:
    return access.buffer if isinstance(access, tirx.BufferStore) else access.source


def moved(access: Any, buffer: Buffer, *indices: Expr) -> Any:
    """The same load or store, of another element."""
    is_store = isinstance(access, tirx.BufferStore)
    return tirx.BufferStore(buffer, access.value, indices) if is_store else buffer[indices]


def distinct(nodes: Iterable[Any]) -> list[Any]:
    found: list[Any] = []
    for node in nodes:
        found += [node] * (not any(tvm_ffi.structural_equal(node, other) for other in found))
    return found


def with_value(body: Stmt, load: Expr, value: Expr) -> Stmt:
    """`body` with `value` wherever it has a load like this one."""
    return tvm_ffi.structural_map(body, (ir.TensorLoad, lambda at: value if tvm_ffi.structural_equal(at, load) else at))


def map_accesses(node: Any, change: Callable[[Any], Any]) -> Any:
    return tvm_ffi.structural_map(node, (ACCESSES, change))


def stage_buffers(body: Stmt, stages: Iterable[str]) -> dict[str, Buffer]:
    """The buffers of these stages, by the annotations on the blocks that write them, or on their allocations."""
    found = {
        str(node.annotations[STAGE]): node.writes[0].source if isinstance(node, s_tir.SBlock) else node.buffer
        for node in collect(body, (s_tir.SBlock, tirx.AllocBuffer))
        if STAGE in node.annotations
    }
    try:
        return {stage: found[stage] for stage in stages}
    except KeyError as error:
        raise missing(f"a buffer with the annotation {STAGE} = {error}") from None


def keep_in_memory(buffer: Buffer) -> Stmt:
    """Stops LLVM from holding the buffer in registers across this point. It needs `KEEP_IN_MEMORY`."""
    return tirx.Evaluate(tirx.call_extern("int32", "fmm_keep_in_memory", tirx.reinterpret("handle", buffer.data)))


def with_llvm(source: str, body: Stmt) -> Stmt:
    """`body`, able to call the functions in the LLVM IR `source`."""
    return tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(source), body)
