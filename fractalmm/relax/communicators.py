"""Lends a communicator to the libraries in this process, whose AllGathers then overlap their matmuls."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import tvm_ffi

from ..errors import ArgumentError, CollectiveError, MismatchError
from ..runtime import native
from ..runtime.communicators.exchange import Exchange, digest_of
from ..runtime.communicators.gathering import Gathering

_lent = threading.local()

for _error in (CollectiveError, MismatchError):
    tvm_ffi.register_error(_error)


@contextmanager
def ranks(comm: Any, timeout: float | None = None) -> Iterator[None]:
    """Within it, this thread's calls of a library from `QuantizeMatmuls` gather from the ranks of `comm`.

    `timeout` is the seconds of each wait for another rank.
    """
    if Exchange(comm, timeout).size == 1:
        raise ArgumentError("comm has one rank, so there is nothing to gather. Build the module without an allgather.")
    before, _lent.ranks = getattr(_lent, "ranks", None), (comm, timeout)
    try:
        yield
    finally:
        _lent.ranks = before


@tvm_ffi.register_global_func("fractalmm.all_gather", override=True)
def _serve(x: Any, gathered: Any, run: int, context: int) -> bool:
    """packed.c offers each call on a CPU, as a `RunOnRank`. Stored libraries do too, so this never changes."""
    if (lent := getattr(_lent, "ranks", None)) is None:
        return False
    with Exchange(*lent) as exchange:
        shape, m = tuple(x.shape), prod(x.shape[:-1])
        if gathered.shape[0] != exchange.size * shape[0] or not exchange.transport.carries_arrays:
            workers = f"{gathered.shape[0] // max(shape[0], 1)} workers on CPUs"
            exchange.refuse(ArgumentError(f"the module gathers from {workers}, but comm has {exchange.size} ranks."))
        facts = ("the call", "a Relax allgather"), ("x's shape", str(shape)), ("x", str(x.dtype))
        exchange.arrays.append(gathered)

        def run_natively(chunk_rows: int) -> Any:
            return native.run_together(
                exchange.channel.handle, digest_of(facts), exchange.seconds, chunk_rows, run, context
            )

        exchange.run_kernel(
            facts, prod(shape) * x.dtype.itemsize, Gathering().rows_per_chunk(m, exchange.size), run_natively
        )
    return True
