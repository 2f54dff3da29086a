"""MPI, through mpi4py."""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from mpi4py import MPI, run

from ...errors import ArgumentError, CollectiveError
from .transport import Transport

_SPIN_SECONDS = 0.01
_POLL_SECONDS = 0.0005
_LARGEST_MESSAGE = 1 << 30
"""Before MPI 4, a count is an int."""

_abandoned: list[Any] = []
"""MPI may yet write to these requests' buffers, so they are kept for good."""


def _release(comm: Any, key: int, transport: "MpiTransport") -> None:
    if not transport.failure:
        transport.comm.Free()


_TRANSPORT = MPI.Comm.Create_keyval(delete_fn=_release)


def _poll(done: Callable[[], bool], seconds: float, urgent: bool = True) -> None:
    """MPI has no wait with a time limit, and moves large messages only from within its own calls."""
    start = time.monotonic()
    while not done():
        waited = time.monotonic() - start
        if waited > seconds:
            raise TimeoutError
        if urgent and waited < _SPIN_SECONDS:
            os.sched_yield()
        else:
            time.sleep(_POLL_SECONDS)


class MpiTransport(Transport):
    """It has a duplicate of the caller's communicator, so that its messages never meet the caller's."""

    def __init__(self, comm: Any) -> None:
        self.comm, self.rank, self.size = comm, comm.rank, comm.size
        self.allows_threads = MPI.Query_thread() >= MPI.THREAD_SERIALIZED

    def _start(self, call: Any, peer: int, tag: int, array: np.ndarray) -> list[Any]:
        if array.size <= _LARGEST_MESSAGE:
            return [call(array, peer, tag % 32768)]
        return [
            call(array[i : i + _LARGEST_MESSAGE], peer, tag % 32768) for i in range(0, array.size, _LARGEST_MESSAGE)
        ]

    def send(self, peer: int, tag: int, data: np.ndarray) -> list[Any]:
        return self._start(self.comm.Isend, peer, tag, data)

    def receive(self, peer: int, tag: int, into: np.ndarray) -> list[Any]:
        return self._start(self.comm.Irecv, peer, tag, into)

    def wait(self, request: list[Any], seconds: float, urgent: bool) -> None:
        try:
            if not MPI.Request.Testall(request):
                _poll(partial(MPI.Request.Testall, request), seconds, urgent)
        except MPI.Exception as error:
            raise ConnectionError from error

    def abandon(self, reason: str, requests: list[Any]) -> None:
        super().abandon(reason, requests)
        _abandon(requests)


def _abandon(requests: list[Any]) -> None:
    _abandoned.extend(requests)
    run.set_abort_status(1)  # at exit, MPI_Finalize would wait for the missing rank for ever


def transport_for(comm: Any, timeout: float) -> Transport:
    if comm == MPI.COMM_NULL or comm.is_inter:
        raise ArgumentError(
            "comm is null or an intercommunicator, but must hold this rank and its peers. Pass one that does."
        )
    transport = comm.Get_attr(_TRANSPORT)
    if transport is None:
        duplicate, request = comm.Idup()
        try:
            _poll(request.Test, timeout)
        except TimeoutError:
            _abandon([request, duplicate])
            transport = MpiTransport(comm)
            transport.failure = f"not every rank made its first call within {timeout:g} s"
            comm.Set_attr(_TRANSPORT, transport)
            raise CollectiveError(f"rank {comm.rank} gave up: {transport.failure}.") from None
        transport = MpiTransport(duplicate)
        comm.Set_attr(_TRANSPORT, transport)
    return transport
