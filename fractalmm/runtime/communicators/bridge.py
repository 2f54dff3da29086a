"""The functions of transport.h, served from Python."""

import ctypes
from abc import ABC, abstractmethod
from typing import Any

from ...errors import CollectiveError

_INT, _POINTER = ctypes.c_int64, ctypes.c_void_p
_TYPES = {
    "start": ctypes.CFUNCTYPE(None, _POINTER, _INT, _POINTER, _INT, _INT),
    "overlap": ctypes.CFUNCTYPE(None, _POINTER),
    "wait": ctypes.CFUNCTYPE(None, _POINTER, _INT),
    "swap": ctypes.CFUNCTYPE(None, _POINTER, _INT, _INT, _POINTER, _INT, _INT, _POINTER, _INT),
}


class _Table(ctypes.Structure):
    """fractalmm_transport, in transport.h."""

    _fields_ = (
        *((name, _TYPES[name]) for name in ("start", "overlap", "wait")),
        ("context", ctypes.py_object),
        ("arrived", _INT),
        ("status", ctypes.c_int32),
        ("swap", _TYPES["swap"]),
    )


def _callback(name: str) -> Any:
    def call(address: int, *arguments: int) -> None:
        table = _Table.from_address(address)
        try:
            getattr(table.context, name)(*arguments)
            table.status = 0
        except BaseException as error:
            table.context.error = error

    return _TYPES[name](call)


_CALLBACKS = {name: _callback(name) for name in _TYPES}


class Bridge(ABC):
    """A context that gives the address of a transport, and at its end raises what any of these methods has."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.error: BaseException | None = None

    def __enter__(self) -> int:
        self._table = _Table(context=self, **_CALLBACKS)
        return ctypes.addressof(self._table)

    def __exit__(self, *error: object) -> None:
        failed = self._table.status
        del self._table  # it refers back to this
        if failed:
            raise self.error or CollectiveError(f"rank {self.rank} was interrupted.")

    @abstractmethod
    def start(self, chunk: int, address: int, stride: int, size: int) -> None: ...

    @abstractmethod
    def swap(self, chunk: int, to: int, data: int, size: int, source: int, into: int, room: int) -> None: ...

    @abstractmethod
    def overlap(self) -> None: ...

    @abstractmethod
    def wait(self, chunk: int) -> None: ...
