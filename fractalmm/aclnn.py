"""Both operators in CANN's two-phase form. They return a status instead of raising, and `get_recent_err_msg` says why.

Phase 1 checks the arguments and compiles. Phase 2 reads the inputs, so they may be filled in between.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from . import checks
from .arrays import as_array, common_device
from .errors import ArgumentError, CollectiveError, CompileError, DeviceError, UnsupportedDevice
from .formats.packing import Packed
from .formats.table import E8M0, FORMATS
from .formats.weights import QuantizedWeight
from .functions import kernel_for
from .kernel_code import best_gpu
from .runtime.all_gather import AllGatherCaller
from .runtime.cuda.driver import device_named
from .runtime.library import CACHE_LINE, address_of
from .runtime.outputs import can_write_directly, check_out
from .runtime.weight_quant import WeightQuantCaller
from .signatures import Operator, WeightQuantMatmul
from .signatures.all_gather_arguments import Bound, bind
from .signatures.vendor import check_comm_mode, check_group_sizes, check_reserved, size_of_group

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


def get_recent_err_msg() -> str:
    """Why this thread's last failed call did."""
    return getattr(_recent, "message", "")


def _attempt(action: Callable[[], Any]) -> tuple[int, Any]:
    try:
        return ACLNN_SUCCESS, action()
    except tuple(_STATUSES) as error:
        _recent.message = str(error)
        return next(status for kind, status in _STATUSES.items() if isinstance(error, kind)), None


