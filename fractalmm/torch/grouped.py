"""A layer with a weight for each expert."""

from typing import Any

from torch import Tensor

from ..errors import ArgumentError
from ..formats.stacked import StackedWeight
from ..operators.weight_quant import check_activations
from . import ops
from .layers import _autocast, _PackedLinear


class GroupedLinear(_PackedLinear):
    """`grouped_matmul` as a layer, which is called with x and the counts.

    Args:
        weight: A `StackedWeight`.
        bias: A row for each expert.
        epilogue: It is applied in every call.
        activations: "int8" allows x to be rounded, which is faster.
        k_first: For saving: whether the model's dense stack was (experts, k, n), and not (experts, n, k).
        paired: For saving: whether that stack's even columns were moved before its odd ones.
    """

    _is_hf_initialized = True
    """transformers takes it for the stack that it replaces, and initialises any that lacks this."""

    def __init__(
        self,
        weight: StackedWeight,
        bias: Any = None,
        *,
        epilogue: Any = None,
        activations: Any = None,
        k_first: bool = True,
        paired: bool = False,
    ) -> None:
        if not isinstance(weight, StackedWeight):
            raise ArgumentError(f"weight is a {type(weight).__name__}, but must be a StackedWeight. Use stack().")
        first, stack_form = weight[0], (len(weight), int(k_first), int(paired))
        buffers = {"packed": weight.data, "scale": weight.scale, "offset": weight.offset}
        super().__init__(first.packed, first.group_size, bias, *stack_form, **buffers)
        self.num_experts, self.group_size, self.paired = len(weight), first.group_size, paired
        self.epilogue, self.activations = epilogue, activations

    @property
    def activations(self) -> str | None:
        """As a `QuantLinear`'s."""
        return self._values[-1]

    @activations.setter
    def activations(self, name: Any) -> None:
        sizes = self.in_features, self.out_features, self.transposed, self.group_size
        self._values = self.weight_dtype, *sizes, check_activations(name, self.weight_dtype)

    def forward(self, x: Tensor, counts: Tensor, *, with_epilogue: bool = True) -> Tensor:
        """x's rows are in order of expert, and `counts[e]` of them are e's."""
        x, bias, epilogue = _autocast(x), self.bias, self.epilogue if with_epilogue else None
        if bias is not None and bias.dtype != x.dtype:
            bias = bias.float()
        return ops.grouped_matmul(x, self.packed, self.scale, self.offset, bias, counts, self._values, epilogue)

    def extra_repr(self) -> str:
        rounding = ", activations=int8" * bool(self.activations)
        return f"experts={self.num_experts}, {super().extra_repr()}, group_size={self.group_size}{rounding}"
