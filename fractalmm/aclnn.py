"""Both operators in CANN's two-phase form. They return a status instead of raising, and `get_recent_err_msg` says why.

Phase 1 checks the arguments and compiles. Phase 2 reads the inputs, so they may be filled in between.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from . import checks
from .errors import ArgumentError, CollectiveError, CompileError, DeviceError, UnsupportedDevice
from .formats.packing import Packed
from .formats.table import E8M0, FORMATS, FP4
from .formats.weights import QuantizedWeight
from .operators import AllGatherMatmul, Operator, WeightQuantMatmul
from .operators.all_gather_arguments import Bound, bind
from .operators.vendor import check_comm_mode, check_group_sizes, check_reserved, size_of_group
from .packaging.kernel_code import check_supported
from .packaging.sources import kernel_for
from .runtime.all_gather import AllGatherCaller
from .runtime.arrays import CACHE_LINE, as_array, common_device
from .runtime.cuda.driver import device_named
from .runtime.device_arrays import on_gpu
from .runtime.library import aligned_address
from .runtime.outputs import check_out
from .runtime.replay import Plans, Replays, look_at
from .runtime.tensor_memory import mark_written
from .runtime.weight_quant import WeightQuantCaller

ACLNN_SUCCESS = 0
ACLNN_ERR_PARAM_NULLPTR = 161001
ACLNN_ERR_PARAM_INVALID = 161002
ACLNN_ERR_RUNTIME_ERROR = 361001
ACLNN_ERR_INNER_TILING_ERROR = 561002

_recent = threading.local()


class _Missing(ArgumentError):
    """A required argument is None."""


_STATUSES: dict[type[Exception], int] = {
    _Missing: ACLNN_ERR_PARAM_NULLPTR,
    UnsupportedDevice: ACLNN_ERR_RUNTIME_ERROR,
    ArgumentError: ACLNN_ERR_PARAM_INVALID,
    CompileError: ACLNN_ERR_INNER_TILING_ERROR,
    **dict.fromkeys((CollectiveError, DeviceError, MemoryError), ACLNN_ERR_RUNTIME_ERROR),
}
_FAILURES = tuple(_STATUSES)


def get_recent_err_msg() -> str:
    """Why this thread's last failed call did."""
    return getattr(_recent, "message", "")


def _status_of(error: Exception) -> int:
    _recent.message = str(error)
    return next(status for kind, status in _STATUSES.items() if isinstance(error, kind))


