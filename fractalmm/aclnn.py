"""Both operators in CANN's two-phase form. They return a status instead of raising, and `get_recent_err_msg` says why.

Phase 1 checks the arguments and compiles. Phase 2 reads the inputs, so they may be filled in between.
"""

import sys
import threading
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from . import checks
from .errors import ArgumentError, CollectiveError, CompileError, DeviceError, UnsupportedDevice
from .formats.packing import Packed
from .formats.table import E8M0, FORMATS, FP4
from .formats.weights import QuantizedWeight
from .operators import AllGatherMatmul, WeightQuantMatmul
from .operators.epilogue import NO_OPERANDS
from .operators.vendor import check_comm_mode, check_group_sizes, check_reserved, size_of_group
from .packaging.host import check_supported, gpu_named
from .packaging.sources import IN_USE
from .runtime import native
from .runtime.arrays import as_array
from .runtime.call import Bound, Key, Launch, form_and_memory
from .runtime.collective import call_collective, call_key
from .runtime.device_arrays import on_one_stream
from .runtime.outputs import check_out
from .runtime.tensor_memory import mark_written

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


class Executor:
    """What phase 1 hands to phase 2. It runs once."""

    __slots__ = "_bind", "_collective", "_entry", "_hash", "_key", "_size", "_unused"

    def __init__(self, key: Key, bind: Callable[[], Bound], ranks: int = 1, collective: Any = None) -> None:
        """`collective` runs one, from a workspace."""
        entry, self._size, self._hash = native.find(IN_USE.scope, key, ranks)
        if entry is None:
            op, row_shape, (x, *_) = bind()
            try:
                if x.device != "cpu":
                    check_supported(gpu_named(x.device))
            except CompileError as error:
                raise UnsupportedDevice(str(error)) from error
            entry = IN_USE.entry(op, x.device)
            self._size = entry.workspace_size(ranks * prod(row_shape))
            self._hash = native.find(IN_USE.scope, key, ranks)[2]
        self._key, self._bind, self._collective, self._entry, self._unused = key, bind, collective, entry, [True]

    def _checked(self, workspace: Any, size: Any) -> Any:
        checks.integer("workspace_size", size, self._size, sys.maxsize)
        if not self._size:
            return None
        _required(workspace=workspace)
        array = as_array("workspace", np.asarray(workspace) if isinstance(workspace, bytearray) else workspace)
        if array.device != self._entry.device:
            raise ArgumentError(
                f"workspace is on {array.device}, but the output is on {self._entry.device}. Move it there."
            )
        if array.nbytes < size or not (array.flags.c_contiguous and array.flags.writeable):
            raise ArgumentError(f"workspace has {array.nbytes} bytes, but must be {size}, contiguous and writable.")
        return array.reshape(-1).view(np.uint8)

    def run(self, workspace: Any, size: Any) -> None:
        try:
            self._unused.pop()
        except IndexError:
            raise ArgumentError("executor has run already. Call phase 1 again.") from None
        key, as_planned = self._key, workspace is not None and type(size) is int and size == self._size
        if as_planned and not self._collective and native.call(IN_USE.scope, key, workspace, self._hash) is not None:
            return mark_written(key[-1])
        try:
            workspace = self._checked(workspace, size)
        except ArgumentError:
            self._unused.append(True)
            raise
        if native.find(IN_USE.scope, key, 1)[2] != self._hash:
            raise ArgumentError("an argument has changed its shape or type since phase 1. Call phase 1 again.")
        if self._collective:
            return self._collective(workspace)
        if workspace is None or native.call(IN_USE.scope, key, workspace, self._hash) is None:
            launch = Launch(IN_USE, key, self._bind())
            launch.run(workspace)
            launch.result(None)
        return mark_written(key[-1])


def _handle_of(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", None))
    if handle is None:
        raise ArgumentError(f"stream is a {type(stream).__name__}, but must be a CUDA stream or None.")
    return int(handle)


def _second_phase(is_collective: bool, workspace: Any, workspace_size: Any, executor: Any, stream: Any) -> int:
    try:
        if type(executor) is not Executor or bool(executor._collective) != is_collective:
            _required(executor=executor)
            raise ArgumentError("executor is not from this operator's phase 1. Pass the one that it returned.")
        if stream is None:
            executor.run(workspace, workspace_size)
        else:
            with on_one_stream(executor._key[1:], _handle_of(stream)):
                executor.run(workspace, workspace_size)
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
    *,
    activations: Any = None,
) -> tuple[int, int, Executor | None]:
    """Gives `(status, workspace_size, executor)`. `weight` is a FRACTAL_NZ `Packed`, and optional ones may be None."""
    epilogue = bias, quant_scale, quant_offset
    try:
        form, codes = form_and_memory(weight)
        key = (
            f"aclnn {antiquant_group_size!r} {activations!r} {form}",
            x,
            codes,
            antiquant_scale,
            antiquant_offset,
            None,
            *epilogue,
            *NO_OPERANDS,
            y,
        )
        bind = partial(
            _bind_weight_quant,
            x,
            weight,
            antiquant_scale,
            antiquant_offset,
            antiquant_group_size,
            (*epilogue, activations),
            y,
        )
        executor = Executor(key, bind)
    except _FAILURES as error:
        return _status_of(error), 0, None
    return ACLNN_SUCCESS, executor._size, executor


