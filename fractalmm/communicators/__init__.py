"""Transports between ranks: local ranks, MPI and torch.distributed."""

import sys
from typing import Any

from ..errors import ArgumentError
from .transport import Transport


def transport_for(comm: Any, timeout: float) -> Transport:
    """The transport over a local rank, an mpi4py communicator or a torch process group. It is made once for each."""
    if hasattr(comm, "abandon"):  # an exported package has its own copy of the Transport class
        return comm
    if "mpi4py.MPI" in sys.modules and isinstance(comm, sys.modules["mpi4py.MPI"].Comm):
        from . import mpi

        return mpi.transport_for(comm, timeout)
    if isinstance(comm, getattr(sys.modules.get("torch.distributed"), "ProcessGroup", ())):
        from . import gloo

        return gloo.transport_for(comm)
    raise ArgumentError(
        f"comm is a {type(comm).__name__}, but must be a rank from run_local(), an mpi4py communicator such as "
        "MPI.COMM_WORLD, or a torch process group such as torch.distributed.group.WORLD."
    )