def _required(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is None:
            raise _Missing(f"{name} is None, but is required.")


class _Plan(NamedTuple):
    """What phase 1 finds. It holds for any arguments of the same form."""

    op: Any
    device: str
    workspace_size: int
    run: Callable[..., Any]
    """From the arguments, their `look`, and the address of the `workspace`."""
    ranks: int = 0


_plans = Plans[_Plan]()


def _plan(op: Operator, device: str, rows: int, run: Callable[[Any], Callable[..., Any]]) -> _Plan:
    try:
        if device != "cpu":
            check_supported(device_named(device))
    except CompileError as error:
        raise UnsupportedDevice(str(error)) from error
    kernel = kernel_for(op, device, None)
    size = kernel.workspace_size(rows, device) if rows else 0
    return _Plan(op, device, size and size + CACHE_LINE - 1, run(kernel))


class Executor:
    """What phase 1 hands to phase 2. It runs once."""

    __slots__ = "_form", "_group", "_plan", "_unused"

    def __init__(self, plan: _Plan, form: Any, values: tuple[Any, ...], group: tuple[Any, ...]) -> None:
        self._plan, self._form, self._unused, self._group = plan, form, [values], group

    def _address(self, workspace: Any, size: Any) -> int:
        device, needed = self._plan.device, self._plan.workspace_size
        if type(size) is not int or size != needed:
            checks.integer("workspace_size", size, needed, sys.maxsize)
        if not needed:
            return 0
        if type(workspace) is not np.ndarray:
            _required(workspace=workspace)
            workspace = as_array("workspace", np.asarray(workspace) if isinstance(workspace, bytearray) else workspace)
        if workspace.device != device:
            raise ArgumentError(f"workspace is on {workspace.device}, but the output is on {device}. Move it there.")
        flags = workspace.flags
        if workspace.nbytes < size or not (flags.c_contiguous and flags.writeable):
            raise ArgumentError(f"workspace has {workspace.nbytes} bytes, but must be {size}, contiguous and writable.")
        return aligned_address(workspace)

    def run(self, workspace: Any, size: Any, stream: Any) -> None:
        address = self._address(workspace, size)
        handle = None if stream is None or self._plan.device == "cpu" else _handle_of(stream)
        try:
            values = self._unused.pop()
        except IndexError:
            raise ArgumentError("executor has run already. Call phase 1 again.") from None
        look = look_at(values)
        if look[0] != self._form:
            raise ArgumentError("an argument has changed its shape or type since phase 1. Call phase 1 again.")
        if handle is None:
            self._plan.run(*self._group, *values, look=look, workspace=address)
            return
        # Each library that has an argument may copy it, and must do that on the same stream.
        arrays = (on_gpu(value.data if isinstance(value, Packed) else value) for value in values)
        with ExitStack() as streams:
            for array in {type(array): array for array in arrays if array is not None}.values():
                streams.enter_context(array.on_stream(handle))
            self._plan.run(*self._group, *values, look=look, workspace=address)


def _handle_of(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", None))
    if handle is None:
        raise ArgumentError(f"stream is a {type(stream).__name__}, but must be a CUDA stream or None.")
    return int(handle)


def _first_phase(check: Callable[..., _Plan], values: tuple[Any, ...], *group: Any) -> tuple[int, int, Executor | None]:
    form = look_at(values)[0]
    try:
        plan = _plans.get(form)
        if plan is None or (group and size_of_group(*group) != plan.ranks):
            _plans.keep(form, plan := check(*group, *values))
    except _FAILURES as error:
        return _status_of(error), 0, None
    return ACLNN_SUCCESS, plan.workspace_size, Executor(plan, form, values, group)


def _second_phase(kind: type, workspace: Any, workspace_size: Any, executor: Any, stream: Any) -> int:
    try:
        if type(executor) is not Executor or type(executor._plan.op) is not kind:
            _required(executor=executor)
            raise ArgumentError("executor is not from this operator's phase 1. Pass the one that it returned.")
        executor.run(workspace, workspace_size, stream)
    except _FAILURES as error:
        return _status_of(error)
    return ACLNN_SUCCESS


def _matrix(argument: str, value: Any) -> Any:
    matrix = value if isinstance(value, Packed) else as_array(argument, value)
    if len(matrix.shape) != 2:
        raise ArgumentError(f"{argument} has shape {matrix.shape}, but must have two axes. Reshape it.")
    return matrix


def weight_quant_batch_matmul_nz_get_workspace_size(
    x: Any,
    weight: Any,
    antiquant_scale: Any,
    antiquant_offset: Any,
    quant_scale: Any,
    quant_offset: Any,
    bias: Any,
    antiquant_group_size: int,
    y: Any,
) -> tuple[int, int, Executor | None]:
    """Gives `(status, workspace_size, executor)`. `weight` is a FRACTAL_NZ `Packed`, and optional ones may be None."""
    arrays = x, weight, antiquant_scale, antiquant_offset, bias, quant_scale, quant_offset
    return _first_phase(_check_weight_quant, (*arrays, antiquant_group_size, y))


def _check_weight_quant(*values: Any) -> _Plan:
    x, weight, scale, offset, bias, quant_scale, quant_offset, group_size, y = values
    _required(x=x, weight=weight, antiquant_scale=scale, y=y)
    rows = _matrix("x", as_array("x", x))
    w = QuantizedWeight(weight, scale, offset, checks.integer("antiquant_group_size", group_size, 0))
    checks.dtype_name("x", rows.dtype, ("float16", "bfloat16"))
    checks.dtype_name("weight", w.dtype, ("int8", "int4", FP4))
    op = WeightQuantMatmul.like(rows, w, bias, quant_scale, quant_offset)
    checks.dtype_name("antiquant_scale", op.scale, (op.x, E8M0))
    checks.dtype_name("antiquant_offset", op.offset or op.x, (op.x,))
    optional = {"bias": bias, "quant_scale": quant_scale, "quant_offset": quant_offset}
    common_device({"x": rows, "weight": w.scale} | {k: as_array(k, v) for k, v in optional.items() if v is not None})
    check_out("y", y, (len(rows), op.n), FORMATS[op.out].dtype, rows)
    return _plan(op, rows.device, len(rows), lambda kernel: Replays(partial(_run_weight_quant, kernel)))


def _run_weight_quant(kernel: Any, x: Any, weight: Any, scale: Any, offset: Any, *rest: Any) -> Any:
    bias, quant_scale, quant_offset, group_size, y, launch = rest
    w = QuantizedWeight(weight, scale, offset, group_size)
    return WeightQuantCaller(kernel.entry)(x, w, bias, quant_scale, quant_offset, y, launch)


def weight_quant_batch_matmul_nz(workspace: Any, workspace_size: int, executor: Any, stream: Any) -> int:
    """Writes y, and gives a status. `workspace` is any array of that many bytes on y's device."""
    return _second_phase(WeightQuantMatmul, workspace, workspace_size, executor, stream)


def _check_as_the_vendor_does(bound: Bound, bias: Any, scales: dict[str, Any]) -> None:
    """The native call also takes 16-bit and scalar scales, uint8 for E8M0, and a bias with two axes."""
    op = bound.op
    if bias is not None:
        checks.shape("bias", as_array("bias", bias), ((op.n,),), f"n={op.n}", "Pass one element per column.")
    for name, scale in scales.items():
        if scale is not None:
            array = as_array(name, scale)
            if array.itemsize < 8 or not op.packed_scale:
                checks.dtype_name(name, array.dtype, (op.scale_type,))
            checks.shape(name, array, (array.shape or (1,),), f"{op.mode} mode", "Give it an axis.")


def _gathered_storage(gather_out: Any, op: AllGatherMatmul, y: Any) -> Any:
    """Where in `gather_out` the gathered bytes go, or None if they are not wanted."""
    rows, plain = len(y), gather_out is not None and not isinstance(gather_out, Packed)
    given = as_array("gather_out", gather_out) if plain else gather_out
    if given is None or 0 in given.shape:
        return None
    if isinstance(given, Packed):
        if (given.dtype, given.shape, given.layout, given.transposed) != (op.x1, (rows, op.k), "nd", False):
            raise ArgumentError(f"gather_out is {given}, but must be {op.x1} {rows, op.k}, ND.")
        return check_out("gather_out", given.data, given.data.shape, given.data.dtype, y)
    if FORMATS[op.x1].bits == 4 or op.x1 == "hifloat8":
        raise ArgumentError(f"gather_out is an array, but for {op.x1} it must be an ND Packed.")
    return check_out("gather_out", given, (rows, op.k), FORMATS[op.x1].dtype, y)


def all_gather_matmul_v2_get_workspace_size(
    x1: Any,
    x2: Any,
    bias: Any,
    x1_scale: Any,
    x2_scale: Any,
    quant_scale: Any,
    block_size: int,
    group: Any,
    gather_index: int,
    comm_turn: int,
    stream_mode: int,
    group_size: int,
    comm_mode: str,
    output: Any,
    gather_out: Any,
    amax_out: Any,
) -> tuple[int, int, Executor | None]:
    """Gives `(status, workspace_size, executor)`. `group` is a communicator. This phase sends nothing over it."""
    reserved = quant_scale, block_size, gather_index, comm_turn, stream_mode, group_size, comm_mode, amax_out
    return _first_phase(_check_all_gather, (x1, x2, bias, x1_scale, x2_scale, output, gather_out, *reserved), group)


def _check_all_gather(group: Any, *values: Any) -> _Plan:
    x1, x2, bias, x1_scale, x2_scale, output, gather_out, *reserved = values
    quant_scale, block_size, gather_index, comm_turn, stream_mode, group_size, comm_mode, amax_out = reserved
    _required(x1=x1, x2=x2, output=output)
    check_reserved(quant_scale=quant_scale, block_size=block_size, gather_index=gather_index, comm_turn=comm_turn)
    checks.integer("stream_mode", stream_mode, 1, 1)
    check_comm_mode(comm_mode)
    if amax_out is not None and as_array("amax_out", amax_out).size:
        raise ArgumentError("amax_out is reserved, and must be None or empty.")
    out_dtype = as_array("output", output).dtype
    bound = bind(_matrix("x1", x1), x2, bias, x1_scale, x2_scale, out_dtype, local_scale=True)
    _check_as_the_vendor_does(bound, bias, {"x1_scale": x1_scale, "x2_scale": x2_scale})
    packed_sizes = checks.integer("group_size", group_size, 0, (1 << 48) - 1)
    check_group_sizes("group_size", [packed_sizes >> shift & 0xFFFF for shift in (32, 16, 0)], bound.op.mode)
    op, ranks = bound.op, size_of_group(group)
    y = check_out("output", output, (ranks * len(bound.x1), op.n), out_dtype, bound.x1)
    _gathered_storage(gather_out, op, y)
    plan = _plan(
        op, y.device, len(y), lambda kernel: partial(_run_all_gather, AllGatherCaller(kernel.prepared, op), op)
    )
    return plan._replace(ranks=ranks)


def _run_all_gather(
    caller: AllGatherCaller, op: AllGatherMatmul, group: Any, *values: Any, look: Any, workspace: int
) -> None:
    x1, x2, bias, x1_scale, x2_scale, output, gather_out, *_ = values
    y = as_array("output", output)
    storage = None if gather_out is None else _gathered_storage(gather_out, op, y)
    _, rows = caller(x1, x2, group, bias, x1_scale, x2_scale, op.out, storage is not None, None, y, workspace)
    if storage is not None:
        storage[...] = (rows.data if isinstance(rows, Packed) else as_array("gather_out", rows)).view(storage.dtype)
        mark_written(storage)
    mark_written(y)


def all_gather_matmul_v2(workspace: Any, workspace_size: int, executor: Any, stream: Any) -> int:
    """Writes output and gather_out, and gives a status. Every rank calls it together."""
    return _second_phase(AllGatherMatmul, workspace, workspace_size, executor, stream)
