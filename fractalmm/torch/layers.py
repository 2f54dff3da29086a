"""Layers that stand in for nn.Linear."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import checks
from ..arrays import as_array, to_host
from ..errors import ArgumentError
from ..formats.packing import Packed
from ..formats.quantize import quantize
from ..formats.table import E8M0
from ..formats.weights import QuantizedWeight
from ..quantize_operands import quantize_x2
from ..signatures.all_gather import MODES, check_mode
from ..signatures.all_gather_arguments import mode_of
from ..signatures.weight_quant import check_weight
from . import ops
from .groups import Group
from .shortcut import Shortcut, addresses_of, needs_the_op
from .tensors import Dequantized, tensor_of

_CODES = ("int8", "int4", "float4_e2m1fn", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "hifloat8")
"""A saved `form` names its type by a position here, so this only ever grows."""


def dense_weight(linear: Any) -> Any:
    """The (k, n) weight of an nn.Linear, or of transformers' Conv1D, in NumPy."""
    weight = to_host(as_array("the layer's weight", linear.weight, constant=True))
    return weight.T if isinstance(linear, nn.Linear) else weight


def _own(array: Any) -> Any:
    """A copy that starts on a cache line. E8M0 becomes bytes, which every way of saving a model knows."""
    if array is None:
        return None
    array = as_array("array", array, constant=True)
    return tensor_of(array.view("uint8") if array.dtype.name == E8M0 else array).clone(
        memory_format=torch.contiguous_format
    )


