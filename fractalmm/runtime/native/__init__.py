"""The runtime's C: the entry that checks each call and launches it, and the cache in front of that.

A call's `key` is `(form, *inputs, out)`, with the inputs in the order of the operator's table. `form` is a text that
says all that the arrays do not show, or None if the call is not to be cached. A `scope` keeps one source's keys apart
from another's. The library is built or found with the first kernel, and its functions then take these names:

    call(scope, key)                    y, or None if the key is new or the entry refuses the arrays as they are
    call(scope, key, workspace, hash)   the same in the caller's workspace, if the key still has that hash
    find(scope, key, ranks, rank)       the Entry or None, the workspace's size, and the key's hash
    launch(entry, arrays, workspace, m, ranks, rank, chunk_rows, transport)     on all the table's arrays, or it raises
    remember(scope, key, entry, arrays) caches the entry, if `arrays` are the key's own memory

A collective on a CPU goes through an `exchange`, which is None for one rank. `launch` then takes that and the seconds
to wait, and like these gives the call's ending: None, exchange.h's outcome, or the exception that interrupted it.

    call_together(scope, key, exchange, seconds, gather_out)    None as `call` does; or y, the gathered x and the ending
    gather_bytes(exchange, facts, seconds, pieces)              an AllGather in place, if all ranks pass those facts
    run_together(exchange, facts, seconds, chunk_rows, run, context)    another library's `RunOnRank`
    new_exchange(rank, size, allows_threads, by_mpi, *words)    with the words of its wire
    describe_exchange(exchange)     the ranks' faults, the last call's chunk rows and wait, and what it has sent
"""

import ctypes
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import ArgumentError, DeviceError
from ...formats.table import FORMATS
from ..arrays import as_array
from ..device_arrays import on_gpu
from ..machine import already_loaded
from ..watching import is_watched

_NO_MEMORY, _BAD_ARGUMENTS = 1, (161001, 161002)
_DTYPES = *(format.dtype for format in FORMATS.values()), *map(np.dtype, ("int32", "int64", "uint16", "uint32"))
_DTYPE_NUMBERS = {dtype: number for number, dtype in enumerate(_DTYPES)}

is_loaded = False
ensure_loaded: Callable[[], None] = lambda: None  # noqa: E731
"""Where there is a compiler, it sets this. An exported package loads its own copy on import."""
_waiting: list[Callable[[], None]] = []
call: Callable[..., Any] = lambda *arguments: None  # noqa: E731
call_together: Callable[..., Any] = lambda *arguments: None  # noqa: E731
find: Callable[..., Any] = lambda *arguments: (None, 0, 0)  # noqa: E731
forget: Callable[[], None] = lambda: None  # noqa: E731
open_torch: Callable[[type, type], bool] = lambda *types: False  # noqa: E731
launch: Callable[..., Any]
gather_bytes: Callable[..., Any]
run_together: Callable[..., Any]
new_exchange: Callable[..., Any]
describe_exchange: Callable[[Any], tuple[memoryview, int, float, int, int]]
remember: Callable[..., None]
new_entry: Callable[..., int]
workspace_size: Callable[[int, int, int], int]
check_answers: Callable[[int, int], None]
load_on_gpu: Callable[..., None]
describe_gpu: Callable[[int], tuple[int, str, int, int, int]]
register_torch_op: Callable[..., None]


class OutOfMemory(DeviceError, MemoryError):
    pass


def _raise(status: int, reason: str) -> None:
    kind = OutOfMemory if status == _NO_MEMORY else ArgumentError if status in _BAD_ARGUMENTS else DeviceError
    raise kind(f"{reason}.")


class _Hooks:
    """For the arrays on GPUs that C cannot read itself, such as CuPy's."""

    @staticmethod
    def describe(value: Any) -> tuple[Any, ...] | None:
        if (torch := sys.modules.get("torch")) and type(value) in (torch.Tensor, torch.nn.Parameter):
            open_torch(torch.Tensor, torch.nn.Parameter)
        with suppress(ArgumentError, KeyError, RuntimeError, TypeError):
            if not getattr(value, "_python_dispatch", False) and on_gpu(value) is not None:
                a = as_array("value", value)
                return a.pointer, a.ordinal, _DTYPE_NUMBERS[a.dtype], a.itemsize, a.shape, a.strides
        return None

    @staticmethod
    def empty(beside: Any, shape: tuple[int, ...], dtype: Any) -> Any:
        """A result, or with no `dtype` a workspace."""
        array = as_array("x", beside).empty(shape, np.uint8 if dtype is None else dtype)
        return array if dtype is None else array.native

    @staticmethod
    def stream(beside: Any) -> int:
        return int(as_array("x", beside).stream)


def load(path: Path, soname: str) -> None:
    global is_loaded
    functions = ctypes.PyDLL(soname if already_loaded(soname) else str(path)).fmm_functions
    functions.argtypes, functions.restype = [ctypes.py_object] * 2, ctypes.py_object
    hooks = _Hooks, np.ndarray, np.empty, _DTYPE_NUMBERS, is_watched
    globals().update({function.__name__: function for function in functions(hooks, _raise)})
    is_loaded = True
    while _waiting:
        _waiting.pop()()


def when_loaded(action: Callable[[], None]) -> None:
    if is_loaded:
        action()
    else:
        _waiting.append(action)
