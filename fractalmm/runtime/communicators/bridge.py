"""The functions of transport.h, served from Python."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import CollectiveError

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
        self.arrays = [
            (array.ctypes.data if isinstance(array, np.ndarray) else array.pointer, array)
            for array in gathered
            if array is not None
        ]
        self._table = _Table(_start, _overlap, _wait, self)

    def __enter__(self) -> int:
        """The transport's address."""
        return ctypes.addressof(self._table)

    def __exit__(self, *error: object) -> None:
        failed = self._table.status
        del self._table  # it refers back to this
        if failed:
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
