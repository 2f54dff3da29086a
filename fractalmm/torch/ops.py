"""The operators as torch.library custom ops, under torch.ops.fractalmm.

A packed operand is its bytes, with the `dtype`, shape, `layout` and `transposed` that `Packed` takes.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _get_tracing_state, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from .. import functions
from ..errors import ArgumentError
from ..formats.packing import Packed
from ..formats.table import FORMATS, cdiv
from ..formats.weights import QuantizedWeight
from ..operators.all_gather import scale_shapes
from ..operators.vendor import size_of_group
from ..packaging import sources
from ..runtime import quantize_operands
from ..runtime.all_gather import AllGatherCaller
from ..runtime.replay import Launch, Replays, look_at
from .groups import named
from .nz import tiles_of
from .tensors import tensor_of

_PLAIN = Tensor, torch.nn.Parameter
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
    order: Tensor | None = None,
) -> Tensor:
    if layout == "nd" and (tiles := tiles_of(weight, dtype)) is not None:
        weight, layout = tiles, "nz"
    arrays = x, weight, scale, offset, order, bias, quant_scale, quant_offset
    return eager_weight_quant_matmul(arrays, (dtype, k, n, layout, transposed, group_size))


def _checked_weight_quant_matmul(arrays: tuple[Any, ...], form: tuple[Any, ...], out: None, launch: Launch) -> Tensor:
    x, weight, scale, offset, order, bias, quant_scale, quant_offset = arrays
    dtype, k, n, layout, transposed, group_size = form
    packed = Packed(weight, dtype, (k, n), layout, transposed)
    w = QuantizedWeight(packed if layout == "nz" else packed.with_layout("nz"), scale, offset, group_size, order)
    with torch.no_grad():
        return functions.checked_weight_quant(x, w, bias, quant_scale, quant_offset, out, launch)


_replays = Replays(_checked_weight_quant_matmul)


def eager_weight_quant_matmul(arrays: tuple[Any, ...], form: tuple[Any, ...]) -> Tensor:
    """The op without PyTorch's dispatcher, which takes longer than a small kernel.

    `arrays` are in the kernel's order, and `form` is the op's other arguments, which must be of their exact types.
    """
    seen, addresses = look_at(arrays)
    return _replays(arrays, form, None, look=(seen and (seen, form), addresses))


def needs_the_op(x: Tensor, *others: Any) -> bool:
    """Whether something in PyTorch has to see the call: a compiler, a tracer, a mode, a lazy tensor or autograd."""
    if is_compiling() or type(x) is not Tensor or _len_torch_dispatch_stack() or _get_tracing_state():
        return True
    if x.is_meta or x.is_neg() or _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    differentiates = is_grad_enabled()
    for other in others:
        if other is not None and (type(other) not in _PLAIN or (differentiates and other.requires_grad)):
            return True
    return differentiates and x.requires_grad


def _check_devices(x: Tensor, *others: Any) -> None:
    """One argument on the meta device sends a call to the fake op, whose result would be memory that nothing wrote."""
    for other in others:
        if isinstance(other, Tensor) and other.device != x.device and not x.is_meta:
            raise ArgumentError(f"an argument is on {other.device}, but x is on {x.device}. Load or move it first.")


@weight_quant_matmul.register_fake
def _(x: Tensor, *rest: Any) -> Tensor:
    _, _, _, _, quant_scale, _, _, k, n, *_ = rest
    _check_devices(x, *rest)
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
    local_scale: bool = False,
    fast_accumulate: bool = False,
) -> tuple[Tensor, Tensor]:
    """x1 has two axes, and the gathered rows come back in its dtype. `group` is from `groups.name_of`."""
    if layout == "nd" and (tiles := tiles_of(x2, x2_dtype)) is not None:
        x2, layout = tiles, "nz"
    form = x1_dtype, x2_dtype, k, n, layout, transposed, local_scale, fast_accumulate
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
    x1_dtype, x2_dtype, k, n, layout, transposed, local_scale, fast_accumulate = form

    def wrap(x1: Any, x2: Any) -> tuple[Packed, Packed]:
        if x1.dim() != 2 or x1.shape[1] * x1.itemsize != cdiv(k * FORMATS[x1_dtype].bits, 8):
            raise ArgumentError(
                f"x1 has shape {tuple(x1.shape)} of {x1.dtype}, but must hold rows of k={k} {x1_dtype}."
            )
        rows = Packed(_bytes(x1), x1_dtype, (len(x1), k), "nd")
        return rows, Packed(_bytes(x2), x2_dtype, (k, n), layout, transposed)

    def find(op: Any, device: str) -> Any:
        return sources.kernel_for(op, device, None).prepared(op, device)

    return AllGatherCaller(find, wrap=wrap, local_scale=local_scale, fast_accumulate=fast_accumulate)


def _bytes(tensor: Tensor) -> Tensor:
    return (
        tensor.detach().contiguous().view(-1).view(torch.uint8)
        if tensor.numel()
        else tensor.new_empty(0, dtype=torch.uint8)
    )


@all_gather_matmul.register_fake
def _(x1: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    n, _, _, out_dtype, _, ranks = rest[7:13]
    _check_devices(x1, *rest)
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