class _PackedLinear(nn.Module):
    """Its buffers change device with the module, but never dtype. `form` guards a state_dict of another kind."""

    def __init__(self, packed: Packed, scaling: int, bias: Any, **buffers: Any) -> None:
        super().__init__()
        self.in_features, self.out_features = packed.shape
        self.weight_dtype, self.layout, self.transposed = packed.dtype, packed.layout, packed.transposed
        self._form = [_CODES.index(packed.dtype), *packed.shape, packed.layout == "nz", packed.transposed, scaling]
        for name, array in {"packed": packed.data.view("uint8").reshape(-1), **buffers}.items():
            if array is None:  # torch.export miscounts buffers that are None
                setattr(self, name, None)
            else:
                self.register_buffer(name, _own(array))
        self.register_buffer("form", torch.tensor(self._form, device=self.packed.device))
        self.bias = bias if bias is None or isinstance(bias, nn.Parameter) else nn.Parameter(_own(bias), False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keeping_bits(tensor: Tensor) -> Tensor:
            if not any(tensor is buffer for buffer in self._buffers.values()):
                return fn(tensor)
            if vars(tensor).get("moved", [None])[0] is not fn:  # a layer that shares it has not been here already
                moved = fn(raw := tensor.view(torch.uint8))
                moved = moved.view(tensor.dtype) if moved.dtype == torch.uint8 else tensor.to(moved.device)
                if moved.device == raw.device and not moved.is_meta and moved.data_ptr() == raw.data_ptr():
                    return tensor
                tensor.moved = fn, moved
            return tensor.moved[1]

        return super()._apply(keeping_bits, recurse)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        errors, form = rest[-1], state.get(f"{prefix}form")
        if form is not None and not form.is_meta and form.tolist() != self._form:
            errors.append(f"{prefix}form is {form.tolist()}, but this layer's is {list(map(int, self._form))}: {self}.")
            return
        for name in ("packed", "scale", "offset", "order"):
            given, buffer = state.get(prefix + name), self._buffers.get(name)
            if given is not None and (buffer is None or given.dtype != buffer.dtype):
                errors.append(f"{prefix}{name} is {given.dtype}, but this layer's is {getattr(buffer, 'dtype', None)}.")
                return
        super()._load_from_state_dict(state, prefix, *rest)

    def _bytes_as_ops_take_them(self) -> tuple[Any, ...]:
        return self.weight_dtype, self.in_features, self.out_features, self.layout, self.transposed

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, weight={self.weight_dtype}"


class QuantLinear(_PackedLinear):
    """`x @ weight + bias` for a `QuantizedWeight` of shape (in_features, out_features), in x's dtype."""

    def __init__(self, weight: QuantizedWeight, bias: Any = None, dtype: Any = None) -> None:
        """`dtype` is what its `weight` claims to be, until the module is converted to another."""
        check_weight(weight)
        super().__init__(
            weight.packed, weight.group_size, bias, scale=weight.scale, offset=weight.offset, order=weight.order
        )
        self.group_size, self._shortcuts = weight.group_size, dict[Any, Any]()
        self._dtype = dtype or torch.get_default_dtype()

    @classmethod
    def from_linear(
        cls, linear: Any, dtype: Any = "int4", group_size: int | None = None, **options: Any
    ) -> "QuantLinear":
        """It takes `quantize`'s options, and keeps the layer's bias."""
        return cls(
            quantize(dense_weight(linear), dtype, group_size, **options).to(linear.weight),
            linear.bias,
            linear.weight.dtype,
        )

    def with_bias(self, bias: Any) -> "QuantLinear":
        """Another layer on the same weight."""
        twin = copy.deepcopy(self, {id(tensor): tensor for tensor in (*self.buffers(), *self.parameters())})
        twin.bias = bias
        return twin

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._dtype, self._shortcuts = fn(torch.empty(0, dtype=self._dtype)).dtype, {}
        return super()._apply(fn, recurse)

    def quantized_weight(self) -> QuantizedWeight:
        """It shares the layer's memory."""
        packed = Packed(self.packed, self.weight_dtype, (self.in_features, self.out_features), "nz", self.transposed)
        return QuantizedWeight(packed, self.scale, self.offset, self.group_size, self.order)

    @property
    def weight(self) -> Tensor:
        """For code that looks at a layer's weight. Its shape, dtype and device are free, and its values are slow."""
        return Dequantized(
            self.quantized_weight, (self.out_features, self.in_features), self._dtype, self.packed.device
        )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_shortcuts": {}}

    def forward(self, x: Tensor) -> Tensor:
        buffers, bias, dtype = self._buffers, self.bias, x.dtype
        packed, scale, offset = buffers["packed"], buffers["scale"], buffers.get("offset")
        if "order" in buffers:
            x = x.index_select(-1, buffers["order"])
        if bias is not None and bias.dtype != dtype:
            bias = bias.float()
        if needs_the_op(x, bias):
            ops.refuse_tangents(x, bias)
            form = self._bytes_as_ops_take_them()
            return ops.weight_quant_matmul(x, packed, scale, offset, bias, None, None, *form, self.group_size)
        addresses = addresses_of(packed, scale, offset, bias)
        shortcut = self._shortcuts.get(dtype)
        if shortcut is None or shortcut.addresses != addresses:
            weight = QuantizedWeight(self.quantized_weight().packed, scale, offset, self.group_size)
            shortcut = self._shortcuts[dtype] = Shortcut(x, weight, bias, addresses)
        return shortcut.run(x, bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, group_size={self.group_size}"


class AllGatherLinear(_PackedLinear):
    """A column-parallel layer whose input's first axis is split among the ranks of `comm`.

    `x2` and `x2_scale` are this rank's columns, as `quantize_x2` or `shard_x2` gives them. None is one rank alone.
    """

    def __init__(
        self, x2: Packed, x2_scale: Any = None, bias: Any = None, comm: Any = None, mode: str | None = None
    ) -> None:
        if not isinstance(x2, Packed):
            raise ArgumentError(f"x2 is a {type(x2).__name__}, but must be a Packed. Make one with quantize_x2().")
        scale = None if x2_scale is None else as_array("x2_scale", x2_scale, constant=True)
        mode = check_mode(checks.dtype_name("x2", x2.dtype, _CODES), mode or mode_of(x2.dtype, scale, scale))
        super().__init__(x2, list(MODES).index(mode), bias, scale=scale)
        self.mode, self.group = mode, Group(comm)

    @classmethod
    def from_linear(
        cls, linear: Any, comm: Any = None, dtype: Any = None, mode: str | None = None
    ) -> "AllGatherLinear":
        """From this rank's own part of a layer. `dtype` defaults to its weight's, and integers to per_token."""
        x2, scale = quantize_x2(dense_weight(linear), dtype or linear.weight.dtype, mode)
        scale = None if scale is None else tensor_of(scale).to(linear.weight.device)
        return cls(x2.to(linear.weight), scale, linear.bias, comm, mode)

    def forward(self, x: Tensor, x_scale: Tensor | None = None, out_dtype: Any = None) -> Tensor:
        """x is quantised for the layer's mode, on the CPU, unless it has been already."""
        ops.refuse_tangents(x, self.bias)
        x1, bias, group = x.reshape(-1, x.shape[-1]), self.bias, self.group
        if x.dtype in (torch.float16, torch.bfloat16, torch.float32):
            out_dtype = out_dtype or x.dtype
            if self.mode not in ("plain", "per_channel"):
                x1, x_scale = ops.quantize_x1(x1, self.weight_dtype, self.mode, group.name)
            elif str(x.dtype) != f"torch.{self.weight_dtype}":
                raise ArgumentError(
                    f"x is {x.dtype}, but in {self.mode} mode it must be {self.weight_dtype}. Convert it."
                )
        factors = None if bias is None else bias.float(), x_scale, self.scale
        # In the modes whose bias comes before the scales, a layer's own bias is added afterwards.
        afterwards = bias is not None and self.mode in ("per_tensor", "per_channel", "per_token")
        y, _ = ops.all_gather_matmul(
            x1,
            self.packed,
            None if afterwards else factors[0],
            *factors[1:],
            self.weight_dtype if x1.dtype == torch.uint8 else str(x1.dtype).removeprefix("torch."),
            *self._bytes_as_ops_take_them(),
            torch.float32 if afterwards else out_dtype or torch.bfloat16,
            group.name,
            group.size,
        )
        y = (y + bias).to(out_dtype or torch.bfloat16) if afterwards else y
        return y.view(group.size * x.shape[0], *x.shape[1:-1], self.out_features) if x.dim() > 1 else y

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode}, ranks={self.group.size}"
