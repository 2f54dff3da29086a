"""A case as a call through one of the interfaces. Each call takes the next copy of the weights."""

import copy
import ctypes
import platform
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fractalmm as fm
from fractalmm import aclnn
from fractalmm.formats.table import FORMATS
from fractalmm.operators import Operator
from fractalmm.torch import QuantLinear, npu_all_gather_quant_mm, npu_weight_quant_batchmatmul
from fractalmm.torch.nz import NzTensor
from fractalmm.torch.tensors import tensor_of
from fractalmm.tuning.measure import Call

from .cases import NATIVE_INTERFACES

_EXPORTS = tempfile.TemporaryDirectory(prefix="fractalmm-sweep-")
_CARRIERS = {"int32": torch.int32, "float32": torch.float32, None: torch.uint8}


def _exported(op: Operator) -> Path:
    return fm.export({"op": op}, Path(tempfile.mkdtemp(dir=_EXPORTS.name), "kernels"), [fm.compile(op).target])


def _tensor(packed: fm.Packed) -> Any:
    """As torch_npu's functions take it."""
    dtype = getattr(torch, packed.dtype) if packed.dtype != "hifloat8" and packed.format.bits > 4 else None
    dtype = dtype or _CARRIERS[packed.format.carrier]
    if packed.layout == "nz":
        return NzTensor.of(packed, dtype)
    lines = tensor_of(packed.data.view(np.uint8)).view(dtype)
    return lines.T if packed.transposed else lines


def _two_phases(first: Callable[..., Any], second: Callable[..., int], y: np.ndarray) -> Callable[..., np.ndarray]:
    workspace = np.ones(32 << 20, np.uint8)

    def call(*arguments: Any) -> np.ndarray:
        status, size, executor = first(*arguments)
        if status or second(workspace, size, executor, None):
            raise RuntimeError(aclnn.get_recent_err_msg())
        return y

    return call


def _from_c(op: fm.WeightQuantMatmul, x: np.ndarray, weights: list[Any], extras: list[Any], y: np.ndarray) -> Call:
    """Through ctypes, whose two calls add about a microsecond."""
    library = ctypes.CDLL(str(_exported(op) / "lib" / platform.machine() / "libkernels.so"))
    size, executor, workspace = ctypes.c_uint64(), ctypes.create_string_buffer(256), np.ones(32 << 20, np.uint8)

    def addresses(*arrays: Any) -> list[Any]:
        return [array.ctypes.data_as(ctypes.c_void_p) for array in arrays if array is not None]

    rest = ctypes.c_int64(len(x)), ctypes.byref(size), executor
    rotation = cycle([(*addresses(x, *w.arrays, *extras, y), *rest) for w in weights])
    first, second, (memory,) = library.kernels_op_get_workspace_size, library.kernels_op, addresses(workspace)

    def call() -> np.ndarray:
        if first(*next(rotation)) or second(memory, size, executor, None):
            raise RuntimeError("the C interface refused the call")
        return y

    return call


def _function(op: Operator, interface: str) -> Callable[..., Any]:
    """It takes the arguments of `op`'s kernel."""
    if interface != "function":
        return fm.load(_exported(op)).op if interface == "export" else fm.compile(op)
    reduce = fm.matmul_reduce_scatter if getattr(op, "scatter", False) else fm.matmul_all_reduce
    functions: dict[type, Any] = {
        fm.WeightQuantMatmul: fm.weight_quant_matmul,
        fm.GroupedMatmul: fm.grouped_matmul,
        fm.AllGatherWeightQuantMatmul: fm.all_gather_matmul,
        fm.WeightQuantMatmulReduce: reduce,
    }
    function = functions[type(op)]
    return partial(function, activations="int8") if getattr(op, "activations", None) else function


def native_call(op: Operator, interface: str, arguments: dict[str, Any], copies: int, comm: Any = None) -> Call:
    """For any operator on a quantised weight."""
    function, cold = _function(op, interface), cycle([copy.deepcopy(arguments["w"]) for _ in range(copies)])
    x, rest = (
        arguments["x"],
        {key: each for key, each in arguments.items() if key not in ("x", "w") and each is not None},
    )
    if op.gathered:
        return lambda: function(x, next(cold), comm, **rest, gather_out=False)[0]
    if op.is_collective():
        return lambda: function(x, next(cold), comm, **rest)
    return lambda: function(x, next(cold), **rest)


