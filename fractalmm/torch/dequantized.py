"""What a `QuantLinear` gives for its `weight`."""

import math
from typing import Any

import torch
from torch import Tensor

from ..errors import ArgumentError
from ..formats.packing import Packed
from ..formats.weights import QuantizedWeight
from .tensors import StandIn, aten

Form = tuple[str, int, int, bool, int]
"""A weight's dtype, k, n, whether it is transposed, and its group size."""
PARTS = ("packed", "scale", "offset", "order")
_SCALINGS = {aten.mul_.Tensor: 1, aten.mul_.Scalar: 1, aten.div_.Tensor: -1, aten.div_.Scalar: -1}


def weight_of(packed: Any, scale: Any, offset: Any, order: Any, form: Form) -> QuantizedWeight:
    name, k, n, transposed, group_size = form
    return QuantizedWeight(Packed(packed, name, (k, n), "nz", transposed), scale, offset, group_size, order)


def dense_rows(weight: QuantizedWeight, dtype: Any, device: Any) -> Tensor:
    """As nn.Linear's (n, k) weight."""
    return torch.from_numpy(weight.dequantize()).to(device, dtype).T.contiguous()


@torch.library.custom_op("fractalmm::dequantize", mutates_args=())
def _dequantize(
    packed: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    order: Tensor | None,
    name: str,
    k: int,
    n: int,
    transposed: bool,
    group_size: int,
    dtype: torch.dtype,
) -> Tensor:
    weight = weight_of(packed, scale, offset, order, (name, k, n, transposed, group_size))
    return dense_rows(weight, dtype, packed.device)


@_dequantize.register_fake
def _(packed: Tensor, *rest: Any) -> Tensor:
    *_, k, n, _, _, dtype = rest
    return packed.new_empty((n, k), dtype=dtype)


class Dequantized(StandIn):
    """A layer's buffers as nn.Linear's (n, k) weight. It can be scaled in place by a power of two, as RWKV does."""

    WAY_OUT = "Change a clone(), put that in an nn.Linear, and use QuantLinear.from_linear."
    _is_hf_initialized = True
    """transformers initialises any weight that lacks this."""

    @staticmethod
    def __new__(cls, packed: Any, scale: Any, offset: Any, order: Any, form: Form, dtype: Any) -> Dequantized:
        return Tensor._make_wrapper_subclass(cls, (form[2], form[1]), dtype=dtype, device=packed.device)

    def __init__(self, packed: Any, scale: Any, offset: Any, order: Any, form: Form, dtype: Any) -> None:
        self.packed, self.scale, self.offset, self.order, self.form = packed, scale, offset, order, form

    def dense(self) -> Any:
        return _dequantize(self.packed, self.scale, self.offset, self.order, *self.form, self.dtype)

    def again(self) -> Dequantized:
        return Dequantized(self.packed, self.scale, self.offset, self.order, self.form, self.dtype)

    def apply(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        if func in _SCALINGS and isinstance(args[0], int | float) and math.frexp(args[0])[0] == 0.5:
            self._scale_by(_SCALINGS[func] * (math.frexp(args[0])[1] - 1))
            return self
        return super().apply(func, *args, **kwargs)

    def _scale_by(self, exponent: int) -> None:
        is_e8m0 = self.scale.dtype == torch.uint8
        exact = self.scale.int() + exponent if is_e8m0 else self.scale.double() * 2.0**exponent
        stored = (exact.clamp(0, 254) if is_e8m0 else exact).to(self.scale.dtype)
        if not torch.equal(stored.to(exact.dtype), exact):
            raise ArgumentError(f"the weight's scales cannot hold 2^{exponent} times their values. Use float32 ones.")
        self.scale.copy_(stored)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.dense()

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return [name for name in PARTS if getattr(self, name) is not None], (self.form, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, size: Any, stride: Any) -> Dequantized:
        return Dequantized(*map(inner.get, PARTS), *context)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # With this, fused paths such as nn.TransformerEncoderLayer's leave a layer to its own forward.
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


torch.serialization.add_safe_globals([Dequantized])
