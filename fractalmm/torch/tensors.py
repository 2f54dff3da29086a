"""Our arrays as tensors, and tensors that stand for packed bytes."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ..arrays import like
from ..errors import ArgumentError
from ..formats.packing import Packed

aten = torch.ops.aten
_ON_CPU = torch.empty(0, device="cpu")


def tensor_of(array: Any) -> Any:
    """A view of a NumPy array, or a copy if it is read-only; or the tensor of a `DeviceArray`."""
    if array is None or isinstance(array, torch.Tensor):
        return array
    return like(array if array.flags.writeable else array.copy(), _ON_CPU)


class StandIn(torch.Tensor):
    """It has a matrix's shape, dtype and device. Its values are made anew for each operation that reads them."""

    dense: Callable[[], Any]

    @staticmethod
    def make(kind: type, shape: Any, strides: Any, dtype: Any, device: Any, dense: Callable[[], Any]) -> Any:
        tensor = torch.Tensor._make_wrapper_subclass(kind, shape, strides, dtype=dtype, device=device)
        tensor.dense = dense
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # With this, fused paths such as nn.TransformerEncoderLayer's leave a layer to its own forward.
        with torch._C.DisableTorchFunctionSubclass():
            if func.__name__ in ("numpy", "tolist", "__repr__", "__reduce_ex__", "__deepcopy__"):
                return func(args[0].dense(), *args[1:], **kwargs or {})
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (aten.detach.default, aten.alias.default):
            return args[0].again()
        if func._schema.is_mutable and isinstance((kwargs or {}).get("out", args[0]), StandIn):
            raise ArgumentError(f"{func.__name__} would change a packed weight in place. Make a new one instead.")
        args, kwargs = tree_map_only(StandIn, lambda tensor: tensor.dense(), (args, kwargs or {}))
        return func(*args, **kwargs)

    def again(self) -> "StandIn":
        same = StandIn.make(type(self), self.shape, self.stride(), self.dtype, self.device, self.dense)
        vars(same).update(vars(self))
        return same


class NzTensor(StandIn):
    """A matrix in FRACTAL_NZ, which stays so when it is transposed or moved. An element may carry several of `packed`'s."""

    packed: Packed

    @staticmethod
    def of(packed: Packed, dtype: Any) -> "NzTensor":
        lines, length = packed.shape[::-1] if packed.transposed else packed.shape
        width, order = length * packed.format.bits // (8 * dtype.itemsize), -1 if packed.transposed else 1

        def dense() -> Any:
            stored = tensor_of(packed.with_layout("nd").data).view(dtype)
            return stored.T if packed.transposed else stored

        device = tensor_of(packed.data).device
        tensor = StandIn.make(NzTensor, (lines, width)[::order], (width, 1)[::order], dtype, device, dense)
        tensor.packed = packed
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own, options = args[0], kwargs or {}
        swaps = (func is aten.transpose.int and (args[1] - args[2]) % 2) or (
            func is aten.permute.default and args[1][0] % 2
        )
        if func is aten.t.default or swaps:
            packed = own.packed
            return NzTensor.of(
                Packed(packed.data, packed.dtype, packed.shape[::-1], "nz", not packed.transposed), own.dtype
            )
        if func is aten._to_copy.default and options.get("dtype") in (None, own.dtype):
            return NzTensor.of(own.packed.to(options.get("device") or own.device), own.dtype)
        return super().__torch_dispatch__(func, types, args, kwargs)
