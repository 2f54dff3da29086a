"""One rank's call of a compiled AllGather + matmul."""

import copy
import ctypes
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import checks
from ..arrays import empty_beside, like
from ..communicators.exchange import Exchange, Facts
from ..errors import ArgumentError, CollectiveError
from ..formats.packing import Packed, unpack
from ..formats.table import FORMATS
from ..signatures.all_gather import AllGatherMatmul, Gathering
from ..signatures.all_gather_arguments import Bound, bind
from .library import UNSIGNED, Entry, as_input, flat_bits

_INT, _POINTER = ctypes.c_int64, ctypes.c_void_p
_Start = ctypes.CFUNCTYPE(None, _POINTER, _INT, _POINTER, _INT, _INT)
_Overlap = ctypes.CFUNCTYPE(None, _POINTER)
_Wait = ctypes.CFUNCTYPE(None, _POINTER, _INT)


class _Table(ctypes.Structure):
    """fractalmm_transport, in transport.h."""

    _fields_ = (
        ("start", _Start),
        ("overlap", _Overlap),
        ("wait", _Wait),
        ("context", ctypes.py_object),
        ("arrived", _INT),
        ("status", ctypes.c_int32),
    )


class _Bridge:
    """Serves a kernel's calls to its transport. Messages are views, which keep the arrays alive if abandoned."""

    def __init__(self, exchange: Any, gathered: list[Any]) -> None:
        self.exchange = exchange
        self.error: BaseException | None = None
        self.arrays = [
            (array.ctypes.data if array.device == "cpu" else array.pointer, array.reshape(-1).view(np.uint8))
            for array in gathered
        ]

    def run(self, entry: Entry, scalars: tuple[int, ...], arrays: list[Any]) -> None:
        table = _Table(_start, _overlap, _wait, self)
        entry(*scalars, _POINTER(ctypes.addressof(table)), *arrays)
        if table.status:
            raise self.error or CollectiveError(f"rank {self.exchange.rank} was interrupted.")


def _callback(function: Callable[..., None]) -> Callable[..., None]:
    def call(address: int, *arguments: int) -> None:
        table = _Table.from_address(address)
        try:
            function(table, *arguments)
            table.status = 0
        except BaseException as error:
            table.context.error = error

    return call


@_Start
@_callback
def _start(table: _Table, chunk: int, pieces: int, stride: int, size: int) -> None:
    for address, array in table.context.arrays:
        if 0 <= pieces - address < array.size:
            table.context.exchange.start(chunk, array, pieces - address, stride, size)


@_Overlap
@_callback
def _overlap(table: _Table) -> None:
    table.context.exchange.watch()


@_Wait
@_callback
def _wait(table: _Table, chunk: int) -> None:
    table.arrived = table.context.exchange.wait(chunk)


