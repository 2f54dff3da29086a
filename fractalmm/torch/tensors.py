"""Our arrays as tensors, and tensors that stand for packed bytes."""

from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import ArgumentError
from ..runtime.arrays import like

aten = torch.ops.aten
_ON_CPU = torch.empty(0, device="cpu")


def tensor_of(array: Any) -> Any:
    """A view of a NumPy array, or a copy if it is read-only; or the tensor of a `DeviceArray`."""
    if array is None or isinstance(array, torch.Tensor):
        return array
    return like(array if array.flags.writeable else array.copy(), _ON_CPU)


class StandIn(torch.Tensor):
    """It has a matrix's shape, dtype and device, but no memory. Each operation that reads it makes its values anew.

    A write to it, or to a view of it, raises unless `apply` carries it out.
    """

    WAY_OUT: ClassVar[str] = "Change a clone(), and pack that."
    __torch_function__ = torch._C._disabled_torch_function_impl

    def dense(self) -> Any:
        raise NotImplementedError

    def again(self) -> StandIn:
        """Another tensor for the same bytes."""
        raise NotImplementedError

    def apply(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """The result of an operation on it that needs no dense values, or `NotImplemented`."""
        return self.again() if func in (aten.detach.default, aten.alias.default) else NotImplemented

    def set_data(self, data: Any) -> None:
        """Serves `self.data = data`."""
        raise self._read_only("setting .data")

    def as_data(self) -> Any:
        """The plain tensor that `other.data = self` gives to `other`."""
        return self.dense().clone()

    def _read_only(self, what: str) -> ArgumentError:
        return ArgumentError(f"{what} would change a packed weight in place. {self.WAY_OUT}")

    def numpy(self, **options: Any) -> Any:
        values = self.dense().numpy(**options)
        values.flags.writeable = False
        return values

    def tolist(self) -> Any:
        return self.dense().tolist()

    def share_memory_(self) -> StandIn:
        for name in self.__tensor_flatten__()[0]:
            getattr(self, name).share_memory_()
        return self

    def __dlpack__(self, **options: Any) -> Any:
        raise BufferError("a packed weight has no dense memory to share. Pass its clone().")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, StandIn):
            # A view is an inference tensor only if its base is one.
            with torch.inference_mode(first.is_inference()) if func.is_view else nullcontext():
                if (result := first.apply(func, *args[1:], **kwargs)) is not NotImplemented:
                    return result
        # In inference mode, operations such as `to` and `contiguous` arrive whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        parameters = func._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        written = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
        if packed := [tensor for tensor in tree_leaves(written) if isinstance(tensor, StandIn)]:
            raise packed[0]._read_only(func.__name__)
        args, kwargs = tree_map_only(StandIn, lambda tensor: tensor.dense(), (args, kwargs))
        result = func(*args, **kwargs)
        if not (func.is_view and isinstance(first, StandIn)):
            return result
        with torch.inference_mode(first.is_inference()):
            return tree_map_only(torch.Tensor, ReadOnly, result)


class ReadOnly(StandIn):
    """A view of a stand-in's values. They are a copy, so a write to them would be lost."""

    @staticmethod
    def __new__(cls, held: Any) -> ReadOnly:
        form = held.shape, held.stride(), held.storage_offset()
        return torch.Tensor._make_wrapper_subclass(cls, *form, dtype=held.dtype, device=held.device)

    def __init__(self, held: Any) -> None:
        self.held = held

    def dense(self) -> Any:
        return self.held

    def again(self) -> ReadOnly:
        return ReadOnly(self.held)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, size: Any, stride: Any) -> ReadOnly:
        return ReadOnly(inner["held"])


def _before_setting_data(tensor: Any, data: Any) -> bool:
    """`tensor.data = data` takes data's memory, which a stand-in lacks. This is the one operation that it calls."""
    if isinstance(tensor, StandIn):
        tensor.set_data(data)
    elif isinstance(data, StandIn):
        values = data.as_data()
        with torch._C._DisableTorchDispatch(), torch.inference_mode(data.is_inference()), torch.no_grad():
            torch.Tensor.set_(data, values)
    return bool(aten._has_compatible_shallow_copy_type.default.decompose(tensor, data))


# Only tensors that dispatch to Python have this key, and it comes before the one at which PyTorch itself would answer.
_library = torch.library.Library("aten", "IMPL")
_library.impl("_has_compatible_shallow_copy_type", _before_setting_data, "PythonTLSSnapshot")
torch.serialization.add_safe_globals([ReadOnly])
