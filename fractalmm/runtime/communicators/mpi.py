"""MPI, through mpi4py."""

import ctypes
import time
from collections.abc import Callable
from typing import Any

from mpi4py import MPI, run

from ...errors import ArgumentError, CollectiveError
from .transport import Transport

_POLL_SECONDS = 0.0005
_FUNCTIONS = "MPI_Isend", "MPI_Irecv", "MPI_Test"

_abandoned: list[Any] = []
"""MPI may yet write to these, so they are kept for good."""


def _release(comm: Any, key: int, transport: "MpiTransport") -> None:
    if not transport.failure:
        transport.comm.Free()


_TRANSPORT = MPI.Comm.Create_keyval(delete_fn=_release)


def _poll(done: Callable[[], bool], seconds: float) -> None:
    """MPI has no wait with a time limit."""
    deadline = time.monotonic() + seconds
    while not done():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(_POLL_SECONDS)


class MpiTransport(Transport):
    """It has a duplicate of the caller's communicator, so that its messages never meet the caller's."""

    def __init__(self, comm: Any) -> None:
        self.comm, self.rank, self.size = comm, comm.rank, comm.size
        self.allows_threads = MPI.Query_thread() >= MPI.THREAD_SERIALIZED
        # mpi4py's own module leads to whichever library it is linked with.
        functions = (ctypes.cast(ctypes.CDLL(MPI.__file__)[name], ctypes.c_void_p).value for name in _FUNCTIONS)
        self.mpi_words = *functions, comm.handle, MPI.BYTE.handle
        """For mpi.c, which makes the calls."""

    def abandon(self, reason: str, reachable: list[Any]) -> None:
        super().abandon(reason, reachable)
        _abandon(reachable)


def _abandon(reachable: list[Any]) -> None:
    _abandoned.extend(reachable)
    run.set_abort_status(1)  # at exit, MPI_Finalize would wait for the missing rank for ever


def transport_for(comm: Any, timeout: float) -> Transport:
    if comm and (known := comm.Get_attr(_TRANSPORT)):
        return known
    if not comm or comm.is_inter:
        raise ArgumentError(
            "comm is null or an intercommunicator, but must hold this rank and its peers. Pass one that does."
        )
    duplicate, request = comm.Idup()
    try:
        _poll(request.Test, timeout)
    except BaseException as error:  # another Idup would never match the one that is under way
        _abandon([request, duplicate])
        transport, timed_out = MpiTransport(comm), isinstance(error, TimeoutError)
        late = f"not every rank made its first call within {timeout:g} s"
        transport.failure = late if timed_out else f"rank {comm.rank} was interrupted"
        comm.Set_attr(_TRANSPORT, transport)
        if not timed_out:
            raise
        raise CollectiveError(f"rank {comm.rank} gave up: {transport.failure}.") from None
    transport = MpiTransport(duplicate)
    comm.Set_attr(_TRANSPORT, transport)
    return transport
