"""Stand-ins that carry a weight through transformers' loader, which renames, splits, casts and ties it as any other."""

from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..checkpoints.experts import pairing
from ..formats.columns import columns_of, joined, why_not_joinable
from ..formats.quantize import quantize
from ..formats.stacked import StackedWeight, stack
from ..formats.weights import QuantizedWeight
from ..runtime.arrays import as_array, to_host
from .tensors import StandIn, aten

Experts = list[list[QuantizedWeight]]


class StoredWeight(StandIn):
    """A quantised weight in a dense one's shape: (n, k), or (k, n) if `k_first`. It lasts while a model loads."""

    WAY_OUT = "Skip this layer."

    @staticmethod
    def __new__(cls, weight: QuantizedWeight, k_first: bool, dtype: Any, device: Any = "cpu") -> StoredWeight:
        shape = weight.shape if k_first else weight.shape[::-1]
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def __init__(self, weight: QuantizedWeight, k_first: bool, dtype: Any, device: Any = "cpu") -> None:
        self.quantized, self.k_first = weight, k_first

    def dense(self) -> Any:
        values = torch.from_numpy(self.quantized.dequantize())
        return (values if self.k_first else values.T).to(self.device, self.dtype).contiguous()

    def again(self) -> StoredWeight:
        return self._like(self.quantized)

    def _like(self, weight: QuantizedWeight) -> StoredWeight:
        return StoredWeight(weight, self.k_first, self.dtype, self.device)

    def apply(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        if func is aten._to_copy.default:
            dtype, device = kwargs.get("dtype") or self.dtype, kwargs.get("device") or self.device
            return StoredWeight(self.quantized, self.k_first, dtype, device)
        if func in (aten.split.Tensor, aten.split_with_sizes.default):
            sizes, axis = (*args, kwargs.get("dim", 0))[:2]
            if axis % 2 == self.k_first:
                n = self.quantized.shape[1]
                edges = [*range(0, n, sizes), n] if isinstance(sizes, int) else [0, *accumulate(sizes)]
                return [self._like(columns_of(self.quantized, slice(*pair))) for pair in pairwise(edges)]
        return super().apply(func, *args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.stack.default and _alike(cls, weights := args[0]) and _axis(args, kwargs) == 0:
            first = weights[0]
            if all(each.shape == first.shape for each in weights):
                return StoredExperts([[each.quantized] for each in weights], first.k_first, first.dtype, first.device)
        return super().__torch_dispatch__(func, types, args, kwargs)


class StoredExperts(StandIn):
    """The same for a stack of experts. Each one's weight is in parts that lie side by side, such as gate and up.

    If `paired`, the even columns of the stack that it stands for are stored before the odd ones.
    """

    WAY_OUT = StoredWeight.WAY_OUT

    @staticmethod
    def __new__(
        cls, experts: Experts, k_first: bool, dtype: Any, device: Any = "cpu", paired: bool = False
    ) -> StoredExperts:
        k, n = experts[0][0].shape[0], sum(part.shape[1] for part in experts[0])
        shape = len(experts), *((k, n) if k_first else (n, k))
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def __init__(self, experts: Experts, k_first: bool, dtype: Any, device: Any = "cpu", paired: bool = False) -> None:
        self.experts, self.k_first, self.paired = experts, k_first, paired
        self.columns: int = self.shape[1 + k_first]

    @staticmethod
    def quantizing(dense: Any, k_first: bool, options: dict[str, Any]) -> StoredExperts:
        matrices = (to_host(as_array("the experts' weight", matrix, constant=True)) for matrix in dense.detach())
        experts = [[quantize(matrix if k_first else matrix.T, **options)] for matrix in matrices]
        return StoredExperts(experts, k_first, dense.dtype, dense.device)

    def obstacle(self) -> str | None:
        """Why its experts cannot be multiplied in one launch."""
        reason = why_not_joinable([part for parts in self.experts for part in parts])
        return reason and f"its experts cannot be stacked: {reason}"

    def stacked(self, paired: bool) -> StackedWeight:
        weights = joined(self.experts)
        if paired != self.paired:
            order = pairing(self.columns, undo=self.paired)
            weights = [columns_of(weight, order) for weight in weights]
        return stack([weight.to("cpu") for weight in weights])

    def dense(self) -> Any:
        matrices = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        for matrix, parts in zip(matrices, self.experts, strict=True):
            values = np.hstack([part.dequantize() for part in parts])
            values = values[:, pairing(self.columns, undo=True)] if self.paired else values
            matrix.copy_(torch.from_numpy(values if self.k_first else values.T))
        return matrices

    def again(self) -> StoredExperts:
        return StoredExperts(self.experts, self.k_first, self.dtype, self.device, self.paired)

    def apply(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        if func is aten._to_copy.default:
            dtype, device = kwargs.get("dtype") or self.dtype, kwargs.get("device") or self.device
            return StoredExperts(self.experts, self.k_first, dtype, device, self.paired)
        return super().apply(func, *args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.cat.default and _alike(cls, stacks := args[0]) and not any(each.paired for each in stacks):
            first, axis = stacks[0], _axis(args, kwargs) % 3
            depths = {(len(each), each.shape[2 - each.k_first]) for each in stacks}
            if axis == 1 + first.k_first and len(depths) == 1:
                experts = [list(chain(*parts)) for parts in zip(*(each.experts for each in stacks), strict=True)]
                return StoredExperts(experts, first.k_first, first.dtype, first.device)
        return super().__torch_dispatch__(func, types, args, kwargs)


def _alike(kind: type, tensors: list[Any]) -> bool:
    return all(isinstance(each, kind) for each in tensors) and len({(t.k_first, t.dtype) for t in tensors}) == 1


def _axis(args: Any, kwargs: Any) -> int:
    """That of `stack` or `cat`."""
    return args[1] if len(args) > 1 else (kwargs or {}).get("dim", 0)


class Marked(StandIn):
    """A dense weight with the `reason` for which `convert` left it so. None means that only the model can tell."""

    @staticmethod
    def __new__(cls, held: Any, reason: str | None) -> Marked:
        return torch.Tensor._make_wrapper_subclass(cls, held.shape, dtype=held.dtype, device=held.device)

    def __init__(self, held: Any, reason: str | None) -> None:
        self.held, self.reason = held, reason

    def dense(self) -> Any:
        return self.held

    def again(self) -> Marked:
        return Marked(self.held, self.reason)

    def apply(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """What the loader makes of it, by splitting or transposing for example, has the same mark."""
        if func._schema.is_mutable or any(isinstance(other, StandIn) for other in tree_leaves((args, kwargs))):
            return NotImplemented
        result = func(self.held, *args, **kwargs)
        return tree_map_only(torch.Tensor, lambda part: Marked(part.contiguous(), self.reason), result)
