"""Our arrays as tensors, and tensors that stand for packed bytes."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ..arrays import like
from ..errors import ArgumentError
from ..formats.packing import Packed
from ..formats.table import FORMATS
from ..formats.weights import QuantizedWeight

aten = torch.ops.aten
_ON_CPU = torch.empty(0, device="cpu")


def tensor_of(array: Any) -> Any:
    """A view of a NumPy array, or a copy if it is read-only; or the tensor of a `DeviceArray`."""
    if array is None or isinstance(array, torch.Tensor):
        return array
    return like(array if array.flags.writeable else array.copy(), _ON_CPU)


class StandIn(torch.Tensor):
    """It has a matrix's shape, dtype and device. Its values are made anew for each operation that reads them."""

    def dense(self) -> Any:
        raise NotImplementedError

    def again(self) -> "StandIn":
        raise NotImplementedError

    def numpy(self, **options: Any) -> Any:
        return self.dense().numpy(**options)

    def tolist(self) -> Any:
        return self.dense().tolist()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (aten.detach.default, aten.alias.default):
            return args[0].again()
        if func._schema.is_mutable and isinstance((kwargs or {}).get("out", args[0]), StandIn):
            raise ArgumentError(f"{func.__name__} would change a packed weight in place. Make a new one instead.")
        args, kwargs = tree_map_only(StandIn, lambda tensor: tensor.dense(), (args, kwargs or {}))
        return func(*args, **kwargs)


class Dequantized(StandIn):
    """A `QuantizedWeight` as nn.Linear's (n, k) weight."""

    @staticmethod
    def __new__(cls, weight: Callable[[], QuantizedWeight], shape: Any, dtype: Any, device: Any) -> "Dequantized":
        tensor = torch.Tensor._make_wrapper_subclass(cls, shape, (1, shape[0]), dtype=dtype, device=device)
        tensor.weight = weight
        return tensor

    def dense(self) -> Any:
        return torch.from_numpy(self.weight().dequantize().T).to(self.device, self.dtype)

    def again(self) -> "Dequantized":
        return Dequantized(self.weight, self.shape, self.dtype, self.device)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # With this, fused paths such as nn.TransformerEncoderLayer's leave a layer to its own forward.
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


class NzTensor(StandIn):
    """A matrix in FRACTAL_NZ, which stays so when it is transposed or moved.

    `stored` is its bytes, and `form` their dtype, k, n and whether they are transposed. Its `dtype` may be a carrier.
    """

    @staticmethod
    def __new__(cls, stored: Any, form: tuple[str, int, int, bool], dtype: Any) -> "NzTensor":
        name, k, n, transposed = form
        order = -1 if transposed else 1
        lines, length = (k, n)[::order]
        width = length * FORMATS[name].bits // (8 * dtype.itemsize)
        shape, strides = (lines, width)[::order], (width, 1)[::order]
        tensor = torch.Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=stored.device)
        tensor.stored, tensor.form = stored, form
        return tensor

    @staticmethod
    def of(packed: Packed, dtype: Any) -> "NzTensor":
        return NzTensor(tensor_of(packed.data.view("uint8")), (packed.dtype, *packed.shape, packed.transposed), dtype)

    def dense(self) -> Any:
        name, k, n, transposed = self.form
        lines = tensor_of(Packed(self.stored, name, (k, n), "nz", transposed).with_layout("nd").data).view(self.dtype)
        return lines.T if transposed else lines

    def again(self) -> "NzTensor":
        return NzTensor(self.stored, self.form, self.dtype)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["stored"], (self.form, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, size: Any, stride: Any) -> "NzTensor":
        return NzTensor(inner["stored"], *context)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own, options = args[0], kwargs or {}
        swaps = (func is aten.transpose.int and (args[1] - args[2]) % 2) or (
            func is aten.permute.default and args[1][0] % 2
        )
        if func in (aten.t.default, aten.numpy_T.default) or swaps:
            name, k, n, transposed = own.form
            return NzTensor(own.stored, (name, n, k, not transposed), own.dtype)
        if func in (aten._to_copy.default, aten.clone.default) and options.get("dtype") in (None, own.dtype):
            return NzTensor(own.stored.to(options.get("device"), copy=True), own.form, own.dtype)
        return super().__torch_dispatch__(func, types, args, kwargs)
