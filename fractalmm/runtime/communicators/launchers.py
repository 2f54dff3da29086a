"""The ranks that mpiexec or torchrun has started."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...errors import ArgumentError


@contextmanager
def launched(kind: str | None) -> Iterator[tuple[Any, int]]:
    """The communicator of all ranks of "mpi" or "torch", and this one's rank."""
    if kind is None:
        yield None, 0
        return
    try:
        library = importlib.import_module("mpi4py.MPI" if kind == "mpi" else "torch.distributed")
        if kind == "torch":
            library.init_process_group()
    except (ImportError, ValueError) as error:
        way_out = f"Install the {kind} extra, and start the command with {'mpiexec' if kind == 'mpi' else 'torchrun'}."
        raise ArgumentError(f"there are no {kind} ranks: {error}. {way_out}") from error
    if kind == "mpi":
        yield library.COMM_WORLD, library.COMM_WORLD.rank
        return
    try:
        yield library.group.WORLD, library.get_rank()
    finally:
        library.destroy_process_group()