class AllGatherCaller:
    """Checks arguments and runs a kernel on them. `find` gives an operator's kernel, and is asked once for each.

    Arrays in another order than the `compiled` operator's are copied into it. `wrap` is applied to x1 and x2 first.
    """

    def __init__(
        self,
        find: Callable[[AllGatherMatmul, str], tuple[Entry, Gathering]],
        compiled: AllGatherMatmul | None = None,
        wrap: Callable[[Any, Any], tuple[Any, Any]] = lambda x1, x2: (x1, x2),
    ) -> None:
        self._find, self._compiled, self._wrap, self._finding = find, compiled, wrap, threading.Lock()
        self._known: dict[tuple[AllGatherMatmul, str], tuple[Entry, Gathering]] = {}

    def wrapping(self, wrap: Callable[[Any, Any], tuple[Any, Any]]) -> "AllGatherCaller":
        """The same caller with another `wrap`, whose errors reach every rank."""
        other = copy.copy(self)
        other._wrap = wrap
        return other

    def _kernel(self, op: AllGatherMatmul, device: str) -> tuple[Entry, Gathering]:
        if (known := self._known.get((op, device))) is None:
            with self._finding:  # local ranks all ask at once
                known = self._known[op, device] = self._known.get((op, device)) or self._find(op, device)
        return known

    def __call__(
        self,
        x1: Any,
        x2: Any,
        comm: Any,
        bias: Any,
        x1_scale: Any,
        x2_scale: Any,
        out_dtype: Any,
        gather_out: Any,
        timeout: Any,
        into: tuple[Any, Any] = (None, None),
    ) -> tuple[Any, Any]:
        """The kernel writes y and the gathered storage `into` those that are given, which must be fit for that."""
        with Exchange(comm, timeout) as exchange:
            ranks = exchange.size
            # All that can fail on one rank alone comes before the ranks agree, so that all hear of it.
            try:
                given = x1, x2, x1_scale, x2_scale
                x1, x2 = self._wrap(x1, x2)
                bound = bind(x1, x2, bias, x1_scale, x2_scale, out_dtype, self._compiled)
                wanted, op, m = checks.flag("gather_out", gather_out), bound.op, len(bound.x1)
                entry, gathering = self._kernel(op, bound.x1.device)
                y = empty_beside(bound.x1, (ranks * m, op.n), FORMATS[op.out].dtype) if into[0] is None else into[0]
                mover = _mover(exchange, comm, y)
                gathered, arrays = _kernel_arrays(bound, ranks, y, into[1])
            except Exception as error:
                exchange.refuse(error)
            facts: Facts
            facts = ("m", m), ("k", op.k), ("x1", op.x1), ("x2", op.x2), ("mode", op.mode), ("out_dtype", op.out)
            facts += (("the device", y.device.partition(":")[0]),)
            chunk_rows = int(exchange.agree(facts, gathering.rows_per_chunk(m, ranks))[0])
            if m:
                _Bridge(mover, gathered).run(entry, (ranks, m, exchange.rank, chunk_rows), arrays)
        row_shape = (ranks * bound.row_shape[0], *bound.row_shape[1:])
        template = next((array for array in given if hasattr(array, "__dlpack__")), y)
        y = like(y.reshape(*row_shape, op.n), template)
        return y, _in_the_form_of(x1, gathered[0], op, row_shape) if wanted else None


def _mover(exchange: Exchange, comm: Any, y: Any) -> Any:
    """What carries the rows between the ranks."""
    if y.device == "cpu":
        if not exchange.transport.carries_arrays:
            raise ArgumentError("comm has no back end for the CPU, but x1 is there. Use new_group(backend='gloo').")
        return exchange
    if exchange.size == 1:
        return _Alone()
    if not hasattr(comm, "get_group_store"):
        raise ArgumentError(f"x1 is on {y.device}, so comm must be a torch process group, not a {type(comm).__name__}.")
    from ..communicators.streams import StreamGather

    return StreamGather(comm, y)


class _Alone:
    rank = 0

    def start(self, *piece: Any) -> None:
        """One rank's rows are in place already."""

    def wait(self, chunk: int) -> int:
        return chunk + 1


def _kernel_arrays(bound: Bound, ranks: int, y: np.ndarray, given: Any) -> tuple[list[np.ndarray], list[Any]]:
    """The arrays to gather into, and all the kernel's arrays in its order."""

    def gathered_like(shard: np.ndarray) -> np.ndarray:
        return empty_beside(y, (ranks * len(shard), *shard.shape[1:]), UNSIGNED[shard.itemsize])

    gathered = [gathered_like(bound.x1) if given is None else given]
    arrays = [flat_bits(gathered[0]), as_input(bound.x1), as_input(bound.x2)]
    if bound.x1_scale is not None and bound.op.gathers_scale:
        gathered.append(gathered_like(bound.x1_scale.reshape(-1)))
        arrays.append(gathered[1])
    arrays += [as_input(array) for array in (bound.x1_scale, bound.x2_scale, bound.bias) if array is not None]
    return gathered, [*arrays, flat_bits(y)]


def _in_the_form_of(x1: Any, gathered: np.ndarray, op: AllGatherMatmul, row_shape: tuple[int, ...]) -> Any:
    format = FORMATS[op.x1]
    if not isinstance(x1, Packed) and format.bits > 4:
        return like(gathered.view(format.dtype).reshape(*row_shape, op.k), x1)
    packed = Packed(gathered, op.x1, (len(gathered), op.k), "nd")
    return packed if isinstance(x1, Packed) else unpack(packed).astype(format.dtype).reshape(*row_shape, op.k)
