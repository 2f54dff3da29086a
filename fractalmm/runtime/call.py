"""The one call path. A call whose key is cached goes straight to the native entry. Any other is first bound by its
operator's rules, which name what is wrong with it, or copy its arrays into the form that the entry takes."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from . import native
from .arrays import dense, empty_beside, like
from .device_arrays import on_gpu, on_one_stream
from .entry import Entry, Source
from .outputs import can_write_directly, check_out
from .tensor_memory import mark_written
from .watching import hidden_from_dynamo

Key = tuple[Any, ...]
"""As `native` describes it."""


class Bound(NamedTuple):
    """Arguments that the rules have accepted."""

    op: Any
    row_shape: tuple[int, ...]
    """The axes of the first array before k."""
    inputs: Sequence[Any]
    """In the order of the operator's table, and each with its axes in the order of memory that the kernel reads."""


def form_and_memory(value: Any) -> tuple[str, Any]:
    """A `Packed`'s part of a key, or an array's."""
    parts: Any = getattr(value, "call_key", ())
    return parts if len(parts) == 2 else ("", value)


def call(source: Source, key: Key, bind: Callable[..., Bound], *arguments: Any) -> Any:
    """y, for an operator that is no collective. `bind(*arguments)` applies its rules."""
    if (y := native.call(source.scope, key)) is None:
        return hidden_from_dynamo(_bind_and_run)(source, key, bind, arguments)
    if y is key[-1]:
        mark_written(y)
    return y


def _bind_and_run(source: Source, key: Key, bind: Callable[..., Bound], arguments: tuple[Any, ...]) -> Any:
    with on_one_stream(key[1:]):
        launch = Launch(source, key, bind(*arguments))
        launch.run()
        return launch.result(key[1])


class Launch:
    """A call that is ready for the entry: from its bound arguments, or from the `Entry` that its key is cached for."""

    def __init__(self, source: Source, key: Key, found: Bound | Entry, ranks: int = 1, rank: int = 0) -> None:
        self._scope, self._key, self._out, self._destination = source.scope, key, key[-1], None
        self._is_new = isinstance(found, Bound)
        if isinstance(found, Bound):
            self.inputs: tuple[Any, ...] = tuple(None if array is None else dense(array) for array in found.inputs)
            self.entry, row_shape = source.entry(found.op, self.inputs[0].device), found.row_shape
        else:
            self.inputs, self.entry, row_shape = key[1:-1], found, key[1].shape[:-1]
        self.m, self.row_shape = prod(row_shape), self.entry.op.row_shape_of_y(row_shape, ranks, rank)
        self.x = None if self.entry.device == "cpu" else on_gpu(self.inputs[0])
        self.y = self._out
        shape, dtype = (*self.row_shape, self.entry.op.n), self.entry.dtype
        if self._is_new and self._out is not None:
            self.y = check_out("out", self._out, shape, dtype, self.inputs[0])
            self._destination = None if can_write_directly(self.y, self.inputs) else self.y
        if self._out is None:
            self.y = self.empty(shape, dtype)
        elif self._destination is not None:
            self.y = empty_beside(self._destination, shape, dtype)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return empty_beside(self.x, shape, dtype)

    def run(self, workspace: Any = None, gathered: Sequence[Any] = (), *scalars: Any) -> Any:
        """For a collective, `scalars` are those that `native.launch` takes after m, and it gives the call's ending."""
        if not (self.m or scalars):
            return None
        arrays = *self.inputs, self.y, *gathered
        ending = native.launch(self.entry.handle, arrays, workspace, self.m, *scalars)
        if self._is_new and self.m:
            own = *self.inputs, None if self._out is None else self.y
            native.remember(self._scope, self._key, self.entry.handle, own)
        return ending

    def result(self, template: Any) -> Any:
        """`out`, or else y in the library of `template`."""
        if self._out is None:
            return like(self.y, template)
        if self._destination is not None:
            self._destination[...] = self.y
        mark_written(self._out)
        return self._out
