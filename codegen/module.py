"""A kernel as one TVM module: its routines, and its entry points for Python and for C."""

from math import prod
from typing import Any

import tvm
from tvm import ir, tirx

from ..ir.definition import index
from ..targets.cpu import Cpu
from .driver import Driver
from .routines import Routines, pointer, typed


def kernel_module(driver: Driver, name: str) -> Any:
    """It exports `name` in tvm-ffi's convention, and `name_workspace(m, &size)` and `name_run(m, workspace, ...)` in C's."""
    routines, matmul = Routines(), driver.matmul
    multiply = driver.add_routines(routines, [])

    m, answer, size = tirx.Var("m", "int64"), pointer("size"), tirx.decl_buffer((1,), "int64", "size", layout=None)
    store = [tirx.DeclBuffer(size, data=typed(answer, "int64")), tirx.BufferStore(size, driver.workspace_size(m), [0])]
    routines.add(f"{name}_workspace", [m, answer], tirx.SeqStmt(store), public=True)

    m, given = tirx.Var("m", "int64"), {name: pointer(name) for name in ("workspace", *matmul.arguments)}
    run = routines.add(
        f"{name}_run", [m, *given.values()], multiply({**given, "first": index(0), "rows": m}), public=True
    )

    m, workspace = tirx.Var("m", "int64"), pointer("workspace")
    shapes = {
        "x": ((m, index(matmul.row_units)), matmul.a.storage),
        "w": ((index(prod(matmul.b.shape)),), matmul.b.format.storage),
        **{name: ((index(factor.size),), factor.storage) for name, factor in matmul.factors.items()},
        "y": ((m, index(matmul.n)), matmul.out.storage),
    }
    tensors = {name: tirx.decl_buffer(*shape, name, data_alignment=1, layout=None) for name, shape in shapes.items()}
    addresses = {name: tirx.reinterpret("handle", buffer.data) for name, buffer in tensors.items()}
    no_memory = ir.StringImm("MemoryError"), [ir.StringImm("there is no memory for the kernel's workspace")]
    body = [
        tirx.Bind(workspace, tirx.call_extern("handle", "fmm_allocate", driver.workspace_size(m))),
        tirx.AssertStmt(tirx.Not(tirx.isnullptr(workspace)), *no_memory),
        run({**addresses, "workspace": workspace, "m": m}),
        tirx.Evaluate(tirx.call_extern("int32", "fmm_release", workspace)),
    ]
    entry = tirx.PrimFunc(list(tensors.values()), tirx.SeqStmt(body)).with_attr({"global_symbol": name, "s_tir": True})
    return tvm.IRModule({**routines.functions, ir.GlobalVar(name): entry})


def to_llvm(module: Any, cpu: Cpu, name: str) -> Any:
    target = tvm.target.Target(cpu.llvm_options)
    module = tirx.transform.BindTarget(target.with_host(target))(module)
    module = tirx.transform.ConvertSSA()(tirx.transform.UnrollLoop()(module))
    # Only the entry point is packed. The routines keep C's convention, and their tiles stay on the stack.
    entry = tvm.IRModule({module.get_global_var(name): module[name]})
    module.update(tirx.transform.LowerTVMBuiltin()(tirx.transform.MakePackedAPI()(entry)))
    return tvm.get_global_func("target.build.llvm")(tirx.transform.LowerIntrin()(module), target)
