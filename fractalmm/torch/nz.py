"""A tensor in FRACTAL_NZ, as `npu_format_cast` gives it."""

from math import prod
from typing import Any

import numpy as np
import torch

from ..errors import ArgumentError
from ..formats.packing import Packed, storage_shape
from ..formats.table import FORMATS
from .tensors import StandIn, aten, tensor_of


def _nd_layout(form: tuple[str, int, int, bool], dtype: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and strides that a matrix has in ND, in elements of `dtype`."""
    name, k, n, transposed = form
    order = -1 if transposed else 1
    lines, length = (k, n)[::order]
    width = length * FORMATS[name].bits // (8 * dtype.itemsize)
    return (lines, width)[::order], (width, 1)[::order]


class NzTensor(StandIn):
    """A matrix in FRACTAL_NZ, which stays so when it is transposed, copied or moved.

    `stored` is its bytes, and `form` their dtype, k, n and whether they are transposed. Its `dtype` may be a carrier.
    """

    WAY_OUT = "Cast it to ND, change that and cast it back, or use copy_()."

    @staticmethod
    def __new__(cls, stored: Any, form: tuple[str, int, int, bool], dtype: Any) -> NzTensor:
        return torch.Tensor._make_wrapper_subclass(cls, *_nd_layout(form, dtype), dtype=dtype, device=stored.device)

    def __init__(self, stored: Any, form: tuple[str, int, int, bool], dtype: Any) -> None:
        self.stored, self.form = stored, form

    @staticmethod
    def of(packed: Packed, dtype: Any) -> NzTensor:
        with torch.inference_mode(False):  # so that `copy_` works in any mode
            stored = tensor_of(packed.data.view("uint8"))
        return NzTensor(stored, (packed.dtype, *packed.shape, packed.transposed), dtype)

    def _tiled(self, values: Any, transposed: bool) -> NzTensor:
        """Other `values` of its dtype, with their lines along the given axis."""
        name, lines = self.form[0], (values.T if transposed else values).contiguous()
        length = lines.shape[1] * 8 * lines.itemsize // FORMATS[name].bits
        shape = (length, len(lines)) if transposed else (len(lines), length)
        packed = Packed(lines.detach().view(torch.uint8), name, shape, "nd", transposed)
        return NzTensor.of(packed.with_layout("nz"), self.dtype)

    def dense(self) -> Any:
        name, k, n, transposed = self.form
        lines = _untile(self.stored, name, k, n, transposed).view(self.dtype)
        return lines.T if transposed else lines

    def again(self) -> NzTensor:
        return NzTensor(self.stored, self.form, self.dtype)

    def apply(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        name, k, n, transposed = self.form
        swaps = (func is aten.transpose.int and (args[0] - args[1]) % 2) or (
            func is aten.permute.default and args[0][0] % 2
        )
        if func is aten.t.default or swaps:
            return NzTensor(self.stored, (name, n, k, not transposed), self.dtype)
        if func in (aten._to_copy.default, aten.clone.default) and kwargs.get("dtype") in (None, self.dtype):
            copy = NzTensor(self.stored.to(kwargs.get("device"), copy=True), self.form, self.dtype)
            in_rows = transposed and kwargs.get("memory_format") == torch.contiguous_format
            return self._tiled(copy.dense(), False) if in_rows else copy
        if func is aten.copy_.default:
            values = torch.empty(self.shape, dtype=self.dtype, device=self.device).copy_(args[0])
            self.stored.copy_(self._tiled(values, transposed).stored)
            return self
        return super().apply(func, *args, **kwargs)

    def set_data(self, data: Any) -> None:
        if data.dim() != 2 or data.dtype != self.dtype:
            raise ArgumentError(f"data is {data.dtype} {tuple(data.shape)}, but must be a matrix of {self.dtype}.")
        tiled = data if isinstance(data, NzTensor) else self._tiled(data, data.stride(0) < data.stride(1))
        self.stored, self.form = tiled.stored, tiled.form

    def as_data(self) -> Any:
        """Its values in ND. Their storage remembers the tiles, for `tiles_of`."""
        values = self.dense().clone()
        torch._lazy_clone(values)  # the storage is now copy-on-write, and stops being so at the first write
        lines = (values.T if self.form[3] else values).view(torch.uint8)
        values.untyped_storage().fractalmm_tiles = self.stored.clone(), (FORMATS[self.form[0]].bits, lines.shape)
        return values

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["stored"], (self.form, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, size: Any, stride: Any) -> NzTensor:
        return NzTensor(inner["stored"], *context)


class NzStack(StandIn):
    """Matrices in FRACTAL_NZ, along a first axis. Each has a row of `stored`, and the `form` of an `NzTensor`."""

    WAY_OUT = "Cast it to ND, change that and cast it back."

    @staticmethod
    def __new__(cls, stored: Any, form: tuple[str, int, int, bool], dtype: Any) -> NzStack:
        shape, strides = _nd_layout(form, dtype)
        layout = (len(stored), *shape), (prod(shape), *strides)
        return torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=dtype, device=stored.device)

    def __init__(self, stored: Any, form: tuple[str, int, int, bool], dtype: Any) -> None:
        self.stored, self.form = stored, form

    def dense(self) -> Any:
        lines = torch.stack([_untile(each, *self.form) for each in self.stored]).view(self.dtype)
        return lines.mT if self.form[3] else lines

    def again(self) -> NzStack:
        return NzStack(self.stored, self.form, self.dtype)

    def apply(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        name, k, n, transposed = self.form
        if func is aten.transpose.int and {args[0] % 3, args[1] % 3} == {1, 2}:
            return NzStack(self.stored, (name, n, k, not transposed), self.dtype)
        same = kwargs.get("dtype") in (None, self.dtype) and kwargs.get("memory_format") != torch.contiguous_format
        if func in (aten._to_copy.default, aten.clone.default) and same:
            return NzStack(self.stored.to(kwargs.get("device"), copy=True), self.form, self.dtype)
        return super().apply(func, *args, **kwargs)

    __tensor_flatten__ = NzTensor.__tensor_flatten__

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, size: Any, stride: Any) -> NzStack:
        return NzStack(inner["stored"], *context)


def tiles_of(lines: Any, dtype: str) -> Any:
    """The FRACTAL_NZ bytes of an ND weight's `lines`, if it took its data from an `NzTensor` and is unchanged since."""
    storage = lines.untyped_storage()
    if not hasattr(storage, "fractalmm_tiles"):
        return None
    if not torch._C._is_cow_tensor(lines):
        del storage.fractalmm_tiles
        return None
    tiles, form = storage.fractalmm_tiles
    whole = lines.dtype == torch.uint8 and lines.is_contiguous() and form == (FORMATS[dtype].bits, lines.shape)
    return tiles if whole else None


@torch.library.custom_op("fractalmm::untile", mutates_args=())
def _untile(stored: torch.Tensor, dtype: str, k: int, n: int, transposed: bool) -> torch.Tensor:
    """The bytes of each line."""
    return tensor_of(Packed(stored, dtype, (k, n), "nz", transposed).with_layout("nd").data.view("uint8"))


@_untile.register_fake
def _(stored: torch.Tensor, dtype: str, k: int, n: int, transposed: bool) -> torch.Tensor:
    lines, length = (n, k) if transposed else (k, n)
    return stored.new_empty((lines, length * FORMATS[dtype].bits // 8))


@torch.library.custom_op("fractalmm::tile", mutates_args=())
def tile(lines: torch.Tensor, dtype: str, k: int, n: int, transposed: bool) -> torch.Tensor:
    """From the bytes of each matrix's lines, a row of FRACTAL_NZ bytes for each matrix."""
    tiled = (Packed(each, dtype, (k, n), "nd", transposed).with_layout("nz") for each in lines)
    return torch.stack([tensor_of(packed.data.view("uint8")).reshape(-1) for packed in tiled])


@tile.register_fake
def _(lines: torch.Tensor, dtype: str, k: int, n: int, transposed: bool) -> torch.Tensor:
    units = prod(storage_shape(FORMATS[dtype], (k, n), "nz", transposed))
    return lines.new_empty((len(lines), units * np.dtype(FORMATS[dtype].storage).itemsize))


torch.serialization.add_safe_globals([NzTensor, NzStack])
