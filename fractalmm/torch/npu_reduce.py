"""torch_npu's matmuls that end in a sum across ranks. As there, each rank's bias goes into its own part."""

from typing import Any

import torch

from .. import checks
from ..errors import ArgumentError
from ..formats.table import FLOATS
from ..operators import MatmulReduce, WeightQuantMatmulReduce
from ..operators.scaled import MODES, mode_of
from ..operators.vendor import check_comm_mode, check_group_sizes, check_reserved
from . import collective_ops
from .groups import Group, group_for, raising_in_hcom
from .native_ops import form_of
from .npu import _BITS, _element_type, _relabelled, _weight, scaled_output


@torch.compiler.assume_constant_result
def _form(kind: str, weight: tuple[Any, ...], out: Any, has_x3: bool, more: tuple[tuple[str, Any], ...]) -> str:
    fields = dict(zip(("weight", "k", "n", "layout", "transposed"), weight, strict=True))
    finish = {"out": checks.dtype_name("the output's dtype", out, FLOATS), "epilogue": "t0 + a0" if has_x3 else "t0"}
    return form_of({"kind": kind, **fields, **finish, "before_sum": True, "activations": None, **dict(more)})


def _scaled(
    x1: Any, x2: Any, group: Group, factors: tuple[Any, ...], x3: Any, out: Any, labels: Any, scatter: bool
) -> Any:
    x1_dtype = _element_type("x1", x1, labels[0])
    data, weight = _weight("x2", x2, labels[1], lambda: x1.shape[1] * 8 * x1.itemsize // _BITS[x1_dtype])
    bias, x1_scale, x2_scale = factors
    if x1_dtype in MODES["per_token"] and x2_scale is not None and x2_scale.numel() == 1:
        x2_scale = x2_scale.reshape(1).repeat(weight[2])
    bias = bias if bias is None or x2_scale is None else bias.float()
    form = _form(MatmulReduce.kind, weight, out, x3 is not None, (("x1", x1_dtype), ("scatter", scatter)))
    return collective_ops.call(form, (x1, data, bias, x1_scale, x2_scale, x3), group)


@raising_in_hcom
def npu_mm_reduce_scatter_base(
    input: Any,
    x2: Any,
    hcom: Any,
    world_size: int,
    *,
    reduce_op: str = "sum",
    bias: Any = None,
    x1_scale: Any = None,
    x2_scale: Any = None,
    comm_turn: int = 0,
    output_dtype: Any = None,
    comm_mode: str | None = None,
) -> Any:
    """`hcom` is a communicator, or a process group's `group_name`."""
    checks.choice("reduce_op", reduce_op, ("sum",))
    check_reserved(comm_turn=comm_turn)
    check_comm_mode("ai_cpu" if comm_mode is None else comm_mode)
    collective_ops.check_world_size(world_size, (group := group_for(hcom)).size)
    out = scaled_output(input, x2_scale, output_dtype)
    return _scaled(input, x2, group, (bias, x1_scale, x2_scale), None, out, (None, None), True)


@raising_in_hcom
def npu_mm_all_reduce_base(
    x1: Any,
    x2: Any,
    hcom: Any,
    *,
    reduce_op: str = "sum",
    bias: Any = None,
    antiquant_scale: Any = None,
    antiquant_offset: Any = None,
    x3: Any = None,
    dequant_scale: Any = None,
    pertoken_scale: Any = None,
    comm_quant_scale_1: Any = None,
    comm_quant_scale_2: Any = None,
    antiquant_group_size: int = 0,
    comm_turn: int = 0,
    group_sizes: Any = None,
    y_dtype: Any = None,
    x1_dtype: Any = None,
    x2_dtype: Any = None,
    dequant_scale_dtype: Any = None,
    pertoken_scale_dtype: Any = None,
    comm_quant_mode: int = 0,
) -> Any:
    """The parts always travel in float32, so the `comm_quant_*` arguments have no effect."""
    checks.choice("reduce_op", reduce_op, ("sum",))
    check_reserved(comm_turn=comm_turn)
    if not isinstance(x1, torch.Tensor) or x1.dim() not in (2, 3):
        raise ArgumentError(f"x1 is {getattr(x1, 'shape', type(x1))}, but must be a tensor with 2 or 3 axes.")
    if antiquant_scale is None and antiquant_offset is not None:
        raise ArgumentError("antiquant_offset is given without antiquant_scale. Pass both, or neither.")
    group, rows, x3 = group_for(hcom), x1.flatten(0, -2), None if x3 is None else x3.flatten(0, -2)
    if antiquant_scale is not None:
        if dequant_scale is not None or pertoken_scale is not None:
            raise ArgumentError("antiquant_scale is for a quantised x2 alone, so there can be no other scale.")
        data, weight = _weight("x2", x2, x2_dtype, lambda: x1.shape[-1])
        more = (("group_size", checks.integer("antiquant_group_size", antiquant_group_size, 0)),)
        form = _form(WeightQuantMatmulReduce.kind, weight, y_dtype or x1.dtype, x3 is not None, more)
        y = collective_ops.call(form, (rows, data, antiquant_scale, antiquant_offset, None, bias, x3), group)
    else:
        first = _relabelled("pertoken_scale", pertoken_scale, pertoken_scale_dtype)
        second = _relabelled("dequant_scale", dequant_scale, dequant_scale_dtype)
        if group_sizes is not None and len(group_sizes):
            check_group_sizes("group_sizes", group_sizes, mode_of(_element_type("x1", rows, x1_dtype), first, second))
        usual = x1.dtype if second is None else torch.bfloat16 if second.dtype == torch.bfloat16 else torch.float16
        y = _scaled(rows, x2, group, (bias, first, second), x3, y_dtype or usual, (x1_dtype, x2_dtype), False)
    return y.unflatten(0, x1.shape[:-1])
