"""torch_npu's functions for the two operators, with its signatures."""

from collections.abc import Callable
from typing import Any

import torch

from .. import checks
from ..errors import ArgumentError
from ..formats.packing import Packed, pack
from ..formats.scale_words import SCALE_MASK, trans_quant_param
from ..formats.table import E8M0, FORMATS, FP4
from ..operators.scaled import OPERAND_TYPES, mode_of
from ..operators.vendor import check_comm_mode, check_group_sizes, check_reserved
from ..runtime.arrays import as_array, moved, to_host
from . import collective_ops, ops
from .groups import raising_in_hcom
from .nz import NzStack, NzTensor, tile, tiles_of
from .tensors import tensor_of

_ND, _FRACTAL_NZ = 2, 29
_CARRIED = {"int32": "int4", "float32": FP4, "float4_e2m1fn_x2": FP4}
_ELEMENT_TYPES = {name: name for name in OPERAND_TYPES} | _CARRIED
_BY_DTYPE = {getattr(torch, name): element for name, element in _ELEMENT_TYPES.items() if hasattr(torch, name)}
_BITS = {name: format.bits for name, format in FORMATS.items()}


def _element_type(argument: str, tensor: Any, label: Any = None, axes: int = 2) -> str:
    if not isinstance(tensor, torch.Tensor) or tensor.dim() != axes:
        raise ArgumentError(
            f"{argument} is {getattr(tensor, 'shape', type(tensor))}, but must be a tensor with {axes} axes."
        )
    if label is None and (known := _BY_DTYPE.get(tensor.dtype)):
        return known
    name = str(tensor.dtype if label is None else label).removeprefix("torch.")
    return _ELEMENT_TYPES.get(name) or checks.choice(f"the dtype of {argument}", name, OPERAND_TYPES)


def _weight(
    argument: str, tensor: Any, label: Any = None, k: Callable[[], int] | None = None
) -> tuple[Any, tuple[Any, ...]]:
    """As the ops take it: its bytes; and its dtype, k, n, layout, and whether it is transposed."""
    dtype = _element_type(argument, tensor, label)
    if isinstance(tensor, NzTensor):
        stored_as, height, width, transposed = tensor.form
        if _BITS[stored_as] == _BITS[dtype]:
            return tensor.stored, (dtype, height, width, "nz", transposed)
        tensor = tensor.dense()
    per_element, (rows, columns) = 8 * tensor.itemsize // _BITS[dtype], tensor.shape
    if not per_element:
        raise ArgumentError(f"{argument} is {tensor.dtype}, which is too narrow to hold {dtype}.")
    # A single row or column lies in both orders, and then only k tells how a carrier's elements were packed.
    transposed = (
        k is not None and rows != k() and per_element > 1
        if 1 in (rows, columns)
        else tensor.stride(0) < tensor.stride(1)
    )
    shape = (rows * per_element, columns) if transposed else (rows, columns * per_element)
    lines = (tensor.T if transposed else tensor).contiguous().view(torch.uint8)
    tiles = None if ops.needs_the_op(lines) else tiles_of(lines, dtype)
    return lines if tiles is None else tiles, (dtype, *shape, "nd" if tiles is None else "nz", transposed)


def tiled_stack(argument: str, tensor: Any, label: Any) -> tuple[Any, tuple[str, int, int, bool]]:
    """For a weight with three axes: each matrix's FRACTAL_NZ bytes, and their `form`, as an `NzStack` has it."""
    dtype = _element_type(argument, tensor, label, axes=3)
    if isinstance(tensor, NzStack):
        if _BITS[tensor.form[0]] == _BITS[dtype]:
            return tensor.stored, (dtype, *tensor.form[1:])
        tensor = tensor.dense()
    transposed = tensor.stride(1) < tensor.stride(2)
    lines = (tensor.mT if transposed else tensor).contiguous().view(torch.uint8)
    count, length = lines.shape[1], lines.shape[2] * 8 // _BITS[dtype]
    form = (dtype, length, count, True) if transposed else (dtype, count, length, False)
    return tile(lines, *form), form


