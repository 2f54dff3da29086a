"""Layers that stand in for nn.Linear."""

import copy
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled
from torch.utils.weak import WeakIdKeyDictionary

from ..checkpoints.saved import form_of
from ..errors import ArgumentError
from ..formats.packing import Packed
from ..formats.quantize import quantize
from ..formats.table import E8M0
from ..formats.weights import QuantizedWeight, check_order
from ..operators.scaled import MODES, SCALE_BLOCK
from ..operators.weight_quant import WeightQuantMatmul, check_activations, check_weight
from ..runtime.arrays import as_array, to_host
from . import ops
from .dequantized import PARTS, Dequantized, Form, weight_of
from .tensors import tensor_of

_STATE_VERSION = 2
"""A `state_dict` holds it under `weight`, so that a dense layer refuses that state, and is not left as it was."""
_FLOATS = torch.float16, torch.bfloat16, torch.float32
_moved: weakref.WeakKeyDictionary[Any, WeakIdKeyDictionary] = weakref.WeakKeyDictionary()
"""For the length of one `Module.to`: where each buffer went, so that layers which share it go on doing so."""


def _is_state_version(value: Any) -> bool:
    return isinstance(value, Tensor) and value.shape == (1,)


def _autocast(x: Tensor) -> Tensor:
    """x in the type that nn.Linear would compute in."""
    device = x.device.type
    casts = x.dtype in _FLOATS and not x.is_meta and torch.is_autocast_enabled(device)
    return x.to(torch.get_autocast_dtype(device)) if casts else x


def dense_weight(linear: Any, values: Any = None) -> Any:
    """The (k, n) weight of an nn.Linear, or of transformers' Conv1D, in NumPy. `values` stand for the layer's own."""
    weight = to_host(as_array("the layer's weight", linear.weight if values is None else values, constant=True))
    return weight.T if isinstance(linear, nn.Linear) else weight


def _own(array: Any) -> Any:
    """A copy that starts on a cache line. E8M0 becomes bytes, which every way of saving a model knows."""
    if array is None:
        return None
    array = as_array("array", array, constant=True)
    with torch.inference_mode(False):  # or a layer that was made in that mode could not load a state outside it
        return tensor_of(array.view("uint8") if array.dtype.name == E8M0 else array).clone(
            memory_format=torch.contiguous_format
        )


