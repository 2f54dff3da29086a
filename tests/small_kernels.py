"""Builds and runs functions of a few statements, for the tests of single passes and intrinsics."""

import ctypes
import platform
import shutil
import subprocess

import emulation
import numpy as np
import pytest
import tvm
from support import require
from tvm import ir, tirx

from fractalmm import targets
from fractalmm.codegen import build, toolchain
from fractalmm.codegen.cuda.source import cuda_source, device_module
from fractalmm.codegen.cuda.toolchain import device_code
from fractalmm.codegen.rewriting import collect
from fractalmm.codegen.routines import Routines
from fractalmm.ir.tensors import index


def buffer(name, shape, dtype="float32", scope="global"):
    return tirx.decl_buffer(list(map(index, shape)), dtype, name, scope=scope, data_alignment=1, layout=None)


def loop(variable, extent, *body, kind=tirx.ForKind.SERIAL):
    return tirx.For(variable, index(0), index(extent), kind, tirx.stmt_seq(*body))


def function(params, *body):
    return tirx.PrimFunc(params, tirx.stmt_seq(*body)).with_attr("s_tir", True)


def calls(node):
    """The names of the external functions that it calls, in order."""
    first = (call.args[0] for call in collect(node, ir.Call) if call.args)
    return [str(name.value) for name in first if isinstance(name, ir.StringImm)]


def run_on_cpu(cases, target="portable", routines=None):
    """Each case is a function and its arrays. It gives the arrays as each function leaves them."""
    machine, emulator = targets.CPUS[target].machine, []
    if machine == platform.machine():
        target = require(target)
    elif machine == "aarch64" and shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc"):
        emulator = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", "max"]
    else:
        pytest.skip(f"nothing here runs {machine} code")

    routines, main, data = routines or Routines(), [], bytearray()
    for number, (func, arrays) in enumerate(cases):
        name = f"case_{number}"
        addresses, declarations = [tirx.Var("address", "handle") for _ in arrays], []
        for param, address in zip(func.params, addresses, strict=True):
            kind = ir.PointerType(ir.PrimType(str(param.dtype)), param.scope())
            declarations.append(tirx.DeclBuffer(param, data=tirx.reinterpret(kind, address)))
        routines.add(name, addresses, tirx.SeqStmt([*declarations, func.body]), public=True)
        starts = []
        for array in arrays:
            starts.append(f"data + {len(data)}")
            data += array.tobytes() + bytes(-array.nbytes % 64)
        main.append(f"int {name}({', '.join(['void *'] * len(arrays))}); {name}({', '.join(starts)});")
    module = tirx.transform.FlattenBuffer()(tvm.IRModule(routines.functions))
    llvm = build.to_llvm(tirx.transform.VectorizeLoop()(module), targets.resolve(target, set()))
    with toolchain.scratch_folder() as folder:
        (folder / "cases.o").write_bytes(build.object_code(llvm))
        (folder / "main.c").write_text(f"""
            #include <stdio.h>
            _Alignas(64) char data[{len(data)}];
            int fmm_plan(long tasks, long work) {{ return 0; }}
            long fmm_workers(long work) {{ return 3; }}
            int main(void) {{
              fread(data, sizeof data, 1, stdin);
              {" ".join(main)}
              fwrite(data, sizeof data, 1, stdout);
            }}
        """)
        toolchain.run_tool([*toolchain.compiler(machine), "main.c", "cases.o", "-lm", "-o", "cases"], folder)
        output, end = subprocess.check_output([*emulator, folder / "cases"], input=data), 0

    def take(like):
        nonlocal end
        start, end = end, end + like.nbytes + -like.nbytes % 64
        return np.frombuffer(output, like.dtype, like.size, start).reshape(like.shape)

    return [list(map(take, arrays)) for _, arrays in cases]


def run_on_gpu(memory, thread, threads, body, arguments, sizes=(), instructions=(), shared_bytes=0):
    """Runs one block of `body` on the emulated GPU, which changes the arrays among `arguments` in place."""
    body = memory.placed(body)
    axis = tirx.IterVar((0, threads), thread, tirx.IterVar.ThreadIndex, "threadIdx.x")
    body = tirx.AttrStmt(axis, "thread_extent", threads, tirx.stmt_seq(*memory.declarations, body))
    func = tirx.PrimFunc([*sizes, *memory.pointers.values()], body).with_attr("tirx.launch_bounds_min_blocks_per_sm", 1)
    gpu = targets.GPUS["cuda:sm_90a"]
    image = device_code(cuda_source(device_module({"small": func}, gpu), gpu, instructions), gpu.architecture)

    given = (arguments[str(param.name)] for param in func.params)
    values = [ctypes.c_int64(value if isinstance(value, int) else value.ctypes.data) for value in given]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    driver, (context, module, kernel) = emulation.driver(), (ctypes.c_void_p() for _ in range(3))
    statuses = [
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0),
        driver.cuCtxPushCurrent_v2(context),
        driver.cuModuleLoadData(ctypes.byref(module), image),
        driver.cuModuleGetFunction(ctypes.byref(kernel), module, b"small"),
        driver.cuLaunchKernel(kernel, 1, 1, 1, threads, 1, 1, shared_bytes, None, pointers, None),
        driver.cuCtxPopCurrent_v2(None),
    ]
    assert not any(statuses), statuses