def npu_weight_quant_batchmatmul(
    x: Any,
    weight: Any,
    antiquant_scale: Any,
    antiquant_offset: Any = None,
    quant_scale: Any = None,
    quant_offset: Any = None,
    bias: Any = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
    weight_dtype: Any = None,
    *,
    activations: str | None = None,
) -> Any:
    """An ND weight is tiled at each call. `npu_format_cast` does that once."""
    checks.integer("inner_precise", inner_precise, 0, 1)
    data, form = _weight("weight", weight, weight_dtype, lambda: x.shape[-1])
    form = *form, checks.integer("antiquant_group_size", antiquant_group_size, 0), activations
    scale, offset = antiquant_scale, antiquant_offset
    if getattr(scale, "dtype", None) == torch.int64:  # from npu_trans_quant_param, with whole offsets
        scale, offset = (scale.int() & SCALE_MASK).view(torch.float32), None if offset is None else offset.float()
    return ops.call_weight_quant_matmul(x, data, scale, offset, None, bias, quant_scale, quant_offset, form)


def _all_gather(
    x1: Any,
    x2: Any,
    hcom: Any,
    world_size: int,
    factors: tuple[Any, ...],
    out_dtype: Any,
    gather_output: bool,
    comm_mode: Any,
    labels: tuple[Any, Any] = (None, None),
) -> tuple[Any, Any]:
    """Each rank applies its own per_tensor x1_scale to all the rows, as the vendor's operator does."""
    check_comm_mode("ai_cpu" if comm_mode is None else comm_mode)
    x1_dtype = _element_type("x1", x1, labels[0])
    ops.refuse_tangents(x1, x2, *factors)
    data, form = _weight("x2", x2, labels[1], lambda: x1.shape[1] * 8 * x1.itemsize // _BITS[x1_dtype])
    form = x1_dtype, *form, True, False
    y, gathered = collective_ops.call_all_gather_matmul(
        x1, data, factors, form, out_dtype, hcom, world_size, gather_output
    )
    return y, gathered if gather_output else x1.new_empty(0)


@raising_in_hcom
def npu_all_gather_base_mm(
    input: Any,
    x2: Any,
    hcom: Any,
    world_size: int,
    *,
    bias: Any = None,
    x1_scale: Any = None,
    x2_scale: Any = None,
    gather_index: int = 0,
    gather_output: bool = True,
    comm_turn: int = 0,
    output_dtype: Any = None,
    comm_mode: str | None = None,
) -> tuple[Any, Any]:
    """`hcom` is a communicator, or a process group's `group_name`."""
    check_reserved(gather_index=gather_index, comm_turn=comm_turn)
    factors, out_dtype = (bias, x1_scale, x2_scale), scaled_output(input, x2_scale, output_dtype)
    return _all_gather(input, x2, hcom, world_size, factors, out_dtype, gather_output, comm_mode)


def scaled_output(input: Any, x2_scale: Any, output_dtype: Any) -> Any:
    if x2_scale is None:
        return input.dtype
    return torch.float16 if x2_scale.dtype == torch.int64 else output_dtype or torch.bfloat16


def _relabelled(argument: str, scale: Any, label: Any) -> Any:
    if scale is None or label is None or label == scale.dtype:
        return scale
    checks.dtype_name(f"{argument}_dtype", label, (E8M0,))
    checks.dtype_name(argument, scale.dtype, ("uint8", "int8", E8M0))
    return scale.view(torch.uint8)


@raising_in_hcom
def npu_all_gather_quant_mm(
    input: Any,
    x2: Any,
    hcom: Any,
    world_size: int,
    *,
    bias: Any = None,
    x1_scale: Any = None,
    x2_scale: Any = None,
    quant_scale: Any = None,
    block_size: int = 0,
    gather_index: int = 0,
    gather_output: bool = True,
    comm_turn: int = 0,
    group_sizes: Any = None,
    amax_output: bool = False,
    y_dtype: Any = None,
    x1_dtype: Any = None,
    x2_dtype: Any = None,
    x1_scale_dtype: Any = None,
    x2_scale_dtype: Any = None,
    comm_mode: str | None = None,
) -> tuple[Any, Any, Any]:
    """`hcom` is a communicator, or a process group's `group_name`."""
    check_reserved(quant_scale, block_size=block_size, gather_index=gather_index, comm_turn=comm_turn)
    if amax_output:
        raise ArgumentError("amax_output is reserved, and must be False.")
    if y_dtype is None and input.dtype not in (torch.float16, torch.bfloat16):
        raise ArgumentError(f"y_dtype is missing, but input is {input.dtype}. Pass float16, bfloat16 or float32.")
    scales = _relabelled("x1_scale", x1_scale, x1_scale_dtype), _relabelled("x2_scale", x2_scale, x2_scale_dtype)
    if group_sizes is not None and len(group_sizes):
        check_group_sizes("group_sizes", group_sizes, mode_of(_element_type("input", input, x1_dtype), *scales))
    arguments = (bias, *scales), y_dtype or input.dtype, gather_output, comm_mode, (x1_dtype, x2_dtype)
    y, gathered = _all_gather(input, x2, hcom, world_size, *arguments)
    return y, gathered, y.new_empty(0, dtype=torch.float32)


def npu_convert_weight_to_int4pack(weight: Any, inner_k_tiles: int = 0) -> Any:
    """Packs int32 values as int4, or float32 values as fp4, eight to an element of the same dtype."""
    dtype = _CARRIED[checks.dtype_name("weight", weight.dtype, ("int32", "float32"))]
    if weight.dim() < 1 or weight.shape[-1] % 8 or not weight.is_contiguous():
        raise ArgumentError(
            f"weight has shape {tuple(weight.shape)}, but must be contiguous, and end in a multiple of 8."
        )
    if isinstance(weight, NzStack):
        return npu_format_cast(npu_convert_weight_to_int4pack(weight.dense()), _FRACTAL_NZ)
    values = as_array("weight", weight.dense() if isinstance(weight, NzTensor) else weight, constant=True)
    packed = pack(
        to_host(values).reshape(-1, weight.shape[-1]), dtype, "nz" if isinstance(weight, NzTensor) else "nd"
    ).to(values)
    if isinstance(weight, NzTensor):
        return NzTensor.of(packed, weight.dtype)
    return tensor_of(packed.data).view(weight.dtype).view(*weight.shape[:-1], weight.shape[-1] // 8)


def npu_format_cast(input: Any, acl_format: int, customize_dtype: Any = None, input_dtype: Any = None) -> Any:
    """Format 29 tiles a matrix, or a stack of them, as FRACTAL_NZ, and 2 gives it back.

    `input_dtype`, or else `customize_dtype`, says what its bytes hold.
    """
    if acl_format not in (_ND, _FRACTAL_NZ):
        raise ArgumentError(f"acl_format is {acl_format!r}, but must be {_ND} (ND) or {_FRACTAL_NZ} (FRACTAL_NZ).")
    if acl_format == _ND:
        return input.dense() if isinstance(input, NzTensor | NzStack) else input
    label = customize_dtype
    if input.itemsize == 4 and str(label).removeprefix("torch.") not in _CARRIED.values():
        label = None  # torch_npu code names the activations' type here, which chooses C0 on the vendor's chips
    label = input_dtype or label or ("int8" if input.dtype == torch.uint8 else None)
    if input.dim() == 3:
        return NzStack(*tiled_stack("input", input.detach(), label), input.dtype)
    data, (dtype, k, n, layout, transposed) = _weight("input", input.detach(), label)
    packed = Packed(data, dtype, (k, n), layout, transposed)
    is_own = layout == "nz" and isinstance(input, NzTensor)  # a parameter's hidden tiles must not be written to
    return NzTensor.of(packed if is_own else packed.with_layout("nz"), input.dtype)


def npu_trans_quant_param(scale: Any, offset: Any = None, round_mode: int | None = 0) -> Any:
    """`fm.trans_quant_param`, for tensors."""
    given = as_array("scale", scale, constant=True)
    offsets = None if offset is None else to_host(as_array("offset", offset, constant=True))
    return tensor_of(moved(trans_quant_param(to_host(given), offsets, round_mode or 0), given))
