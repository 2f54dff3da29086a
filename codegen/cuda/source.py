"""Kernels as CUDA C++."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from ...ir.decode import Expr
from ...ir.tensors import PrimFunc
from ...targets.cuda import Gpu
from ...targets.cuda.instructions import PRELUDE, Multiply
from ..rewriting import collect

_NARROW = ("int8", "uint8", "int16", "uint16")


def _wrap_narrow_integers(node: Expr) -> Expr:
    """C computes these as int, and TVM does not cut the result back, as the decode rules need."""
    dtype = str(node.ty.dtype)
    return tirx.call_pure_extern(dtype, f"static_cast<{dtype}_t>", node) if dtype in _NARROW else node


def _without_short_circuit(node: Expr) -> Expr:
    """C's `&&` and `||` often become branches, each of which costs a warp as much as ten instructions."""
    if any(load.source.scope() != "local" for load in collect(node.b, tvm.ir.TensorLoad)):
        return node
    return tirx.call_pure_extern("bool", "fmm_both" if isinstance(node, tirx.And) else "fmm_either", node.a, node.b)


def _fold_reinterpret(call: Expr) -> Expr:
    """TVM would take the address of a constant."""
    if getattr(call.op, "name", "") != "tirx.reinterpret" or not isinstance(call.args[0], tirx.FloatImm | tirx.IntImm):
        return call
    constant, dtype = call.args[0], str(call.ty.dtype)
    return tirx.const(np.array(constant.value, str(constant.ty.dtype)).view(dtype).item(), dtype)


def _with_statements_for_names(store: Any) -> Any:
    """TVM would write out what a Let stands for at each of its uses."""
    if not isinstance(store.value, tirx.Let):
        return store
    rest = _with_statements_for_names(tirx.BufferStore(store.buffer, store.value.body, store.indices))
    return tirx.SeqStmt([tirx.Bind(store.value.var, store.value.value), rest])


def device_module(kernels: Mapping[str, PrimFunc], gpu: Gpu) -> Any:
    target = tvm.target.Target({"kind": "cuda", "arch": gpu.architecture})
    launch = {"calling_conv": tvm.ir.CallingConv.DEVICE_KERNEL_LAUNCH, "target": target}
    functions = {
        name: func.with_body(
            tvm_ffi.structural_map(func.body, (tirx.BufferStore, _with_statements_for_names))
        ).with_attr({**launch, "global_symbol": name})
        for name, func in kernels.items()
    }
    return tirx.transform.ConvertSSA()(tvm.IRModule(functions))


def cuda_source(module: Any, gpu: Gpu, instructions: Iterable[Multiply]) -> str:
    changes = [
        ((tirx.Add, tirx.Sub, tirx.Mul, tirx.LShift), _wrap_narrow_integers),
        ((tirx.And, tirx.Or), _without_short_circuit),
        (tvm.ir.Call, _fold_reinterpret),
    ]
    wrapped = {
        name: func.with_body(tvm_ffi.structural_map(func.body, changes))
        for name, func in tirx.transform.LowerIntrin()(module).functions.items()
    }
    target = tvm.target.Target({"kind": "cuda", "arch": gpu.architecture})
    kernels = (
        tvm.get_global_func("target.build.cuda")(tvm.IRModule(wrapped), target).inspect_source("cuda")
        if wrapped
        else ""
    )
    kernels = "".join(kernels.partition('extern "C"')[1:])  # what comes before is helpers that these do not use
    return "\n".join([PRELUDE, *dict.fromkeys(instruction.wrapper for instruction in instructions), kernels])