def _bind_weight_quant(x: Any, weight: Any, scale: Any, offset: Any, group_size: Any, others: Any, y: Any) -> Bound:
    _required(x=x, weight=weight, antiquant_scale=scale, y=y)
    rows = _matrix("x", as_array("x", x))
    w = QuantizedWeight(weight, scale, offset, checks.integer("antiquant_group_size", group_size, 0))
    checks.dtype_name("x", rows.dtype, ("float16", "bfloat16"))
    checks.dtype_name("weight", w.dtype, ("int8", "int4", FP4))
    bound = WeightQuantMatmul.bind(None, rows, w, *others)
    op = bound.op
    checks.dtype_name("antiquant_scale", op.scale, (op.x, E8M0))
    checks.dtype_name("antiquant_offset", op.offset or op.x, (op.x,))
    check_out("y", y, (len(rows), op.n), FORMATS[op.out].dtype, rows)
    return bound


def weight_quant_batch_matmul_nz(workspace: Any, workspace_size: int, executor: Any, stream: Any) -> int:
    """Writes y, and gives a status. `workspace` is any array of that many bytes on y's device."""
    return _second_phase(False, workspace, workspace_size, executor, stream)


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
    arrays = x1, x2, bias, x1_scale, x2_scale, output
    form = f"aclnn {reserved[1:-1]!r}" if quant_scale is None and amax_out is None else None
    key, bind = call_key(form, *arrays), partial(_bind_all_gather, group, reserved, *arrays)

    def storage() -> Any:
        return (
            None
            if gather_out is None
            else _gathered_storage(gather_out, executor._entry.op, as_array("output", output))
        )

    def run(workspace: Any) -> None:
        into = storage()
        _, gathered = call_collective(
            IN_USE, key, lambda *ranks: bind(), None, group, None, into is not None, workspace=workspace
        )
        if gathered:
            into[...] = gathered.data.view(into.dtype).reshape(into.shape)
            mark_written(into)

    try:
        _required(x1=x1, x2=x2, output=output)
        executor = Executor(key, bind, size_of_group(group), run)
        storage()
    except _FAILURES as error:
        return _status_of(error), 0, None
    return ACLNN_SUCCESS, executor._size, executor


def _bind_all_gather(group: Any, reserved: Any, *arrays: Any) -> Bound:
    x1, x2, bias, x1_scale, x2_scale, output = arrays
    quant_scale, block_size, gather_index, comm_turn, stream_mode, group_size, comm_mode, amax_out = reserved
    check_reserved(quant_scale=quant_scale, block_size=block_size, gather_index=gather_index, comm_turn=comm_turn)
    checks.integer("stream_mode", stream_mode, 1, 1)
    check_comm_mode(comm_mode)
    if amax_out is not None and as_array("amax_out", amax_out).size:
        raise ArgumentError("amax_out is reserved, and must be None or empty.")
    out_dtype = as_array("output", output).dtype
    bound = AllGatherMatmul.bind(None, _matrix("x1", x1), x2, bias, x1_scale, x2_scale, out_dtype, local_scale=True)
    _check_as_the_vendor_does(bound, bias, {"x1_scale": x1_scale, "x2_scale": x2_scale})
    packed_sizes = checks.integer("group_size", group_size, 0, (1 << 48) - 1)
    check_group_sizes("group_size", [packed_sizes >> shift & 0xFFFF for shift in (32, 16, 0)], bound.op.mode)
    check_out("output", output, (size_of_group(group) * bound.row_shape[0], bound.op.n), out_dtype, bound.inputs[0])
    return bound


def all_gather_matmul_v2(workspace: Any, workspace_size: int, executor: Any, stream: Any) -> int:
    """Writes output and gather_out, and gives a status. Every rank calls it together."""
    return _second_phase(True, workspace, workspace_size, executor, stream)