def layers_for(op: fm.WeightQuantMatmul, arguments: dict[str, Any], copies: int) -> tuple[list[Any], list[Any]]:
    """Copies of a `QuantLinear`, and its arguments."""
    given = [tensor_of(arguments["x"])]
    if epilogue := arguments.get("epilogue"):
        given.append(replace(epilogue, operands=tuple(map(tensor_of, epilogue.operands))))
    w, bias = arguments["w"], tensor_of(arguments["bias"])
    return [QuantLinear(w, bias, activations=op.activations) for _ in range(copies)], given


def weight_quant_call(op: fm.WeightQuantMatmul, interface: str, arguments: dict[str, Any], copies: int) -> Call:
    if interface in NATIVE_INTERFACES:
        return native_call(op, interface, arguments, copies)
    if interface == "QuantLinear":
        built, given = layers_for(op, arguments, copies)
        layers = cycle(built)
        return lambda: next(layers)(*given)
    x, w, bias, quant_scale = (arguments[name] for name in ("x", "w", "bias", "quant_scale"))
    weights, y = [copy.deepcopy(w) for _ in range(copies)], np.empty((len(x), op.n), FORMATS[op.out].dtype)
    if interface == "C":
        return _from_c(op, x, weights, [bias, quant_scale], y)
    if interface == "two-phase":
        both = _two_phases(aclnn.weight_quant_batch_matmul_nz_get_workspace_size, aclnn.weight_quant_batch_matmul_nz, y)
        parts = cycle([(each.packed, each.scale, each.offset) for each in weights])
        return lambda: both(x, *next(parts), quant_scale, None, bias, op.group_size, y)
    rows, bias, quant_scale = map(tensor_of, (x, bias, quant_scale))
    parts = cycle([(_tensor(each.packed), tensor_of(each.scale), tensor_of(each.offset)) for each in weights])
    return lambda: npu_weight_quant_batchmatmul(rows, *next(parts), quant_scale, None, bias, op.group_size)


def all_gather_call(op: fm.AllGatherMatmul, interface: str, arguments: dict[str, Any], comm: Any, copies: int) -> Call:
    x1, bias, x1_scale = (arguments[name] for name in ("x1", "bias", "x1_scale"))
    weights = [copy.deepcopy((arguments["x2"], arguments["x2_scale"])) for _ in range(copies)]
    if interface == "npu":
        weights = [(_tensor(x2), tensor_of(x2_scale)) for x2, x2_scale in weights]
        rows, label = _tensor(x1), "hifloat8" if op.x1 == "hifloat8" else None
        options = {"bias": tensor_of(bias), "x1_scale": tensor_of(x1_scale), "y_dtype": getattr(torch, op.out)}
        options |= {"x1_dtype": label, "x2_dtype": label, "gather_output": False}

        def call(x2: Any, x2_scale: Any) -> Any:
            return npu_all_gather_quant_mm(rows, x2, comm, comm.size, x2_scale=x2_scale, **options)[0]

    elif interface == "two-phase":
        y = np.empty((comm.size * x1.shape[0], op.n), FORMATS[op.out].dtype)
        both = _two_phases(aclnn.all_gather_matmul_v2_get_workspace_size, aclnn.all_gather_matmul_v2, y)

        def call(x2: Any, x2_scale: Any) -> Any:
            return both(x1, x2, bias, x1_scale, x2_scale, None, 0, comm, 0, 0, 1, 0, "ai_cpu", y, None, None)

    else:
        function: Any = fm.load(_exported(op)).op if interface == "export" else fm.compile(op)
        function, out = (fm.all_gather_matmul, [op.out]) if interface == "function" else (function, [])

        def call(x2: Any, x2_scale: Any) -> Any:
            return function(x1, x2, comm, bias, x1_scale, x2_scale, *out, gather_out=False)[0]

    cold = cycle(weights)
    return lambda: call(*next(cold))
