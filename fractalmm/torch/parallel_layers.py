"""Layers that hold one rank's share of a weight."""

from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled

from .. import checks
from ..checkpoints.saved import FORM_TYPES
from ..errors import ArgumentError
from ..formats.packing import Packed
from ..formats.sharding import bounds_of
from ..formats.weights import QuantizedWeight
from ..operators import AllGatherWeightQuantMatmul, WeightQuantMatmulReduce
from ..operators.epilogue import check_epilogue
from ..operators.scaled import MODES, check_mode, mode_of
from ..quantize_operands import quantize_x2
from ..runtime.arrays import as_array
from . import collective_ops, ops
from .groups import Group, raise_in_group
from .layers import _FLOATS, QuantLinear, _autocast, _own, _PackedLinear, dense_weight
from .tensors import tensor_of

ADAPTED = "base_layer"
"""Where PEFT keeps a layer. Its adapter stays whole, so the layer has to take and give whole tensors."""
_NESTED = "x is nested, but every rank must pass as many rows. Pad it."
_NO_EPILOGUE = check_epilogue(None, None)


class ShardLinear(QuantLinear):
    """A `QuantLinear` on the share of a weight that this rank of `comm` has. None is one rank alone."""

    def __init__(self, weight: QuantizedWeight, bias: Any = None, comm: Any = None, **options: Any) -> None:
        super().__init__(weight, bias, **options)
        self.group = Group(comm)

    @classmethod
    def from_linear(cls, *arguments: Any, **options: Any) -> Any:
        raise ArgumentError(f"a {cls.__name__} is made from a shard: quantise the whole weight, and call its shard().")

    def _together(self, kind: str, x: Tensor, epilogue: Any, out_dtype: Any, scatter: bool = False) -> Tensor:
        if x.is_nested:
            raise ArgumentError(_NESTED)
        x, buffers, bias = _autocast(x) if _is_any_autocast_enabled() else x, self._buffers, self.bias
        bias = bias if bias is None or bias.dtype == x.dtype else bias.float()
        bound = _NO_EPILOGUE if epilogue is None else check_epilogue(epilogue, None)
        form = ops.fused_form(kind, self._values, bound.formula, bound.parts, out_dtype, scatter)
        weight = buffers["packed"], buffers["scale"], buffers.get("offset"), buffers.get("order")
        return collective_ops.call(form, (x.contiguous(), *weight, bias, *bound.operands), self.group)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, ranks={self.group.size}"


def _refuse_new_adapter(owner: nn.Module, name: str, layer: Any) -> None:
    """It would be sized for the share, and nothing would add up the ranks' parts of its output."""
    if name == ADAPTED and name not in owner._modules and isinstance(layer, ShardLinear) and layer.group.size > 1:
        raise ArgumentError(
            f"an adapter cannot be added to a {type(layer).__name__}, which is one rank's share of a layer. "
            "Add or load the adapter first, and then call parallelize."
        )


nn.modules.module.register_module_module_registration_hook(_refuse_new_adapter)


