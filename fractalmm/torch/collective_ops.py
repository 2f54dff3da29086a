"""The collectives as torch.library custom ops. A group is its name, from `groups.name_of`."""

import zlib
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._library.effects import EffectType

from .. import quantize_operands
from ..errors import ArgumentError
from ..formats.packing import Packed
from ..formats.table import FORMATS, cdiv
from ..operators import KINDS, AllGatherMatmul, AllGatherWeightQuantMatmul, MatmulReduce, WeightQuantMatmulReduce
from ..operators import epilogue as epilogue_rules
from ..operators.scaled import scale_shapes
from ..operators.vendor import size_of_group
from ..operators.weight_quant import weight_of_arrays
from ..packaging.sources import IN_USE
from ..runtime.call import Bound
from ..runtime.collective import call_collective
from ..runtime.communicators.exchange import Exchange
from .groups import name_of, named, raise_in_group
from .native_ops import check_devices, fake, fields_of
from .nz import tiles_of
from .ops import needs_the_op, refuse_tangents, without_gradients
from .tensors import tensor_of

_SLOTS = len(WeightQuantMatmulReduce.inputs())
_NONES = (None,) * _SLOTS
_TENSORS = "".join(f"Tensor? input_{slot}, " for slot in range(_SLOTS))
_SCHEMA = f"({_TENSORS}str form, str group, int ranks, int rank) -> Tensor"


def check_world_size(world_size: int, size: int) -> None:
    if size != world_size:
        raise ArgumentError(f"world_size is {world_size}, but the group has {size} ranks.")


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
    check_world_size(ranks, size_of_group(comm))

    def shaped(gathered: Any) -> Tensor:
        return tensor_of(gathered.data).view(x1.dtype).view(ranks * len(x1), x1.shape[1])

    def bind(ranks: int, rank: int) -> Bound:
        operands = *_operands(x1, x2, form), *factors, out_dtype
        return AllGatherMatmul.bind(None, *operands, local_scale=form[-2], fast_accumulate=form[-1])

    key = _all_gather_form(form, out_dtype), x1, x2, *factors, None
    return call_collective(IN_USE, key, bind, x1, comm, None, gather_out, shaped)


_all_gather_form = lru_cache(1024)(lambda *values: repr(values))


def _operands(x1: Tensor, x2: Tensor, form: Any) -> tuple[Packed, Packed]:
    x1_dtype, x2_dtype, k, n, layout, transposed, *_ = form
    if x1.dim() != 2 or x1.shape[1] * x1.itemsize != cdiv(k * FORMATS[x1_dtype].bits, 8):
        raise ArgumentError(f"x1 has shape {tuple(x1.shape)} of {x1.dtype}, but must hold rows of k={k} {x1_dtype}.")
    return Packed(_bytes(x1), x1_dtype, (len(x1), k), "nd"), Packed(_bytes(x2), x2_dtype, (k, n), layout, transposed)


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
    comm = named(group) if mode == "per_tensor" else None
    try:
        x1, scale = quantize_operands.quantize_x1(x.detach(), dtype, mode, comm)
    except Exception as error:  # such as a NaN in this rank's rows. The others have gone on to the gather.
        raise_in_group(group, error)
    return (tensor_of(x1.data) if isinstance(x1, Packed) else x1).view(torch.uint8), scale


@quantize_x1.register_fake
def _(x: Tensor, dtype: str, mode: str, group: str) -> tuple[Tensor, Tensor]:
    m, k = x.shape
    scale = x.new_empty(scale_shapes(mode, m, k, 1)[0], dtype=torch.float8_e8m0fnu if mode == "mx" else torch.float32)
    return x.new_empty((m, cdiv(k, FORMATS[dtype].per_unit)), dtype=torch.uint8), scale


@torch.library.custom_op("fractalmm::collective", mutates_args=(), schema=_SCHEMA)
def collective(*given: Any) -> Tensor:
    """A sum across ranks, or an AllGather with a quantised weight: its inputs, and None for the other slots.

    Its form is that of a native op, with `scatter` and `before_sum`.
    """
    *inputs, form, group, ranks, _ = given
    check_world_size(ranks, size_of_group(comm := named(group)))
    with torch.no_grad():
        return _launch(form, tuple(inputs), comm)


