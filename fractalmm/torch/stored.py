"""Stand-ins that carry a weight through transformers' loader, which renames, splits, casts and ties it as any other."""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..formats.packing import pack_codes
from ..formats.weights import QuantizedWeight
from ..runtime.arrays import to_host
from .tensors import StandIn, aten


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
                return [self._like(_columns(self.quantized, slice(*pair))) for pair in pairwise(edges)]
        return super().apply(func, *args, **kwargs)


def _columns(weight: QuantizedWeight, columns: slice) -> QuantizedWeight:
    def of(factors: Any) -> Any:
        if factors is None:
            return None
        factors = np.atleast_2d(to_host(factors))
        factors = factors.repeat(weight.group_size, 1)[:, : weight.shape[1]] if weight.per_block else factors
        return np.broadcast_to(factors, (len(factors), weight.shape[1]))[:, columns]

    packed = pack_codes(weight.packed.codes()[:, columns], weight.packed.format, "nz", weight.packed.transposed)
    return QuantizedWeight(packed, of(weight.scale), of(weight.offset), weight.group_size, weight.order)


class Marked(StandIn):
    """A dense matrix with the `reason` for which `convert` left it so. None means that only the model can tell."""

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
