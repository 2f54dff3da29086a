"""The functions of transport.h, served from Python."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from ..errors import CollectiveError
from .library import Entry, address_of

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


class Bridge:
    """Serves a kernel's calls to its transport. Messages are views, which keep the arrays alive if abandoned."""

    def __init__(self, exchange: Any, gathered: list[Any]) -> None:
        self.exchange = exchange
        self.error: BaseException | None = None
        self.arrays = [(address_of(array), array.reshape(-1).view(np.uint8)) for array in gathered]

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


class Alone:
    rank = 0

    def start(self, *piece: Any) -> None:
        """One rank's rows are in place already."""

    def wait(self, chunk: int) -> int:
        return chunk + 1


def alone() -> Any:
    """A transport for one rank, whose functions a kernel of this release does not call."""
    return ctypes.byref(_Table(_start, _overlap, _wait, _ALONE))


_ALONE = Bridge(Alone(), [])
