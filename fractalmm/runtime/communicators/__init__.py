"""Transports between ranks: local ranks, MPI and torch.distributed."""

import importlib
import sys
from collections.abc import Callable
from numbers import Real
from typing import Any

from ...errors import ArgumentError
from .transport import Transport

DEFAULT_TIMEOUT = 300.0
_LONGEST_TIMEOUT = 7 * 86400.0
_Finder = Callable[[Any, float], Transport]
_finders: dict[type, _Finder] = {}


def seconds_of(timeout: Any) -> float | None:
    """None if `timeout` is not valid."""
    if timeout is None:
        return DEFAULT_TIMEOUT
    return float(timeout) if isinstance(timeout, Real) and 0 < float(timeout) <= _LONGEST_TIMEOUT else None


def transport_for(comm: Any, timeout: Any) -> Transport:
    """The transport over a local rank, an mpi4py communicator or a torch process group. It is made once for each."""
    if (kind := type(comm)) not in _finders:
        _finders[kind] = _finder_for(comm)
    return _finders[kind](comm, DEFAULT_TIMEOUT if timeout is None else seconds_of(timeout) or DEFAULT_TIMEOUT)


def _finder_for(comm: Any) -> _Finder:
    if hasattr(comm, "abandon"):  # an exported package has its own copy of the Transport class
        return lambda comm, seconds: comm
    if isinstance(comm, getattr(sys.modules.get("mpi4py.MPI"), "Comm", ())):
        return importlib.import_module(".mpi", __name__).transport_for
    if isinstance(comm, getattr(sys.modules.get("torch.distributed"), "ProcessGroup", ())):
        return importlib.import_module(".gloo", __name__).transport_for
    raise ArgumentError(
        f"comm is a {type(comm).__name__}, but must be a rank from run_local(), an mpi4py communicator such as "
        "MPI.COMM_WORLD, or a torch process group such as torch.distributed.group.WORLD."
    )