@collective.register_fake
def _(*given: Any) -> Tensor:
    *inputs, form, _, ranks, rank = given
    y, fields = fake(*inputs, form), fields_of(form)
    if fields["kind"] == AllGatherWeightQuantMatmul.kind:
        return y.new_empty((ranks * y.shape[0], *y.shape[1:]))
    return y.new_empty(((y.shape[0] + ranks - 1 - rank) // ranks, *y.shape[1:])) if fields.get("scatter") else y


def call(form: str, inputs: tuple[Any, ...], group: Any) -> Tensor:
    """That op, without PyTorch's dispatcher where nothing needs that. `group` is a `Group`."""
    if not needs_the_op(*inputs):
        return _launch(form, inputs, group.comm)
    refuse_tangents(*inputs)
    return collective(*inputs, *[None] * (_SLOTS - len(inputs)), form, group.name, group.size, group.rank)


def _launch(form: str, inputs: tuple[Any, ...], comm: Any) -> Tensor:
    key = (form, *inputs, *_NONES)[: _key_length(form)]
    return call_collective(IN_USE, key, lambda *ranks: _bind(form, key[1:-1], *ranks), key[1], comm)[0]


@lru_cache(1024)
def _key_length(form: str) -> int:
    return 2 + len(KINDS[fields_of(form)["kind"]].inputs())


def _bind(form: str, inputs: tuple[Any, ...], ranks: int, rank: int) -> Bound:
    fields, (x, weight, *others) = fields_of(form), inputs[: -len(epilogue_rules.NO_OPERANDS)]
    epilogue, out = epilogue_rules.from_fields(fields, inputs[2 + len(others) :]), fields.get("out")
    flags = {name: fields.get(name, False) for name in ("scatter", "before_sum")}
    if fields["kind"] == MatmulReduce.kind:
        operands = _operands(x, weight, list(map(fields.get, ("x1", "weight", "k", "n", "layout", "transposed"))))
        return MatmulReduce.bind(None, *operands, *others, out, epilogue, ranks, rank, **flags)  # type: ignore[call-arg]
    *factors, bias = others
    arguments = None, x, weight_of_arrays(fields, weight, *factors), bias, fields["activations"], epilogue, out, ranks
    if fields["kind"] == AllGatherWeightQuantMatmul.kind:
        return AllGatherWeightQuantMatmul.bind(*arguments, gather_out=False)
    return WeightQuantMatmulReduce.bind(*arguments, rank, **flags)


@torch.library.custom_op("fractalmm::gather_columns", mutates_args=())
def _gather_columns(y: Tensor, widths: list[int], group: str) -> Tensor:
    return _side_by_side(y, widths, named(group))


_gather_columns.register_fake(lambda y, widths, group: y.new_empty((*y.shape[:-1], sum(widths))))


def gather_columns(y: Tensor, widths: list[int], group: Any) -> Tensor:
    """Every rank's y side by side. `widths` has each one's columns."""
    refuse_tangents(y)
    return _gather_columns(y, widths, group.name) if needs_the_op(y) else _side_by_side(y, widths, group.comm)


def _side_by_side(y: Tensor, widths: list[int], comm: Any) -> Tensor:
    pieces = y.new_empty((len(widths), *y.shape[:-1], max(widths)))
    facts = ("the call", "a gather of columns"), ("the shape", str(tuple(pieces.shape[1:]))), ("y", str(y.dtype))
    with Exchange(comm, None) as exchange:
        own = pieces[exchange.rank]
        own[..., : y.shape[-1]], own[..., y.shape[-1] :] = y, 0
        if y.is_cpu:
            exchange.gather(facts, np.asarray(pieces.view(torch.uint8)))
        elif exchange.size > 1:
            exchange.agree(facts)
            torch.distributed.all_gather(list(pieces), own, comm)
    return torch.cat([piece[..., :width] for piece, width in zip(pieces, widths, strict=True)], -1)


@torch.library.custom_op("fractalmm::agree_on_tokens", mutates_args=())
def agree_on_tokens(tokens: Tensor, group: str) -> None:
    """Raises unless every rank has the same."""
    checksum = zlib.crc32(np.asarray(tokens.long().cpu()).tobytes())
    with Exchange(named(group), None) as exchange:
        exchange.agree((("the call", "a model's forward"), ("the checksum of input_ids", checksum)))


agree_on_tokens.register_fake(lambda tokens, group: None)
without_gradients(all_gather_matmul, quantize_x1, collective, _gather_columns)
# Ranks match their calls by order, so a compiler must neither move one nor drop one whose result is empty or unused.
for _op in (all_gather_matmul, quantize_x1, collective, _gather_columns, agree_on_tokens):
    _op.register_effect(EffectType.ORDERED)
