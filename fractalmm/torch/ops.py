"""The operators as torch.library custom ops, under torch.ops.fractalmm.

A packed operand is its bytes, with the `dtype`, shape, `layout` and `transposed` that `Packed` takes.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import functions, quantize_operands
from ..errors import ArgumentError
from ..formats.packing import Packed
from ..formats.table import FORMATS, cdiv
from ..formats.weights import QuantizedWeight
from ..runtime.all_gather import AllGatherCaller
from ..runtime.replay import Replays
from ..signatures.all_gather import scale_shapes
from ..signatures.vendor import size_of_group
from .groups import named
from .tensors import tensor_of

_NO_GRADIENTS = "fractalmm's operators have no gradients. Use them for inference only."


@torch.library.custom_op("fractalmm::weight_quant_matmul", mutates_args=())
def weight_quant_matmul(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    bias: Tensor | None,
    quant_scale: Tensor | None,
    quant_offset: Tensor | None,
    dtype: str,
    k: int,
    n: int,
    layout: str,
    transposed: bool,
    group_size: int,
) -> Tensor:
    arrays = x, weight, scale, offset, bias, quant_scale, quant_offset
    return eager_weight_quant_matmul(*arrays, dtype, k, n, layout, transposed, group_size, None)


def _checked_weight_quant_matmul(x: Tensor, weight: Tensor, scale: Tensor, offset: Any, *rest: Any) -> Tensor:
    bias, quant_scale, quant_offset, dtype, k, n, layout, transposed, group_size, out, launch = rest
    packed = Packed(weight, dtype, (k, n), layout, transposed)
    w = QuantizedWeight(packed if layout == "nz" else packed.with_layout("nz"), scale, offset, group_size)
    with torch.no_grad():
        return functions.checked_weight_quant(x, w, bias, quant_scale, quant_offset, out, launch)


eager_weight_quant_matmul = Replays(_checked_weight_quant_matmul)
"""The op without PyTorch's dispatcher, which takes longer than a small kernel. Its last argument is None."""


@weight_quant_matmul.register_fake
def _(x: Tensor, *rest: Any) -> Tensor:
    _, _, _, _, quant_scale, _, _, k, n, *_ = rest
    torch._check(x.shape[-1] == k, lambda: f"x has shape {tuple(x.shape)}, but the weight needs (..., {k})")
    return x.new_empty((*x.shape[:-1], n), dtype=x.dtype if quant_scale is None else torch.int8)


@torch.library.custom_op("fractalmm::all_gather_matmul", mutates_args=())
def all_gather_matmul(
    x1: Tensor,
    x2: Tensor,
    bias: Tensor | None,
    x1_scale: Tensor | None,
    x2_scale: Tensor | None,
    x1_dtype: str,
    x2_dtype: str,
    k: int,
    n: int,
    layout: str,
    transposed: bool,
    out_dtype: torch.dtype,
    group: str,
    ranks: int,
) -> tuple[Tensor, Tensor]:
    """x1 has two axes, and the gathered rows come back in its dtype. `group` is from `groups.name_of`."""
    form = x1_dtype, x2_dtype, k, n, layout, transposed
    with torch.no_grad():
        return eager_all_gather_matmul(x1, x2, (bias, x1_scale, x2_scale), form, out_dtype, named(group), ranks, True)


def eager_all_gather_matmul(
    x1: Tensor, x2: Tensor, factors: Any, form: Any, out_dtype: Any, comm: Any, ranks: int, gather_out: bool
) -> tuple[Tensor, Tensor]:
    """The op without PyTorch's dispatcher. Unless `gather_out`, the gathered rows are empty."""
    if size_of_group(comm) != ranks:
        raise ArgumentError(f"world_size is {ranks}, but the group has {size_of_group(comm)} ranks.")
    bias, x1_scale, x2_scale = factors
    y, gathered = _all_gather_caller(form)(x1, x2, comm, bias, x1_scale, x2_scale, out_dtype, gather_out, None)
    if gathered is None:
        return y, x1.new_empty(0)
    return y, tensor_of(gathered.data).reshape(-1).view(x1.dtype).view(ranks * len(x1), x1.shape[1])


@lru_cache(1024)
def _all_gather_caller(form: tuple[Any, ...]) -> AllGatherCaller:
    x1_dtype, x2_dtype, k, n, layout, transposed = form

    def wrap(x1: Any, x2: Any) -> tuple[Packed, Packed]:
        if x1.dim() != 2 or x1.shape[1] * x1.itemsize != cdiv(k * FORMATS[x1_dtype].bits, 8):
            raise ArgumentError(
                f"x1 has shape {tuple(x1.shape)} of {x1.dtype}, but must hold rows of k={k} {x1_dtype}."
            )
        rows = Packed(_bytes(x1), x1_dtype, (len(x1), k), "nd")
        return rows, Packed(_bytes(x2), x2_dtype, (k, n), layout, transposed)

    return AllGatherCaller(lambda op, device: functions.kernel_for(op, device, None).prepared(op, device), wrap=wrap)


def _bytes(tensor: Tensor) -> Tensor:
    return (
        tensor.detach().contiguous().view(-1).view(torch.uint8)
        if tensor.numel()
        else tensor.new_empty(0, dtype=torch.uint8)
    )


@all_gather_matmul.register_fake
def _(x1: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, n, _, _, out_dtype, _, ranks = rest
    return x1.new_empty((ranks * x1.shape[0], n), dtype=out_dtype), x1.new_empty((ranks * x1.shape[0], x1.shape[1]))


@torch.library.custom_op("fractalmm::quantize_x1", mutates_args=())
def quantize_x1(x: Tensor, dtype: str, mode: str, group: str) -> tuple[Tensor, Tensor]:
    """The bytes of x's rows in `dtype`, and their scales in a `mode` that has them."""
    x1, scale = quantize_operands.quantize_x1(x.detach(), dtype, mode, named(group) if mode == "per_tensor" else None)
    return (tensor_of(x1.data) if isinstance(x1, Packed) else x1).view(torch.uint8), scale


@quantize_x1.register_fake
def _(x: Tensor, dtype: str, mode: str, group: str) -> tuple[Tensor, Tensor]:
    m, k = x.shape
    scale = x.new_empty(scale_shapes(mode, m, k, 1)[0], dtype=torch.float8_e8m0fnu if mode == "mx" else torch.float32)
    return x.new_empty((m, cdiv(k, FORMATS[dtype].per_unit)), dtype=torch.uint8), scale


@torch.library.custom_op("fractalmm::no_gradient", mutates_args=())
def _no_gradient(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    """It raises only when it is run, so a forward pass compiles whether or not its inputs require gradients."""
    raise NotImplementedError(_NO_GRADIENTS)


_no_gradient.register_fake(lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype))


def refuse_tangents(*tensors: Any) -> None:
    """Forward-mode differentiation would take a custom op's derivative to be zero."""
    if forward_ad._current_level >= 0 and any(
        t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors
    ):
        raise NotImplementedError(_NO_GRADIENTS)


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.inputs = [(list(i.shape), i.dtype) if isinstance(i, Tensor) and i.requires_grad else None for i in inputs]


def _backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
    gradient = next(each for each in reversed(gradients) if each is not None)
    return tuple(wanted and _no_gradient(gradient, *wanted) for wanted in ctx.inputs)


for _op in (weight_quant_matmul, all_gather_matmul, quantize_x1):
    _op.register_autograd(_backward, setup_context=_remember)
