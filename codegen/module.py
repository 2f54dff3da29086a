"""A kernel as one TVM module: its routines, and the two functions that the native entry calls."""

from collections.abc import Iterable
from typing import Any, Protocol

import tvm
from tvm import s_tir, tirx

from ..ir.collective import gather_and_multiply
from ..ir.decode import Expr
from ..ir.matmul import Matmul
from ..ir.tensors import PrimFunc, index
from ..operators import Operator
from ..runtime.entry import Convention
from ..targets.cpu import Cpu
from .collective import Pipeline, lower_all_gather
from .lower import run_passes
from .routines import Routine, Routines, Stmt, by_address, pointer, typed


class Driver(Protocol):
    def stages(self) -> dict[str, PrimFunc]:
        """The TE, before it is scheduled."""

    def workspace_size(self, rows: Expr) -> Expr:
        """The bytes needed by a call on up to `rows` rows."""

    def add_routines(self, routines: Routines) -> Routine:
        """Adds a routine of `(first, rows, workspace, x, y, ...)`, where x and y point at row 0."""


def kernel_module(op: Operator, driver: Driver | None, name: str, on_gpu: bool = False) -> Any:
    """It exports `name_workspace` and `name_run`, in C's convention.

    There is no driver if there are no columns: an AllGather then has only its gathering to do.
    """
    routines = Routines()
    multiply = driver.add_routines(routines) if driver else None

    def workspace_size(rows: Expr) -> Expr:
        return driver.workspace_size(rows) if driver else index(0)

    rows, answer, size = tirx.Var("rows", "int64"), pointer("size"), tirx.decl_buffer((1,), "int64", layout=None)
    store = [tirx.DeclBuffer(size, data=typed(answer, "int64")), tirx.BufferStore(size, workspace_size(rows), [0])]
    routines.add(f"{name}_workspace", [rows, answer], tirx.SeqStmt(store), public=True)

    sizes = {name: tirx.Var(name, "int64") for name in ("m", "ranks", "rank", "chunk_rows")}
    given = {name: sizes[name] if name in sizes else pointer(name) for name in Convention.of(op).arguments}
    if op.is_collective():
        body = _collective(op.computation(), multiply, given, on_gpu)
    else:
        assert multiply
        body = multiply({**given, "first": index(0), "rows": given["m"]})
    routines.add(f"{name}_run", list(given.values()), body, public=True)
    return tvm.IRModule(routines.functions)


def _collective(matmul: Matmul, multiply: Routine | None, given: dict[str, Expr], on_gpu: bool) -> Stmt:
    """The variables of the collective's TE take the place of those `given` by the same names."""
    assert matmul.ranks
    func = gather_and_multiply(matmul)
    params, declarations = by_address(func)
    given |= {str(param.name): param for param in params if str(param.name) in given} | {"m": matmul.ranks.rows}
    launcher = given["launcher"] if on_gpu else None
    pipeline = Pipeline(matmul.ranks, given["rank"], given["chunk_rows"], given["transport"], launcher)
    arguments = given | {"shard_rows": matmul.ranks.rows}

    def on_rows(first: Expr, count: Expr) -> Stmt:
        return multiply({**arguments, "first": first, "rows": count}) if multiply else tirx.Evaluate(0)

    lowered = run_passes(
        func,
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.LowerOpaqueBlock(),
        lower_all_gather(pipeline, on_rows),
    )
    return tirx.SeqStmt([*declarations, lowered.body])


def module_of(functions: Iterable[tuple[Any, Any]]) -> Any:
    """For modules that must not import TVM before `ir` has, which keeps TVM's hooks out of the process."""
    return tvm.IRModule(dict(functions))


def to_llvm(module: Any, cpu: Cpu, packed: str | None = None) -> Any:
    target = tvm.target.Target(cpu.llvm_options)
    module = tirx.transform.BindTarget(target.with_host(target))(module)
    module = tirx.transform.ConvertSSA()(tirx.transform.UnrollLoop()(module))
    if packed:  # that function takes tvm-ffi's convention
        entry = tvm.IRModule({module.get_global_var(packed): module[packed]})
        module.update(tirx.transform.LowerTVMBuiltin()(tirx.transform.MakePackedAPI()(entry)))
    return tvm.get_global_func("target.build.llvm")(tirx.transform.LowerIntrin()(module), target)
