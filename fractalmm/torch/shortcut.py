"""A layer's eager calls. A small one's kernel takes less time than a custom op's dispatch or a weight's checks."""

from typing import Any

from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _get_tracing_state, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from .. import functions
from ..formats.weights import QuantizedWeight
from ..runtime.library import address_of
from ..signatures import WeightQuantMatmul


def needs_the_op(x: Tensor, bias: Tensor | None) -> bool:
    """Whether something in PyTorch has to see the call: a compiler, a tracer, a mode, a lazy tensor or autograd."""
    if is_compiling() or type(x) is not Tensor or _len_torch_dispatch_stack() or _get_tracing_state():
        return True
    if x.is_meta or x.is_neg() or _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    return is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))


def addresses_of(packed: Tensor, scale: Tensor, offset: Tensor | None, bias: Tensor | None) -> tuple[int, ...]:
    addresses: tuple[int, ...] = packed.data_ptr(), scale.data_ptr()
    if offset is not None:
        addresses += (offset.data_ptr(),)
    return addresses if bias is None else (*addresses, bias.data_ptr())


class Shortcut:
    """For inputs of x's dtype, while the layer's tensors are at `addresses`. It keeps them, so no others can be."""

    def __init__(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None, addresses: tuple[int, ...]) -> None:
        self.addresses, self._weight, self._bias = addresses, weight, bias if bias is None else bias.detach()
        self._last: tuple[Any, ...] = None, 0, ()
        op = WeightQuantMatmul.like(x, weight, bias)
        self._kernel: Any = None
        in_place = tuple(map(address_of, weight.arrays)) == addresses[: len(weight.arrays)]
        if not in_place:  # the weight has copies, which would not see a change to the layer's own
            self.addresses = ()
        plain_bias = bias is None or (bias.is_cpu and bias.is_contiguous() and bias.numel())
        if weight.scale.device == "cpu" and in_place and plain_bias:
            self._kernel = functions.kernel_for(op, "cpu", None).code.by_address.unchecked(len(addresses) + 2)

    def run(self, x: Tensor, bias: Tensor | None) -> Tensor:
        shape, rows, result_shape = self._last
        if x.shape != shape or not (x.is_cpu and x.is_contiguous()):
            k, n = self._weight.shape
            if self._kernel is None or not x.is_cpu or x.shape[-1:] != (k,):
                return functions.weight_quant_matmul(x, self._weight, bias)
            x = x.contiguous()
            _, rows, result_shape = self._last = x.shape, x.numel() // k, (*x.shape[:-1], n)
        y = x.new_empty(*result_shape)
        self._kernel(rows, x.data_ptr(), *self.addresses, y.data_ptr())
        return y
