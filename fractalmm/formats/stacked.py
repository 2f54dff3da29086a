"""The weights of a layer's experts, in one piece of memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .. import checks
from ..errors import ArgumentError
from ..runtime.arrays import aligned_zeros, as_array, common_device, dense, empty_beside, moved
from ..runtime.tensor_memory import ArrayHolder
from .packing import Packed
from .weights import QuantizedWeight

MOST_EXPERTS = 4096


@dataclass(frozen=True, eq=False, repr=False)
class StackedWeight(ArrayHolder):
    """What `stack` gives: `QuantizedWeight`s of one kind. Each array has a first axis of experts, and `w[e]` is one."""

    data: Any
    scale: Any
    offset: Any
    dtype: str
    shape: tuple[int, int]
    """Of one expert."""
    group_size: int | None = None
    transposed: bool = False

    def __post_init__(self) -> None:
        given = {"data": self.data, "scale": self.scale, "offset": self.offset}
        arrays = {name: dense(as_array(name, each, constant=True)) for name, each in given.items() if each is not None}
        common_device(arrays)
        experts = checks.integer("the number of experts", len(arrays["data"]), 1, MOST_EXPERTS)
        for name, array in arrays.items():
            if array.ndim < 2 or len(array) != experts:
                raise ArgumentError(f"{name} has shape {array.shape}, but needs a first axis of {experts} experts.")
        vars(self).update(arrays)
        first = self[0]
        vars(self).update(dtype=first.dtype, shape=first.shape, group_size=first.group_size, traits=first.traits)
        data, scale = self.data.reshape(experts, -1).view(np.uint8), self.scale.view(first.scale.dtype)
        self._hold(data=data, scale=scale, offset=self.offset)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, expert: int) -> QuantizedWeight:
        """It shares this one's memory."""
        expert = range(len(self))[expert]
        packed = Packed(self.data[expert], self.dtype, self.shape, "nz", self.transposed)
        return QuantizedWeight(
            packed, self.scale[expert], None if self.offset is None else self.offset[expert], self.group_size
        )

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.data, self.scale, self.offset) if array is not None)

    @cached_property
    def call_key(self) -> tuple[Any, ...]:
        """As a `QuantizedWeight`'s, with no order."""
        return repr(self), *map(self._memory, ("data", "scale", "offset"))

    def _with(self, arrays: Any) -> tuple[Any, ...]:
        parts = (None if array is None else arrays(array) for array in (self.data, self.scale, self.offset))
        return *parts, self.dtype, self.shape, self.group_size, self.transposed

    def to(self, where: Any) -> "StackedWeight":
        return StackedWeight(*self._with(lambda array: moved(array, where)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._with(lambda array: array)

    def __deepcopy__(self, memo: Any) -> "StackedWeight":
        return stack(list(self))  # type: ignore[call-overload]

    def __repr__(self) -> str:
        return f"StackedWeight({len(self)} x {self[0]!r})"


def stack(weights: Sequence[QuantizedWeight]) -> StackedWeight:
    """Copies a list of `weights` of one kind and shape into a `StackedWeight`, for `grouped_matmul`."""
    if not isinstance(weights, Sequence) or not weights or not all(isinstance(w, QuantizedWeight) for w in weights):
        raise ArgumentError("weights must be a list of one or more QuantizedWeight. Make each with quantize().")
    first = weights[0]
    for number, weight in enumerate(weights):
        if weight.order is not None:
            raise ArgumentError(f"weight {number} has an order, but experts share their rows of x. Call each alone.")
        if weight.traits != first.traits:
            raise ArgumentError(f"weight {number} is {weight}, but weight 0 is {first}. Quantise them alike.")
        common_device({"weight 0": first.scale, f"weight {number}": weight.scale})

    def stacked(*arrays: Any) -> Any:
        shape, dtype = (len(arrays), *arrays[0].shape), arrays[0].dtype
        whole = aligned_zeros(shape, dtype) if arrays[0].device == "cpu" else empty_beside(arrays[0], shape, dtype)
        for expert, array in enumerate(arrays):
            whole[expert] = array.reshape(shape[1:])
        return whole

    data, scale, offset = (*map(stacked, *(weight.arrays for weight in weights)), None)[:3]
    return StackedWeight(data, scale, offset, first.dtype, first.shape, first.group_size, first.packed.transposed)