class _PackedLinear(nn.Module):
    """Its buffers change device with the module, but never dtype. `form` guards a state_dict of another kind."""

    _joint: Any = None
    """Set while `fuse` has it joined with other layers."""

    def __init__(self, packed: Packed, scaling: int, bias: Any, /, *stack_form: int, **buffers: Any) -> None:
        nn.Module.__init__(self)  # nn.Linear's would make a dense weight
        self.in_features, self.out_features = packed.shape
        self.weight_dtype, self.layout, self.transposed = packed.dtype, packed.layout, packed.transposed
        self._form = [*form_of(packed, scaling), *stack_form]
        for name, array in {"packed": packed.data.view("uint8").reshape(-1), **buffers}.items():
            if array is None:  # torch.export miscounts buffers that are None
                setattr(self, name, None)
            else:
                self.register_buffer(name, _own(array))
        self.register_buffer("form", _own(torch.tensor(self._form, device=self.packed.device)))
        self.bias = bias if bias is None or isinstance(bias, nn.Parameter) else nn.Parameter(_own(bias), False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        done = _moved.setdefault(fn, WeakIdKeyDictionary())

        def keeping_bits(tensor: Tensor) -> Tensor:
            if not any(tensor is buffer for buffer in self._buffers.values()):
                return fn(tensor)
            if tensor not in done:
                moved = fn(raw := tensor.contiguous().view(torch.uint8))
                if moved is raw:
                    return tensor
                done[tensor] = moved.view(tensor.dtype) if moved.dtype == torch.uint8 else tensor.to(moved.device)
            return done[tensor]

        super()._apply(keeping_bits, recurse)
        self._buffers_changed()
        return self

    def _buffers_changed(self) -> None:
        if self._joint is not None:
            self._joint.check()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in PARTS and isinstance(value, Tensor):  # it stays a buffer, even if it was None or is a Parameter
            self.__dict__.pop(name, None)
            self.register_buffer(name, value.detach() if isinstance(value, nn.Parameter) else value)
            self._buffers_changed()
        elif name != "weight":
            super().__setattr__(name, value)
        elif not _is_state_version(value):
            self._set_weight(value)

    def with_bias(self, bias: Any) -> Self:
        """Another layer on the same weight."""
        twin = copy.deepcopy(self, {id(tensor): tensor for tensor in (*self.buffers(), *self.parameters())})
        twin.bias = bias
        return twin

    def _set_weight(self, weight: Any) -> None:
        raise ArgumentError(
            f"a {type(self).__name__}'s weight is packed, so it cannot be set or tied to a {type(weight).__name__}. "
            "Make another layer with from_linear, or leave this one dense."
        )

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        state[f"{prefix}weight"] = torch.tensor([_STATE_VERSION], dtype=torch.uint8, device=self.packed.device)
        super()._save_to_state_dict(state, prefix, keep_vars)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        state = {key: value for key, value in state.items() if key.startswith(prefix)}
        try:
            self._check_state(state, prefix)
        except ArgumentError as error:
            rest[-1].append(f"{prefix}{error}")
        else:
            super()._load_from_state_dict(state, prefix, *rest)

    def _check_state(self, state: dict[str, Any], prefix: str) -> None:
        """It takes out of `state` what is not a buffer's, and brings the rest to this layer's types."""
        version, form = state.pop(f"{prefix}weight", None), state.get(f"{prefix}form")
        if version is not None and not _is_state_version(version):
            raise ArgumentError(f"weight is dense, but this layer is {self}. Load the state, and then quantise.")
        if version is not None and not version.is_meta and version.item() > _STATE_VERSION:
            raise ArgumentError(f"weight says format version {version.item()}. Upgrade fractalmm.")
        if form is not None and not form.is_meta:
            if form.tolist() not in self._readable_forms():
                raise ArgumentError(f"form is {form.tolist()}, but this layer's is {self._form}: {self}.")
            state[f"{prefix}form"] = form.new_tensor(self._form)
        if (order := state.get(f"{prefix}order")) is not None and not order.is_meta:
            state[f"{prefix}order"] = tensor_of(check_order(order, self.in_features))
        for name in PARTS:
            given, buffer = state.get(prefix + name), self._buffers.get(name)
            if given is not None and (buffer is None or given.dtype != buffer.dtype):
                raise ArgumentError(f"{name} is {given.dtype}, but this layer's is {getattr(buffer, 'dtype', None)}.")
            if given is None and buffer is not None and f"{prefix}packed" in state:
                raise ArgumentError(f"{name} is missing, and this layer's own would not fit the new codes.")

    def _readable_forms(self) -> list[list[int]]:
        return [self._form]

    def _bytes_as_ops_take_them(self) -> tuple[Any, ...]:
        return self.weight_dtype, self.in_features, self.out_features, self.layout, self.transposed

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, weight={self.weight_dtype}"


class QuantLinear(_PackedLinear, nn.Linear):
    """`x @ weight + bias`, in x's dtype. It is an nn.Linear, so that libraries such as PEFT take it for one.

    Args:
        weight: A `QuantizedWeight` of shape (in_features, out_features). `from_linear` makes one of a dense layer's.
        bias: A value for each output.
        dtype: What its `weight` claims to be, until the module is converted to another.
        activations: "int8" allows x to be rounded, which is faster.
    """

    def __init__(
        self, weight: QuantizedWeight, bias: Any = None, dtype: Any = None, *, activations: Any = None
    ) -> None:
        check_weight(weight)
        super().__init__(
            weight.packed, weight.group_size, bias, scale=weight.scale, offset=weight.offset, order=weight.order
        )
        self.group_size, self._dtype = weight.group_size, dtype or torch.get_default_dtype()
        self.activations = activations

    @classmethod
    def from_linear(
        cls, linear: Any, dtype: Any = "int4", group_size: int | None = None, *, activations: Any = None, **options: Any
    ) -> QuantLinear:
        """It takes `quantize`'s options, and keeps the layer's bias."""
        weight = quantize(dense_weight(linear), dtype, group_size, **options)
        return cls(weight.to(linear.weight), linear.bias, linear.weight.dtype, activations=activations)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._dtype = fn(torch.empty(0, dtype=self._dtype)).dtype
        return super()._apply(fn, recurse)

    def _readable_forms(self) -> list[list[int]]:
        """An `AllGatherLinear` in per_block has the same buffers as a layer whose scales are by those blocks."""
        by_blocks = [*self._form[:-1], list(MODES).index("per_block")]
        return [self._form, *[by_blocks] * (self.group_size == SCALE_BLOCK)]

    def _weight_parts(self) -> tuple[Any, Any, Any, Any, Form]:
        form = self.weight_dtype, self.in_features, self.out_features, self.transposed, self.group_size
        return self.packed, self.scale, self.offset, self.order, form

    def quantized_weight(self) -> QuantizedWeight:
        """It shares the layer's memory."""
        return weight_of(*self._weight_parts())

    @property
    def weight(self) -> Tensor:
        """For code that looks at a layer's weight. Its shape, dtype and device are free, and its values are slow."""
        return Dequantized(*self._weight_parts(), self._dtype)

    def _set_weight(self, weight: Any) -> None:
        """Another layer's weight is shared from now on, as nn.Linear's would be."""
        if not isinstance(weight, Dequantized):
            return super()._set_weight(weight)
        if (
            weight.form != self._weight_parts()[-1]
            or weight.__tensor_flatten__()[0] != self.weight.__tensor_flatten__()[0]
        ):
            raise ArgumentError(f"weight is of another kind than this layer's: {self}. Use with_bias on its layer.")
        self._buffers.update({name: getattr(weight, name) for name in PARTS if name in self._buffers})
        return self._buffers_changed()

    @cached_property
    def _values(self) -> tuple[Any, ...]:
        """Those of the op's arguments that are no tensors."""
        return *self._bytes_as_ops_take_them(), self.group_size, None

    @property
    def activations(self) -> str | None:
        """ "int8" if x may be rounded to that. It is no part of the layer's state, and may be set at any time."""
        return self._values[-1]

    @activations.setter
    def activations(self, name: Any) -> None:
        self._values = *self._values[:-1], check_activations(name, self.weight_dtype)

    def forward(self, x: Tensor, epilogue: Any = None, out_dtype: Any = None) -> Tensor:
        """It takes `fm.weight_quant_matmul`'s `epilogue` and `out_dtype`."""
        if x.is_nested:
            return self._on_nested(x, epilogue, out_dtype)
        return self.multiply(x, self.bias, epilogue, out_dtype)

    def multiply(self, x: Tensor, bias: Tensor | None, epilogue: Any = None, out_dtype: Any = None) -> Tensor:
        """`forward`, with another bias."""
        if _is_any_autocast_enabled():
            x = _autocast(x)
        buffers = self._buffers  # a module's attributes are slow to look up
        if bias is not None and bias.dtype != x.dtype:
            bias = bias.float()
        packed, scale, offset, order = buffers["packed"], buffers["scale"], buffers.get("offset"), buffers.get("order")
        if epilogue is not None or out_dtype is not None:
            inputs = x.contiguous(), packed, scale, offset, order, bias, None, None
            return ops.call_fused(WeightQuantMatmul.kind, inputs, self._values, epilogue, out_dtype)
        return ops.call_weight_quant_matmul(
            x.contiguous(), packed, scale, offset, order, bias, None, None, self._values
        )

    def _on_nested(self, x: Tensor, *options: Any) -> Tensor:
        if x.layout == torch.jagged:
            ragged = next(axis for axis, size in enumerate(x.shape) if isinstance(size, torch.SymInt))
            y = self.forward(x.values(), *options)
            return torch.nested.nested_tensor_from_jagged(y, x.offsets(), x.lengths(), jagged_dim=ragged)
        return torch.nested.as_nested_tensor([self.forward(part, *options) for part in x.unbind()])

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, group_size={self.group_size}" + ", activations=int8" * bool(self.activations)