class ColumnParallelLinear(ShardLinear):
    """A `QuantLinear` that has some columns of a layer, and gives those of y.

    Args:
        weight: This rank's columns, from `w.shard(rank, ranks, axis=1)`.
        bias: The same columns of it.
        comm: A communicator.
        gather_input: Whether each rank passes only its part of x's first axis, which are then gathered.
        widths: The number of columns on each rank. With them, it gives all the columns.
        options: `QuantLinear`'s.
    """

    def __init__(
        self,
        weight: QuantizedWeight,
        bias: Any = None,
        comm: Any = None,
        *,
        gather_input: bool = False,
        widths: list[int] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(weight, bias, comm, **options)
        self.gather_input, self.widths = checks.flag("gather_input", gather_input), widths and list(widths)
        if widths and (len(widths) != self.group.size or widths[self.group.rank] != self.out_features):
            raise ArgumentError(f"widths is {widths}, but must have each rank's columns: {self.out_features} for this.")

    def forward(self, x: Tensor, epilogue: Any = None, out_dtype: Any = None) -> Tensor:
        try:
            if self.gather_input:
                y = self._together(AllGatherWeightQuantMatmul.kind, x, epilogue, out_dtype)
            else:
                y = super().forward(x, epilogue, out_dtype)
        except Exception as error:
            raise_in_group(self.group.name if self.gather_input or self.widths else None, error)
        if not self.widths:
            return y
        parts = self.out_features // y.shape[-1]
        return collective_ops.gather_columns(y, [width // parts for width in self.widths], self.group)


class RowParallelLinear(ShardLinear):
    """A `QuantLinear` that has some rows of a layer. It takes those columns of x, and gives the ranks' sum.

    Args:
        weight: This rank's rows, from `w.shard(rank, ranks, axis=0)`.
        bias: The whole of it.
        comm: A communicator.
        scatter: Whether it gives only this rank's share of y's rows.
        columns: A slice. With it, the layer takes all of x, and picks those.
        options: `QuantLinear`'s.
    """

    def __init__(
        self,
        weight: QuantizedWeight,
        bias: Any = None,
        comm: Any = None,
        *,
        scatter: bool = False,
        columns: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(weight, bias, comm, **options)
        self.scatter, self._range = checks.flag("scatter", scatter), columns if isinstance(columns, slice) else None
        self.columns = None
        if columns is not None and self._range is None:
            del self.columns
            self.register_buffer("columns", _own(columns).to(self.packed.device))

    def forward(self, x: Tensor, epilogue: Any = None, out_dtype: Any = None) -> Tensor:
        try:
            if self.columns is not None:
                x = x.index_select(-1, self.columns)
            elif self._range:
                x = x[..., self._range]
            return self._together(WeightQuantMatmulReduce.kind, x, epilogue, out_dtype, self.scatter)
        except Exception as error:
            raise_in_group(self.group.name, error)


class SharedLinear(nn.Linear):
    """A dense layer that every rank holds whole, such as a tied head. Each computes some of its columns."""

    def __init__(self, linear: nn.Linear, comm: Any) -> None:
        super().__init__(linear.in_features, linear.out_features, False, "meta")
        self.weight, self.bias = linear.weight, linear.bias
        self.group = Group(comm)

    def forward(self, x: Tensor) -> Tensor:
        # The weight may have been tied to a larger embedding since.
        group, weight = self.group, self.weight
        parts = [bounds_of(len(weight), 1, rank, group.size) for rank in range(group.size)]
        own = parts[group.rank]
        try:
            y = nn.functional.linear(x, weight[own], None if self.bias is None else self.bias[own])
        except Exception as error:
            raise_in_group(group.name, error)
        return collective_ops.gather_columns(y, [each.stop - each.start for each in parts], group)


class AllGatherLinear(_PackedLinear):
    """A layer for `all_gather_matmul`'s scaled modes. Each rank has some columns, and passes its part of x's rows.

    Args:
        x2: This rank's columns, from `quantize_x2` or `shard_x2`.
        x2_scale: Their scales.
        bias: The same columns of it.
        comm: A communicator, or None for one rank alone.
        mode: The one that x2 was quantised for.
        fast_accumulate: It allows a GPU's FP8 tensor cores, which lose bits.
    """

    fast_accumulate = False

    def __init__(
        self,
        x2: Packed,
        x2_scale: Any = None,
        bias: Any = None,
        comm: Any = None,
        mode: str | None = None,
        *,
        fast_accumulate: bool = False,
    ) -> None:
        if not isinstance(x2, Packed):
            raise ArgumentError(f"x2 is a {type(x2).__name__}, but must be a Packed. Make one with quantize_x2().")
        scale = None if x2_scale is None else as_array("x2_scale", x2_scale, constant=True)
        mode = check_mode(checks.dtype_name("x2", x2.dtype, FORM_TYPES), mode or mode_of(x2.dtype, scale, scale))
        super().__init__(x2, list(MODES).index(mode), bias, scale=scale)
        self.mode, self.group = mode, Group(comm)
        self.fast_accumulate = checks.flag("fast_accumulate", fast_accumulate)

    @classmethod
    def from_linear(
        cls, linear: Any, comm: Any = None, dtype: Any = None, mode: str | None = None, *, fast_accumulate: bool = False
    ) -> AllGatherLinear:
        """From this rank's own part of a layer. `dtype` defaults to its weight's, and integers to per_token."""
        x2, scale = quantize_x2(dense_weight(linear), dtype or linear.weight.dtype, mode)
        scale = None if scale is None else tensor_of(scale).to(linear.weight.device)
        return cls(x2.to(linear.weight), scale, linear.bias, comm, mode, fast_accumulate=fast_accumulate)

    def forward(self, x: Any, x_scale: Tensor | None = None, out_dtype: Any = None) -> Tensor:
        """x is quantised for the layer's mode, unless it has been already."""
        try:
            return self._gather_and_multiply(x, x_scale, out_dtype)
        except Exception as error:
            raise_in_group(self.group.name, error)

    def _gather_and_multiply(self, x: Any, x_scale: Tensor | None, out_dtype: Any) -> Tensor:
        if isinstance(x, Packed):
            wanted = self.weight_dtype, self.in_features, "nd", False
            if (x.dtype, x.shape[1], x.layout, x.transposed) != wanted:
                raise ArgumentError(f"x is {x}, but must be ND rows of {wanted[1]} {wanted[0]}. Use quantize_x1.")
            x = tensor_of(x.data)
        ops.refuse_tangents(x, self.bias)
        if x.is_nested:
            raise ArgumentError(_NESTED)
        x = _autocast(x)
        x1, bias, group = x.reshape(-1, x.shape[-1]), self.bias, self.group
        if x.dtype not in _FLOATS and x_scale is None and self.mode != "per_channel":
            raise ArgumentError(f"x is {x.dtype} and x_scale is missing, but {self.mode} mode needs it. Pass both.")
        if x.dtype in _FLOATS:
            if x_scale is not None:
                raise ArgumentError(f"x_scale is given, but x is {x.dtype}, and not quantised. Pass x alone.")
            out_dtype = out_dtype or x.dtype
            if self.mode not in ("plain", "per_channel"):
                x1, x_scale = collective_ops.quantize_x1(x1, self.weight_dtype, self.mode, group.name)
            elif str(x.dtype) != f"torch.{self.weight_dtype}":
                raise ArgumentError(
                    f"x is {x.dtype}, but in {self.mode} mode it must be {self.weight_dtype}. Convert it."
                )
        factors = None if bias is None else bias.float(), x_scale, self.scale
        # In the modes whose bias comes before the scales, a layer's own bias is added afterwards.
        afterwards = bias is not None and self.mode in ("per_tensor", "per_channel", "per_token")
        factors = None if afterwards else factors[0], *factors[1:]
        x1_dtype = self.weight_dtype if x1.dtype == torch.uint8 else str(x1.dtype).removeprefix("torch.")
        form = x1_dtype, *self._bytes_as_ops_take_them(), False, self.fast_accumulate
        y_dtype = torch.float32 if afterwards else out_dtype or torch.bfloat16
        y, _ = collective_ops.call_all_gather_matmul(
            x1, self._buffers["packed"], factors, form, y_dtype, group.name, group.size, False
        )
        y = (y + bias).to(out_dtype or torch.bfloat16) if afterwards else y
        return y.view(group.size * x.shape[0], *x.shape[1:-1], self.out_features) if x.dim() > 1 else y

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode}, ranks={self.group.size}"
