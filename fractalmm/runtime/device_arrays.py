"""PyTorch's and CuPy's arrays on a GPU, behind as much of NumPy's interface as the rules for arguments use."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np

from ..errors import ArgumentError

ALIGNMENT = 16
"""Kernels copy this many bytes at a time."""


class Flags(NamedTuple):
    c_contiguous: bool
    aligned: bool
    writeable: bool = True


class DeviceArray(ABC):
    """`native` is the library's own array. Any copy is the library's too, on its current stream."""

    dtype: np.dtype[Any]
    ordinal: int
    """Of its GPU."""
    flags: Flags

    def __init__(self, native: Any) -> None:
        self.native, self.shape = native, tuple(native.shape)

    @property
    def device(self) -> str:
        return f"cuda:{self.ordinal}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def T(self) -> Self:
        return self.swapaxes(0, 1)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"DeviceArray({self.native!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.native,)

    def __dlpack__(self, **options: Any) -> Any:
        return self.native.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.native.__dlpack_device__()

    def reshape(self, *shape: Any) -> Self:
        return type(self)(self.native.reshape(*shape))

    def swapaxes(self, first: int, second: int) -> Self:
        return type(self)(self.native.swapaxes(first, second))

    def view(self, dtype: Any) -> Self:
        return type(self)(self.native.view(self._own(np.dtype(dtype))))

    def __getitem__(self, where: Any) -> Self:
        return type(self)(self.native[where])

    def __setitem__(self, where: Any, source: "DeviceArray") -> None:
        self.native[where] = source.native

    def astype(self, dtype: Any) -> Self:
        """A contiguous copy."""
        result = self.empty(self.shape, dtype)
        result[...] = self
        return result

    def copy(self) -> Self:
        return self.astype(self.dtype)

    def repeat(self, count: int) -> Self:
        """Of an array of one element."""
        result = self.empty((count,), self.dtype)
        result[...] = self.reshape(1)
        return result

    def take(self, indices: "DeviceArray", axis: int) -> Self:
        """Along the last axis."""
        return type(self)(self.native[..., indices.native])

    def may_share_memory(self, other: "DeviceArray") -> bool:
        apart = self.pointer >= other.pointer + other.nbytes or other.pointer >= self.pointer + self.nbytes
        return not (apart and self.flags.c_contiguous and other.flags.c_contiguous)

    def to_host(self) -> np.ndarray:
        return self._download(self.copy().reshape(-1).view(np.uint8).native).view(self.dtype).reshape(self.shape)

    def holding(self, values: np.ndarray) -> Self:
        """A copy of `values` in this array's library, on its GPU."""
        result = self.empty((values.nbytes,), np.uint8)
        self._upload(result.native, np.require(values, requirements=["C", "W"]).reshape(-1).view(np.uint8))
        return result.view(values.dtype).reshape(values.shape)

    @property
    @abstractmethod
    def pointer(self) -> int: ...

    @abstractmethod
    def on_stream(self, handle: int) -> AbstractContextManager[Any]:
        """Makes a stream, which may be another library's, this one's current stream."""

    @property
    @abstractmethod
    def strides(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def stream(self) -> int:
        """The handle of the library's current stream on this GPU."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: Any) -> Self:
        """From the library's pool, on this GPU."""

    @abstractmethod
    def _own(self, dtype: np.dtype[Any]) -> Any: ...

    @abstractmethod
    def _download(self, native_bytes: Any) -> np.ndarray: ...

    @abstractmethod
    def _upload(self, native_bytes: Any, values: np.ndarray) -> None: ...


@cache
def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    return np.dtype(str(dtype).removeprefix("torch."))


@cache
def torch_dtype(dtype: np.dtype[Any]) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


class TorchArray(DeviceArray):
    def __init__(self, native: Any) -> None:
        super().__init__(native)
        if native.is_neg():
            raise TypeError("it is a lazily negated view")
        self.dtype, self.ordinal = numpy_dtype(native.dtype), native.get_device()
        self.flags = Flags(native.is_contiguous(), self.pointer % ALIGNMENT == 0)

    @property
    def pointer(self) -> int:
        if not (address := self.native.data_ptr()) and self.size:
            raise ArgumentError("a tensor's storage has been freed. Pass one that has its values.")
        return int(address)

    def on_stream(self, handle: int) -> AbstractContextManager[Any]:
        cuda = sys.modules["torch"].cuda
        return cuda.stream(cuda.get_stream_from_external(handle, self.ordinal))

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(stride * self.itemsize for stride in self.native.stride())

    @property
    def stream(self) -> int:
        return int(sys.modules["torch"].cuda.current_stream(self.ordinal).cuda_stream)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Self:
        return type(self)(self.native.new_empty(shape, dtype=self._own(np.dtype(dtype))))

    def _own(self, dtype: np.dtype[Any]) -> Any:
        return torch_dtype(dtype)

    def _download(self, native_bytes: Any) -> np.ndarray:
        return native_bytes.cpu().numpy()

    def _upload(self, native_bytes: Any, values: np.ndarray) -> None:
        native_bytes.copy_(sys.modules["torch"].from_numpy(values))


class CupyArray(DeviceArray):
    def __init__(self, native: Any) -> None:
        super().__init__(native)
        self.dtype, self.ordinal = native.dtype, native.device.id
        self.flags = Flags(native.flags.c_contiguous, self.pointer % ALIGNMENT == 0)

    @property
    def pointer(self) -> int:
        return int(self.native.data.ptr)

    @contextmanager
    def on_stream(self, handle: int) -> Iterator[None]:
        with self.native.device, sys.modules["cupy"].cuda.ExternalStream(handle):
            yield

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(self.native.strides)

    @property
    def stream(self) -> int:
        with self.native.device:
            return int(sys.modules["cupy"].cuda.get_current_stream().ptr)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Self:
        with self.native.device:
            return type(self)(sys.modules["cupy"].empty(shape, dtype))

    def __setitem__(self, where: Any, source: DeviceArray) -> None:
        with self.native.device:
            super().__setitem__(where, source)

    def _own(self, dtype: np.dtype[Any]) -> Any:
        return dtype

    def _download(self, native_bytes: Any) -> np.ndarray:
        return native_bytes.get()

    def _upload(self, native_bytes: Any, values: np.ndarray) -> None:
        with self.native.device:
            native_bytes.set(values)


def on_gpu(value: Any) -> DeviceArray | None:
    """`value` as a `DeviceArray`, if it is on a GPU."""
    if isinstance(value, DeviceArray):
        return value
    native: Any = getattr(value, "native", value)  # an exported package has its own copy of these classes
    if isinstance(native, getattr(sys.modules.get("torch"), "Tensor", ())):
        return TorchArray(native) if getattr(native, "is_cuda", False) else None
    return CupyArray(native) if isinstance(native, getattr(sys.modules.get("cupy"), "ndarray", ())) else None


@contextmanager
def on_one_stream(values: Iterable[Any], handle: int | None = None) -> Iterator[None]:
    """Each library that has an argument may copy it, and must do so on the kernel's stream: by default x's."""
    libraries: dict[type, DeviceArray] = {}
    if handle is not None or "cupy" in sys.modules:  # or else all are PyTorch's, and on its stream already
        for value in values:
            with suppress(ArgumentError, TypeError):  # the rules for arguments name the fault
                if (array := on_gpu(value)) is not None:
                    libraries.setdefault(type(array), array)
    with ExitStack() as streams:
        for array in libraries.values():
            if handle is None:
                handle = array.stream
            elif array.stream != handle:
                streams.enter_context(array.on_stream(handle))
        yield
