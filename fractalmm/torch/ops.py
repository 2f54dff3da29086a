"""The operators as torch.library custom ops, under torch.ops.fractalmm.

A packed operand is its bytes, with the `dtype`, shape, `layout` and `transposed` that `Packed` takes.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .. import checks
from ..operators import KINDS, GroupedMatmul, WeightQuantGradient, WeightQuantMatmul
from ..operators.epilogue import NO_OPERANDS, OUTPUT_TYPES, check_epilogue
from ..packaging.sources import IN_USE
from ..runtime import native
from ..runtime.watching import has_tangent, is_watched
from .native_ops import check_devices, fake, fields_of, form_of, launch

_PLAIN = Tensor, torch.nn.Parameter
_NO_GRADIENTS = (
    "fractalmm has no gradients but those of the plain weight-quantised matmul's x and bias, backwards and on a CPU."
)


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
    activations: str | None = None,
) -> Tensor:
    form = weight_quant_form(quant_scale is not None, (dtype, k, n, layout, transposed, group_size, activations))
    return launch(form, (x, weight, scale, offset, order, bias, quant_scale, quant_offset, *NO_OPERANDS))


@lru_cache(1024)
def weight_quant_form(gives_int8: bool, values: tuple[Any, ...]) -> str:
    """For the native op. `values` are this op's, from `dtype` to `group_size`, and `activations`."""
    fields = dict(zip(("weight", "k", "n", "layout", "transposed", "group_size", "activations"), values, strict=True))
    return form_of({"kind": WeightQuantMatmul.kind, **fields, **({"out": "int8"} if gives_int8 else {})})


def call_weight_quant_matmul(
    x: Tensor,
    weight: Any,
    scale: Any,
    offset: Any,
    order: Any,
    bias: Any,
    quant_scale: Any,
    quant_offset: Any,
    values: tuple[Any, ...],
) -> Tensor:
    """The op, without PyTorch's dispatcher where nothing needs that."""
    # The native entry declines calls that need the op, so they are looked at here only if it has.
    if _is_eager(x):
        form = weight_quant_form(quant_scale is not None, values)
        key = form, x, weight, scale, offset, order, bias, quant_scale, quant_offset, None, None, None, None, None
        if (y := native.call(IN_USE.scope, key)) is not None:
            return y
        if not needs_the_op(*key[1:]):
            return launch(form, key[1:-1])
    refuse_tangents(x, scale, offset, bias, quant_scale, quant_offset)
    return weight_quant_matmul(
        x, weight, scale, offset, bias, quant_scale, quant_offset, *values[:-1], order, values[-1]
    )


@weight_quant_matmul.register_torch_dispatch(FunctionalTensorMode)
def _(mode: Any, op: Any, types: Any, arguments: Any, options: Any) -> Tensor:
    """A compiler meets it here after autograd has, and is given the native op. An exported program keeps this one."""
    if _is_exporting():
        return mode.__torch_dispatch__(op, types, arguments, options)
    given = dict(zip((each.name for each in op._schema.arguments), arguments, strict=False)) | options
    sizes = {name: int(given[name]) for name in ("k", "n", "group_size")}
    values = given["dtype"], sizes["k"], sizes["n"], given["layout"], given["transposed"], sizes["group_size"]
    form = weight_quant_form(given["quant_scale"] is not None, (*values, given.get("activations")))
    with mode:
        return torch.ops.fractalmm.launch_weight_quant_matmul(*map(given.get, WeightQuantMatmul.inputs()), form)


def _is_exporting() -> bool:
    from torch.export._trace import custom_triton_ops_decomposition_disabled

    return bool(custom_triton_ops_decomposition_disabled())


_SLOTS = len(WeightQuantMatmul.inputs())
# Autograd does not follow a list that holds None, so each input is an argument.
_SCHEMA = f"({''.join(f'Tensor? input_{slot}, ' for slot in range(_SLOTS))}str form) -> Tensor"


def _native_arguments(*given: Any) -> tuple[str, tuple[Any, ...]]:
    """The operator's kind, and its own inputs."""
    kind = fields_of(given[-1])["kind"]
    return kind, given[: len(KINDS[kind].inputs())]


@torch.library.custom_op("fractalmm::matmul", mutates_args=(), schema=_SCHEMA)
def matmul(*given: Any) -> Tensor:
    """Any operator that has a native op, with that op's inputs, then None for the other slots, and then its form."""
    return launch(given[-1], _native_arguments(*given)[1])


matmul.register_fake(fake)


@matmul.register_torch_dispatch(FunctionalTensorMode)
def _(mode: Any, op: Any, types: Any, arguments: Any, options: Any) -> Tensor:
    if _is_exporting():
        return mode.__torch_dispatch__(op, types, arguments, options)
    kind, inputs = _native_arguments(*arguments)
    with mode:
        return getattr(torch.ops.fractalmm, f"launch_{kind}")(*inputs, arguments[-1])


@torch.compiler.assume_constant_result
def fused_form(kind: str, values: tuple[Any, ...], formula: str, parts: int, out: Any, scatter: bool = False) -> str:
    return _cached_fused_form(kind, values, formula, parts, out, scatter)


