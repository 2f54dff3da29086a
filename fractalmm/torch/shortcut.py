"""A layer's eager calls. A small one's kernel takes less time than a custom op's dispatch or a weight's checks."""

from typing import Any

from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _get_tracing_state, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import Parameter

from .. import functions
from ..formats.weights import QuantizedWeight
from ..runtime.library import address_of, own_workspace
from ..runtime.replay import tensor_allocator
from ..signatures import WeightQuantMatmul


def needs_the_op(x: Tensor, *others: Any) -> bool:
    """Whether something in PyTorch has to see the call: a compiler, a tracer, a mode, a lazy tensor or autograd."""
    if is_compiling() or type(x) is not Tensor or _len_torch_dispatch_stack() or _get_tracing_state():
        return True
    if x.is_meta or x.is_neg() or _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    differentiates = is_grad_enabled()
    for other in others:
        if other is not None and (type(other) not in (Tensor, Parameter) or (differentiates and other.requires_grad)):
            return True
    return differentiates and x.requires_grad


def addresses_of(packed: Tensor, scale: Tensor, offset: Tensor | None, bias: Tensor | None) -> tuple[int, ...]:
    addresses: tuple[int, ...] = packed.data_ptr(), scale.data_ptr()
    if offset is not None:
        addresses += (offset.data_ptr(),)
    return addresses if bias is None else (*addresses, bias.data_ptr())


class Shortcut:
    """For inputs of x's dtype, while the layer's tensors are at `addresses`. It keeps them, so no others can be."""

    def __init__(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None, addresses: tuple[int, ...]) -> None:
        self.addresses, self._weight, self._bias = addresses, weight, bias if bias is None else bias.detach()
        self._last: tuple[Any, ...] = None, 0, None, 0
        op = WeightQuantMatmul.like(x, weight, bias)
        self._kernel: Any = None
        self._code: Any = None
        in_place = tuple(map(address_of, weight.arrays)) == addresses[: len(weight.arrays)]
        if not in_place:  # the weight has copies, which would not see a change to the layer's own
            self.addresses = ()
        plain_bias = bias is None or (bias.is_cpu and bias.is_contiguous() and bias.numel())
        if weight.scale.device == "cpu" and in_place and plain_bias:
            self._code = functions.kernel_for(op, "cpu", None).code.by_address
            self._kernel = self._code.function(len(addresses) + 4)

    def run(self, x: Tensor, bias: Tensor | None) -> Tensor:
        shape, rows, empty, size = self._last
        if x.shape != shape or not (x.is_cpu and x.is_contiguous()):
            k, n = self._weight.shape
            if self._kernel is None or not x.is_cpu or x.shape[-1:] != (k,):
                return functions.weight_quant_matmul(x, self._weight, bias)
            x, rows = x.contiguous(), x.numel() // k
            empty, size = tensor_allocator(x.new_empty(0), (*x.shape[:-1], n)), self._code.workspace_size(rows)
            self._last = x.shape, rows, empty, size
        y = empty()
        self._kernel(rows, x.data_ptr(), *self.addresses, y.data_ptr(), own_workspace(size))
        return y
