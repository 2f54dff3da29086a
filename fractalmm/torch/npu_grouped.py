"""torch_npu's `npu_grouped_matmul`, for the modes in which only the weight is quantised."""

from operator import index
from typing import Any

import torch
from torch import Tensor

from .. import checks
from ..errors import ArgumentError
from . import ops
from .npu import npu_weight_quant_batchmatmul, tiled_stack


def npu_grouped_matmul(
    x: Any,
    weight: Any,
    *,
    bias: Any = None,
    scale: Any = None,
    offset: Any = None,
    antiquant_scale: Any = None,
    antiquant_offset: Any = None,
    per_token_scale: Any = None,
    group_list: Any = None,
    activation_input: Any = None,
    activation_quant_scale: Any = None,
    activation_quant_offset: Any = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: int | None = 0,
    tuning_config: Any = None,
    output_dtype: Any = None,
    x_dtype: Any = None,
    weight_dtype: Any = None,
    scale_dtype: Any = None,
    per_token_scale_dtype: Any = None,
) -> list[Tensor]:
    """`x[i] @ ((weight[i] + antiquant_offset[i]) * antiquant_scale[i]) + bias[i]` for each group i.

    One weight with three axes takes one launch, and `npu_format_cast` tiles it once. A list of matrices takes one each.
    """
    _refuse(
        scale=scale,
        offset=offset,
        per_token_scale=per_token_scale,
        activation_input=activation_input,
        activation_quant_scale=activation_quant_scale,
        activation_quant_offset=activation_quant_offset,
        act_type=act_type or None,
        x_dtype=x_dtype,
        scale_dtype=scale_dtype,
        per_token_scale_dtype=per_token_scale_dtype,
    )
    xs, weights = _listed("x", x), _listed("weight", weight)
    if not _is_given(antiquant_scale):
        raise ArgumentError(
            "antiquant_scale is missing, but only weight-only modes are supported. Pass one per weight."
        )
    scales = _listed("antiquant_scale", antiquant_scale, len(weights))
    offsets, biases = (
        _listed(name, given, len(weights)) if _is_given(given) else [None] * len(weights)
        for name, given in (("antiquant_offset", antiquant_offset), ("bias", bias))
    )
    if output_dtype not in (None, xs[0].dtype):
        raise ArgumentError(f"output_dtype is {output_dtype}, but a weight-only mode gives x's {xs[0].dtype}. Drop it.")
    if group_type not in (None, -1, 0):
        raise ArgumentError(f"group_type is {group_type!r}, but must be 0 (groups of rows) or -1 (a list of x).")
    in_one = checks.integer("split_item", split_item or 0, 0, 3) >= 2
    is_a_stack = len(weights) == 1 and weights[0].dim() == 3
    groups = len(weights[0]) if is_a_stack else len(weights)
    counts = None if group_list is None else _counts(group_list, group_list_type, groups, xs[0].device)
    if is_a_stack or len(xs) != groups:
        if len(xs) != 1 or xs[0].dim() != 2 or counts is None or group_type == -1:
            raise ArgumentError(
                f"weight has {groups} groups, so x must be as many tensors for a list of matrices, or else one matrix "
                "with a group_list and group_type=0."
            )
        # The vendor leaves any rows after the last group undefined, so here they join that group.
        spare = (len(xs[0]) - counts.sum()).clamp(min=0) * (counts >= 0).all()
        counts = torch.cat([counts[:-1], counts[-1:] + spare])
        if is_a_stack:
            return [_in_one_launch(xs[0], weights[0], scales[0], offsets[0], biases[0], counts, weight_dtype)]
        xs = _split(xs[0], counts.tolist())
    elif counts is not None and counts.tolist() != (rows := [len(each) for each in xs]):
        raise ArgumentError(f"group_list gives groups of {counts.tolist()} rows, but x has {rows}. Drop it.")
    ys = [_one_group(*group, weight_dtype) for group in zip(xs, weights, scales, offsets, biases, strict=True)]
    if in_one and (len({y.shape[1:] for y in ys}) > 1 or ys[0].dim() != 2):
        raise ArgumentError(f"split_item is {split_item}, but the results are not matrices of one width. Pass 0.")
    return [torch.cat(ys)] if in_one else ys


def _is_given(value: Any) -> bool:
    return value is not None and not (isinstance(value, list | tuple) and len(value) == 0)


def _refuse(**arguments: Any) -> None:
    for name, value in arguments.items():
        if _is_given(value):
            raise ArgumentError(f"{name} is given, but only weight-only modes are supported, which take none. Drop it.")


def _listed(argument: str, given: Any, length: int | None = None) -> list[Any]:
    if not isinstance(given, list | tuple) or not given or not all(isinstance(each, Tensor) for each in given):
        raise ArgumentError(f"{argument} must be a list of tensors, even if there is only one. Pass [{argument}].")
    if length not in (None, len(given)):
        raise ArgumentError(f"{argument} has {len(given)} tensors, but weight has {length}. Pass one for each.")
    return list(given)


def _counts(group_list: Any, group_list_type: int | None, groups: int, device: Any) -> Tensor:
    if group_list_type not in (None, 0, 1):
        raise ArgumentError(
            f"group_list_type is {group_list_type!r}, but a weight-only mode takes 0 (running totals) or 1 (counts)."
        )
    listed = group_list if isinstance(group_list, Tensor) else torch.tensor(group_list, device=device)
    if listed.shape != (groups,) or listed.dtype not in (torch.int32, torch.int64):
        raise ArgumentError(
            f"group_list is {listed.dtype} {tuple(listed.shape)}, but must be {groups} integers, one for each group."
        )
    return listed if group_list_type else listed.diff(prepend=listed.new_zeros(1))


def _split(x: Tensor, counts: list[int]) -> list[Tensor]:
    if min(counts) < 0 or sum(counts) != len(x):
        raise ArgumentError(f"group_list gives groups of {counts} rows, which x's {len(x)} cannot be split into.")
    return list(x.split(counts))


def _group_size(k: int, scale_shape: Any) -> int:
    """There is no argument for it, so it follows from one weight's scale."""
    groups = scale_shape[0] if len(scale_shape) == 2 else 1
    if not groups or k % groups:
        raise ArgumentError(f"antiquant_scale has {groups} groups along k, which do not divide k={k}.")
    return k // groups if groups > 1 else 0


def _one_group(x: Tensor, weight: Tensor, scale: Tensor, offset: Any, bias: Any, weight_dtype: Any) -> Tensor:
    group = _group_size(x.shape[-1], scale.shape)
    return npu_weight_quant_batchmatmul(
        x, weight, scale, offset, bias=bias, antiquant_group_size=group, weight_dtype=weight_dtype
    )


def _in_one_launch(x: Tensor, weight: Tensor, scale: Tensor, offset: Any, bias: Any, counts: Tensor, label: Any) -> Any:
    data, (dtype, k, n, transposed) = tiled_stack("weight", weight, label)
    # A kernel has these sizes built in, so a compiler must not keep them symbolic.
    k, n, group = index(k), index(n), index(_group_size(k, scale.shape[1:]))
    values = dtype, k, n, transposed, group, None
    return ops.grouped_matmul(x, data, scale, offset, bias, counts, values)
