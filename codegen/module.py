"""A kernel as one TVM module: its routines, and its entry points for C and for Python."""

from math import prod
from typing import Any, Protocol

import tvm
from tvm import ir, s_tir, tirx

from ..ir.collective import gather_and_multiply
from ..ir.decode import Expr
from ..ir.definition import index
from ..ir.matmul import Matmul
from ..targets.cpu import Cpu
from .collective import Pipeline, lower_all_gather
from .lower import run_passes
from .routines import Routine, Routines, Stmt, by_address, pointer, typed


class Driver(Protocol):
    def workspace_size(self, rows: Expr) -> Expr:
        """The bytes needed by a call on up to `rows` rows."""

    def add_routines(self, routines: Routines) -> Routine:
        """Adds `matmul(first, rows, workspace, x, y, ...)`, where x and y point at row 0."""


def kernel_module(matmul: Matmul, driver: Driver | None, name: str, on_gpu: bool = False) -> Any:
    """It exports `name_workspace`, `name_run` and `name_at` in C's convention, and for a CPU `name` in tvm-ffi's.

    `name_at` takes what Python passes as addresses, and then the workspace and, `on_gpu`, a launcher.
    There is no driver if there are no columns: an AllGather then has only its gathering to do.
    """
    routines = Routines()
    multiply = driver.add_routines(routines) if driver else None

    def workspace_size(rows: Expr) -> Expr:
        return driver.workspace_size(rows) if driver else index(0)

    rows, answer, size = tirx.Var("rows", "int64"), pointer("size"), tirx.decl_buffer((1,), "int64", layout=None)
    store = [tirx.DeclBuffer(size, data=typed(answer, "int64")), tirx.BufferStore(size, workspace_size(rows), [0])]
    routines.add(f"{name}_workspace", [rows, answer], tirx.SeqStmt(store), public=True)

    given = {name: pointer(name) for name in ("workspace", *matmul.arguments, *["launcher"] * on_gpu)}
    if matmul.ranks:
        run = _add_collective(routines, matmul, multiply, given, name)
    else:
        assert multiply
        m = tirx.Var("m", "int64")
        body = multiply({**given, "first": index(0), "rows": m})
        run = routines.add(f"{name}_run", [m, *given.values()], body, public=True)
    _, scalars, sizes = _interface(matmul)
    arguments = scalars | {name: pointer(name) for name in (*sizes, "workspace", *["launcher"] * on_gpu)}
    routines.add(f"{name}_at", list(arguments.values()), run(arguments), public=True)
    entry = {} if on_gpu else {ir.GlobalVar(name): _entry(matmul, run, workspace_size, name)}
    return tvm.IRModule(routines.functions | entry)


def _add_collective(
    routines: Routines, matmul: Matmul, multiply: Routine | None, given: dict[str, Expr], name: str
) -> Routine:
    assert matmul.ranks
    func = gather_and_multiply(matmul)
    params, declarations = by_address(func)
    rank, chunk_rows, transport = tirx.Var("rank", "int64"), tirx.Var("chunk_rows", "int64"), pointer("transport")
    pipeline = Pipeline(matmul.ranks, rank, chunk_rows, transport, given.get("launcher"))
    arguments = given | {str(param.name): param for param in (*params, rank, chunk_rows, transport)}

    def on_rows(first: Expr, count: Expr) -> Stmt:
        return multiply({**arguments, "first": first, "rows": count}) if multiply else tirx.Evaluate(0)

    lowered = run_passes(
        func,
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.LowerOpaqueBlock(),
        lower_all_gather(pipeline, on_rows),
    )
    body = tirx.SeqStmt([*declarations, lowered.body])
    return routines.add(f"{name}_run", list(arguments.values()), body, public=True)


def _interface(matmul: Matmul) -> tuple[Expr, dict[str, Expr], dict[str, tuple[Expr, str]]]:
    """The number of rows, and what Python passes: some scalars, and arrays of these sizes and types."""
    ranks = matmul.ranks
    rows = ranks.count * ranks.rows if ranks else tirx.Var("m", "int64")
    scalars = {"m": rows}
    sizes = {"x": (rows * matmul.row_units, matmul.a.storage)}
    if ranks:
        scalars = {"ranks": ranks.count, "shard_rows": ranks.rows}
        scalars |= {name: tirx.Var(name, "int64") for name in ("rank", "chunk_rows")} | {
            "transport": pointer("transport")
        }
        sizes["x_shard"] = ranks.rows * matmul.row_units, matmul.a.storage
    sizes["w"] = prod(matmul.b.shape), matmul.b.format.storage
    for argument, factor in matmul.factors.items():
        sizes[argument] = factor.size, factor.storage
        if factor.shard_size is not None:
            sizes[f"{argument}_shard"] = factor.shard_size, factor.storage
    sizes["y"] = rows * matmul.n, matmul.out.storage
    return rows, scalars, sizes


def _entry(matmul: Matmul, run: Routine, workspace_size: Any, name: str) -> Any:
    """It checks each array's type and size, so that nothing that Python passes can lead `run` out of bounds."""
    rows, scalars, sizes = _interface(matmul)
    tensors = {
        name: tirx.decl_buffer((index(0) + size,), dtype, name, data_alignment=1, layout=None)
        for name, (size, dtype) in sizes.items()
    }
    addresses = {name: tirx.reinterpret("handle", buffer.data) for name, buffer in tensors.items()}
    workspace = pointer("workspace")
    no_memory = ir.StringImm("MemoryError"), [ir.StringImm("there is no memory for the kernel's workspace")]
    body = [
        tirx.Bind(workspace, tirx.call_extern("handle", "fmm_allocate", workspace_size(rows))),
        tirx.AssertStmt(tirx.Not(tirx.isnullptr(workspace)), *no_memory),
        run({**addresses, **scalars, "workspace": workspace}),
        tirx.Evaluate(tirx.call_extern("int32", "fmm_release", workspace)),
    ]
    params = [*scalars.values(), *tensors.values()]
    return tirx.PrimFunc(params, tirx.SeqStmt(body)).with_attr({"global_symbol": name, "s_tir": True})


def to_llvm(module: Any, cpu: Cpu, packed: str | None) -> Any:
    target = tvm.target.Target(cpu.llvm_options)
    module = tirx.transform.BindTarget(target.with_host(target))(module)
    module = tirx.transform.ConvertSSA()(tirx.transform.UnrollLoop()(module))
    # Only the entry point is packed. The routines keep C's convention, and their tiles stay on the stack.
    if packed:
        entry = tvm.IRModule({module.get_global_var(packed): module[packed]})
        module.update(tirx.transform.LowerTVMBuiltin()(tirx.transform.MakePackedAPI()(entry)))
    return tvm.get_global_func("target.build.llvm")(tirx.transform.LowerIntrin()(module), target)