def _required(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is None:
            raise _Missing(f"{name} is None, but is required.")


class Executor:
    """What phase 1 hands to phase 2. It runs once."""

    def __init__(self, op: Operator, output: Any, rows: int, run: Callable[[Any, Any], None]) -> None:
        if output.device != "cpu":
            try:
                best_gpu(device_named(output.device))
            except CompileError as error:
                raise UnsupportedDevice(str(error)) from error
        self._code, self._output, self._unused = kernel_for(op, output.device, None).code, output, [run]
        size = self._code.workspace_size(rows, output.device) if rows else 0
        self.collective, self.workspace_size = not isinstance(op, WeightQuantMatmul), size and size + CACHE_LINE - 1

    def _address(self, workspace: Any, size: Any) -> int:
        checks.integer("workspace_size", size, self.workspace_size, sys.maxsize)
        if not self.workspace_size:
            return 0
        _required(workspace=workspace)
        memory = as_array("workspace", np.asarray(workspace) if isinstance(workspace, bytearray) else workspace)
        common_device({"the output": self._output, "workspace": memory})
        if memory.nbytes < size or not (memory.flags.c_contiguous and memory.flags.writeable):
            raise ArgumentError(f"workspace has {memory.nbytes} bytes, but must be {size}, contiguous and writable.")
        return int(address_of(memory) + -address_of(memory) % CACHE_LINE)

    def run(self, workspace: Any, size: Any, stream: Any) -> None:
        address, device = self._address(workspace, size), self._output.device
        if device == "cpu" or stream is None:
            stream = nullcontext()
        elif hasattr(stream, "cuda_stream"):
            stream = sys.modules["torch"].cuda.stream(stream)
        elif not hasattr(stream, "ptr"):
            raise ArgumentError(f"stream is a {type(stream).__name__}, but must be PyTorch's, CuPy's or None.")
        try:
            run = self._unused.pop()
        except IndexError:
            raise ArgumentError("executor has run already. Call phase 1 again.") from None
        with stream:
            run(self._code.entry_within(address, device), self._code.gathering)


def _first_phase(prepare: Callable[[], Executor]) -> tuple[int, int, Executor | None]:
    status, executor = _attempt(prepare)
    return status, executor.workspace_size if executor else 0, executor


def _second_phase(collective: bool, workspace: Any, workspace_size: Any, executor: Any, stream: Any) -> int:
    def run() -> None:
        _required(executor=executor)
        if not isinstance(executor, Executor) or executor.collective != collective:
            raise ArgumentError("executor is not from this operator's phase 1. Pass the one that it returned.")
        executor.run(workspace, workspace_size, stream)

    return _attempt(run)[0]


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

    def quantized() -> QuantizedWeight:
        group_size = checks.integer("antiquant_group_size", antiquant_group_size, 0)
        return QuantizedWeight(weight, antiquant_scale, antiquant_offset, group_size)

    def prepare() -> Executor:
        _required(x=x, weight=weight, antiquant_scale=antiquant_scale, y=y)
        rows, w = _matrix("x", as_array("x", x)), quantized()
        checks.dtype_name("x", rows.dtype, ("float16", "bfloat16"))
        op = WeightQuantMatmul.like(rows, w, bias, quant_scale, quant_offset)
        checks.dtype_name("antiquant_scale", op.scale, (op.x, E8M0))
        checks.dtype_name("antiquant_offset", op.offset or op.x, (op.x,))
        optional = {"bias": bias, "quant_scale": quant_scale, "quant_offset": quant_offset}
        common_device(
            {"x": rows, "weight": w.scale} | {k: as_array(k, v) for k, v in optional.items() if v is not None}
        )

        def run(entry: Any, gathering: Any) -> None:
            WeightQuantCaller(lambda *_: entry)(x, quantized(), bias, quant_scale, quant_offset, y)

        return Executor(op, check_out("y", y, (len(rows), op.n), FORMATS[op.out].dtype, rows), len(rows), run)

    return _first_phase(prepare)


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


def _gathered_storage(gather_out: Any, bound: Bound, rows: int) -> Any:
    """Where in `gather_out` the gathered bytes go, or None if they are not wanted."""
    op, plain = bound.op, gather_out is not None and not isinstance(gather_out, Packed)
    given = as_array("gather_out", gather_out) if plain else gather_out
    if given is None or 0 in given.shape:
        return None
    if isinstance(given, Packed):
        if (given.dtype, given.shape, given.layout, given.transposed) != (op.x1, (rows, op.k), "nd", False):
            raise ArgumentError(f"gather_out is {given}, but must be {op.x1} {rows, op.k}, ND.")
        return check_out("gather_out", given.data, given.data.shape, given.data.dtype, bound.x1)
    if FORMATS[op.x1].bits == 4 or op.x1 == "hifloat8":
        raise ArgumentError(f"gather_out is an array, but for {op.x1} it must be an ND Packed.")
    return check_out("gather_out", given, (rows, op.k), FORMATS[op.x1].dtype, bound.x1)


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

    def prepare() -> Executor:
        _required(x1=x1, x2=x2, output=output)
        check_reserved(quant_scale=quant_scale, block_size=block_size, gather_index=gather_index, comm_turn=comm_turn)
        checks.integer("stream_mode", stream_mode, 1, 1)
        check_comm_mode(comm_mode)
        if amax_out is not None and as_array("amax_out", amax_out).size:
            raise ArgumentError("amax_out is reserved, and must be None or empty.")
        out_dtype = as_array("output", output).dtype
        bound = bind(_matrix("x1", x1), x2, bias, x1_scale, x2_scale, out_dtype)
        _check_as_the_vendor_does(bound, bias, {"x1_scale": x1_scale, "x2_scale": x2_scale})
        packed_sizes = checks.integer("group_size", group_size, 0, (1 << 48) - 1)
        check_group_sizes("group_size", [packed_sizes >> shift & 0xFFFF for shift in (32, 16, 0)], bound.op.mode)
        op, rows = bound.op, size_of_group(group) * len(bound.x1)
        y = check_out("output", output, (rows, op.n), out_dtype, bound.x1)
        gathered = _gathered_storage(gather_out, bound, rows)
        inputs = bound[2:]

        def run(entry: Any, gathering: Any) -> None:
            direct = (
                y if can_write_directly(y, (*inputs, gathered)) else None,
                gathered if gathered is not None and can_write_directly(gathered, inputs) else None,
            )
            caller = AllGatherCaller(lambda *_: (entry, gathering), op)
            results = caller(x1, x2, group, bias, x1_scale, x2_scale, out_dtype, gathered is not None, None, direct)
            for given, written, result in zip((y, gathered), direct, results, strict=True):
                if given is not None and written is None:
                    given[...] = (result.data if isinstance(result, Packed) else as_array("y", result)).view(
                        given.dtype
                    )

        return Executor(op, y, rows, run)

    return _first_phase(prepare)


def all_gather_matmul_v2(workspace: Any, workspace_size: int, executor: Any, stream: Any) -> int:
    """Writes output and gather_out, and gives a status. Every rank calls it together."""
    return _second_phase(True, workspace, workspace_size, executor, stream)
