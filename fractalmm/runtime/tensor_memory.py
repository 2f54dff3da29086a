"""NumPy views of PyTorch's memory.

`Tensor.numpy()` would forbid resizing the caller's tensor for good, and would still dangle once `share_memory_` has
moved its memory. These views leave the tensor as it was, and what keeps one follows the tensor when it moves.
"""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import ArgumentError


class _TensorMemory:
    """The base of a view. It keeps the tensor's storage alive."""

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.address = tensor.detach(), tensor.data_ptr()
        spans = ((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
        self.size = (sum(spans) + 1) * tensor.itemsize

    @property
    def __array_interface__(self) -> dict[str, Any]:
        tensor = self.tensor
        end = tensor.storage_offset() * tensor.itemsize + self.size
        if not tensor.data_ptr() or tensor.untyped_storage().nbytes() < end:
            raise RuntimeError("its storage has been freed")
        return {"version": 3, "typestr": "|u1", "shape": (self.size,), "data": (tensor.data_ptr(), False)}


def view_of(tensor: Any, dtype: np.dtype[Any]) -> np.ndarray:
    """Of a dense tensor on the CPU."""
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    return np.ndarray(tensor.shape, dtype, np.asarray(_TensorMemory(tensor)), 0, strides)


def mark_written(array: Any) -> None:
    """Tells autograd if `array` is a tensor, or a view of one, whose saved values would now give a wrong gradient."""
    if (type(array) is not np.ndarray or array.base is not None) and (torch := sys.modules.get("torch")):
        memory = _memory_of(array)
        tensor = memory.tensor if memory else getattr(array, "native", array)
        if isinstance(tensor, torch.Tensor):
            torch.autograd.graph.increment_version(tensor)


def _memory_of(array: Any) -> _TensorMemory | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, _TensorMemory) else None


class _Follower:
    """A view, wherever its tensor's memory is now."""

    def __init__(self, view: np.ndarray, memory: _TensorMemory) -> None:
        self._memory, self._offset = memory, view.ctypes.data - memory.address
        self._shape, self._dtype, self._strides = view.shape, view.dtype, view.strides

    def tensor(self) -> Any:
        """The bytes of a contiguous view's rows, in the same storage."""
        own, torch = self._memory.tensor, sys.modules["torch"]
        *lines, length = self._shape or (1,)
        first, shape = own.storage_offset() * own.itemsize + self._offset, (*lines, length * self._dtype.itemsize)
        with torch._C._DisableTorchDispatch():  # it is kept, so no mode may replace it
            return torch.empty(0, dtype=torch.uint8, device="cpu").set_(own.untyped_storage(), first, shape)

    def view(self) -> np.ndarray:
        memory = np.asarray(_TensorMemory(self._memory.tensor))
        return np.ndarray(self._shape, self._dtype, memory, self._offset, self._strides)


class ArrayHolder:
    """Its array attributes may be views of tensors. Those are made anew each time that they are read."""

    def _hold(self, **arrays: Any) -> None:
        followers = vars(self).setdefault("_followers", {})
        for name, array in arrays.items():
            if memory := _memory_of(array):
                followers[name] = _Follower(array, memory)
                vars(self).pop(name, None)
            else:
                vars(self)[name] = array

    def _memory(self, name: str) -> Any:
        """What the native entry reads an array through, wherever its memory is by then."""
        array, follower = getattr(self, name), vars(self)["_followers"].get(name)
        return follower.tensor() if follower else getattr(array, "native", array)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name not in vars(self).get("_followers", ()):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            try:
                return self._followers[name].view()
            except RuntimeError as error:
                raise ArgumentError(f"{name} cannot be read ({error}). Make the weight again.") from error
