"""The operators as torch.library custom ops, under torch.ops.fractalmm.

A packed operand is its bytes, with the `dtype`, shape, `layout` and `transposed` that `Packed` takes.
"""

import json
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .. import checks, quantize_operands
from ..errors import ArgumentError
from ..formats.packing import Packed
from ..formats.table import FORMATS, cdiv
from ..operators import KINDS, AllGatherMatmul, GroupedMatmul, WeightQuantMatmul
from ..operators.epilogue import NO_OPERANDS, OUTPUT_TYPES, check_epilogue
from ..operators.scaled import scale_shapes
from ..operators.vendor import size_of_group
from ..packaging.sources import IN_USE
from ..runtime import native
from ..runtime.call import Bound
from ..runtime.collective import call_collective
from .groups import name_of, named
from .native_ops import check_devices, fake, launch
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
    activations: str | None = None,
) -> Tensor:
    form = weight_quant_form(quant_scale is not None, (dtype, k, n, layout, transposed, group_size, activations))
    return launch(form, (x, weight, scale, offset, order, bias, quant_scale, quant_offset, *NO_OPERANDS))


@lru_cache(1024)
def weight_quant_form(gives_int8: bool, values: tuple[Any, ...]) -> str:
    """For the native op. `values` are this op's, from `dtype` to `group_size`, and `activations`."""
    fields = dict(zip(("weight", "k", "n", "layout", "transposed", "group_size", "activations"), values, strict=True))
    return json.dumps({"kind": WeightQuantMatmul.kind, **fields, **({"out": "int8"} if gives_int8 else {})})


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
    # The native entry declines tensors that need the op, so they are looked at here only if it has.
    if not is_watched(x):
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
    kind = json.loads(given[-1])["kind"]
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
def _fused_form(kind: str, values: tuple[Any, ...], formula: str, parts: int, out: Any) -> str:
    return _cached_fused_form(kind, values, formula, parts, out)


@lru_cache(1024)
def _cached_fused_form(kind: str, values: tuple[Any, ...], formula: str, parts: int, out: Any) -> str:
    fields = json.loads(weight_quant_form(False, values))
    if fields["n"] % parts:
        raise ArgumentError(f"the weight has {fields['n']} columns, which parts=2 cannot pair. Pass 2n.")
    fields |= {"kind": kind, "n": fields["n"] // parts, "epilogue": formula, "parts": parts}
    return json.dumps(fields | ({} if out is None else {"out": checks.dtype_name("out_dtype", out, OUTPUT_TYPES)}))


def call_fused(kind: str, inputs: tuple[Any, ...], values: tuple[Any, ...], epilogue: Any, out_dtype: Any) -> Tensor:
    """`inputs` are those before the epilogue's operands, and `values` are `call_weight_quant_matmul`'s."""
    bound = check_epilogue(epilogue, None)
    form = _fused_form(kind, values, bound.formula, bound.parts, out_dtype)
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


def is_watched(x: Tensor) -> bool:
    """Whether a compiler, a tracer, a mode, a subclass or forward differentiation has to see a call on x."""
    if is_dynamo_compiling() or type(x) is not Tensor or forward_ad._current_level >= 0:
        return True
    return _len_torch_dispatch_stack() > 0 or _is_tracing()


def needs_the_op(x: Tensor, *others: Any) -> bool:
    """Whether the call is watched, or has a lazy tensor, or one that autograd follows."""
    if is_watched(x) or x.is_meta or x.is_neg() or _are_functorch_transforms_active():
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
        return _all_gather(x1, x2, (bias, x1_scale, x2_scale), form, out_dtype, named(group), ranks, True)


def call_all_gather_matmul(
    x1: Tensor, x2: Tensor, factors: Any, form: Any, out_dtype: Any, group: Any, ranks: int, gather_out: bool
) -> tuple[Tensor, Any]:
    """The op, without PyTorch's dispatcher where nothing needs that. `group` is a communicator or its name."""
    if needs_the_op(x1, x2, *factors):
        return all_gather_matmul(x1, x2, *factors, *form[:-2], out_dtype, name_of(group), ranks, *form[-2:])
    comm = named(name_of(group)) if group is None or isinstance(group, str) else group
    return _all_gather(x1, x2, factors, form, out_dtype, comm, ranks, gather_out)


def _all_gather(
    x1: Tensor, x2: Tensor, factors: Any, form: Any, out_dtype: Any, comm: Any, ranks: int, gather_out: bool
) -> tuple[Tensor, Any]:
    """Unless `gather_out`, the gathered rows are None."""
    if size_of_group(comm) != ranks:
        raise ArgumentError(f"world_size is {ranks}, but the group has {size_of_group(comm)} ranks.")

    def shaped(gathered: Any) -> Tensor:
        return tensor_of(gathered.data).view(x1.dtype).view(ranks * len(x1), x1.shape[1])

    key = _all_gather_form(form, out_dtype), x1, x2, *factors, None
    bind = partial(_bind_all_gather, x1, x2, factors, form, out_dtype)
    return call_collective(IN_USE, key, lambda *ranks: bind(), x1, comm, None, gather_out, shaped)


_all_gather_form = lru_cache(1024)(lambda *values: repr(values))


def _bind_all_gather(x1: Tensor, x2: Tensor, factors: Any, form: Any, out_dtype: Any) -> Bound:
    x1_dtype, x2_dtype, k, n, layout, transposed, local_scale, fast_accumulate = form
    if x1.dim() != 2 or x1.shape[1] * x1.itemsize != cdiv(k * FORMATS[x1_dtype].bits, 8):
        raise ArgumentError(f"x1 has shape {tuple(x1.shape)} of {x1.dtype}, but must hold rows of k={k} {x1_dtype}.")
    rows, weight = (
        Packed(_bytes(x1), x1_dtype, (len(x1), k), "nd"),
        Packed(_bytes(x2), x2_dtype, (k, n), layout, transposed),
    )
    numerics = {"local_scale": local_scale, "fast_accumulate": fast_accumulate}
    bias, x1_scale, x2_scale = factors
    return AllGatherMatmul.bind(None, rows, weight, bias, x1_scale, x2_scale, out_dtype, **numerics)


def _bytes(tensor: Tensor) -> Tensor:
    return (
        tensor.detach().contiguous().view(-1).view(torch.uint8)
        if tensor.numel()
        else tensor.new_empty(0, dtype=torch.uint8)
    )


@all_gather_matmul.register_fake
def _(x1: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    n, _, _, out_dtype, _, ranks = rest[7:13]
    check_devices(x1, *rest)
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


for _op in (weight_quant_matmul, matmul, all_gather_matmul, quantize_x1):
    _op.register_autograd(_backward, setup_context=_remember)