@lru_cache(1024)
def _cached_fused_form(kind: str, values: tuple[Any, ...], formula: str, parts: int, out: Any, scatter: bool) -> str:
    fields = fields_of(weight_quant_form(False, values))
    fields |= {"kind": kind, "n": checks.width_of_a_part(fields["n"], parts), "epilogue": formula, "parts": parts}
    fields |= {"scatter": True} if scatter else {}
    return form_of(fields | ({} if out is None else {"out": checks.dtype_name("out_dtype", out, OUTPUT_TYPES)}))


def call_fused(kind: str, inputs: tuple[Any, ...], values: tuple[Any, ...], epilogue: Any, out_dtype: Any) -> Tensor:
    """`inputs` are those before the epilogue's operands, and `values` are `call_weight_quant_matmul`'s."""
    bound = check_epilogue(epilogue, None)
    form = fused_form(kind, values, bound.formula, bound.parts, out_dtype)
    inputs = *inputs, *bound.operands, *NO_OPERANDS[len(bound.operands) :]
    if not needs_the_op(*inputs):
        return launch(form, inputs)
    refuse_tangents(*inputs)
    return matmul(*inputs, *[None] * (_SLOTS - len(inputs)), form)


def grouped_matmul(
    x: Tensor,
    data: Tensor,
    scale: Tensor,
    offset: Any,
    bias: Any,
    counts: Tensor,
    values: tuple[Any, ...],
    epilogue: Any = None,
) -> Tensor:
    """On a `StackedWeight`'s arrays. `values` are its dtype, k, columns, transposed, group_size and activations."""
    inputs = x.contiguous(), data, scale, offset, bias, counts
    return call_fused(GroupedMatmul.kind, inputs, (*values[:3], "nz", *values[3:]), epilogue, None)


def _is_eager(x: Tensor) -> bool:
    return not is_dynamo_compiling() and type(x) is Tensor


def needs_the_op(x: Tensor, *others: Any) -> bool:
    """Whether the call is watched, or has a lazy tensor, or one that autograd follows."""
    if not _is_eager(x) or is_watched() or x.is_meta or x.is_neg() or _are_functorch_transforms_active():
        return True
    differentiates = is_grad_enabled()
    for other in others:
        if other is not None and (type(other) not in _PLAIN or (differentiates and other.requires_grad)):
            return True
    return differentiates and x.requires_grad


@weight_quant_matmul.register_fake
def _(x: Tensor, *rest: Any) -> Tensor:
    _, _, _, _, quant_scale, _, _, k, n, *_ = rest
    check_devices(x, *rest)
    torch._check(x.shape[-1] == k, lambda: f"x has shape {tuple(x.shape)}, but the weight needs (..., {k})")
    return x.new_empty((*x.shape[:-1], n), dtype=x.dtype if quant_scale is None else torch.int8)


@torch.library.custom_op("fractalmm::no_gradient", mutates_args=())
def _no_gradient(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    """It raises only when it is run, so a forward pass compiles whether or not its inputs require gradients."""
    raise NotImplementedError(_NO_GRADIENTS)


_no_gradient.register_fake(lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype))


def refuse_tangents(*tensors: Any) -> None:
    """Forward-mode differentiation would take a custom op's derivative to be zero."""
    if forward_ad._current_level >= 0 and any(t is not None and has_tangent(t) for t in tensors):
        raise NotImplementedError(_NO_GRADIENTS)


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.inputs = [(list(i.shape), i.dtype) if isinstance(i, Tensor) and i.requires_grad else None for i in inputs]


def _backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
    gradient = next(each for each in reversed(gradients) if each is not None)
    return tuple(wanted and _no_gradient(gradient, *wanted) for wanted in ctx.inputs)


def without_gradients(*ops: Any) -> None:
    for op in ops:
        op.register_autograd(_backward, setup_context=_remember)


without_gradients(matmul)


def _remember_weight(ctx: Any, inputs: Any, output: Any) -> None:
    _remember(ctx, inputs, output)
    x, weight, scale, offset, _, quant_scale, _, *values, order, _ = inputs
    ctx.values = tuple(values) if quant_scale is None and x.device.type == "cpu" else None
    if ctx.values and x.requires_grad:
        ctx.save_for_backward(weight, scale, offset, order)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    """Where x is rounded to int8, they are those of the matmul that does not round it."""
    of_x, of_bias = ctx.inputs[0], ctx.inputs[4]
    known: dict[int, Tensor] = {}
    if ctx.values and of_x:
        (dtype, k, n, *rest), (weight, scale, offset, order) = ctx.values, ctx.saved_tensors
        form = fused_form(
            WeightQuantGradient.kind, (dtype, int(n), int(k), *rest[:2], int(rest[2]), None), "t0", 1, None
        )
        stored = matmul(gradient.contiguous(), weight, scale, offset, *[None] * (_SLOTS - 4), form)
        known[0] = stored if order is None else stored.index_select(-1, order.argsort())
    if ctx.values and of_bias and 0 not in of_bias[0]:
        known[4] = gradient.reshape(-1, gradient.shape[-1]).sum(0, dtype=torch.float32).to(of_bias[1]).view(of_bias[0])
    return tuple(
        known[i] if i in known else wanted and _no_gradient(gradient, *wanted) for i, wanted in enumerate(ctx.inputs)
    )


weight_quant_matmul.register_autograd(_gradients, setup_context=_remember_weight)
