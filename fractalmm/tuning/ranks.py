"""The ranks that tune together. They try the same candidates at the same time, and see the same results."""

import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..errors import MismatchError
from ..runtime.communicators import DEFAULT_TIMEOUT, transport_for
from ..runtime.communicators.exchange import Exchange

_FACTS = (("the call", "tune"),)


class TuningRanks:
    """Without a communicator, it is this process alone."""

    def __init__(self, comm: Any) -> None:
        transport = None if comm is None else transport_for(comm, DEFAULT_TIMEOUT)
        self.comm, (self.rank, self.size) = comm, (transport.rank, transport.size) if transport else (0, 1)

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Every rank's `value`."""
        if self.size == 1:
            return [value]
        with Exchange(self.comm, None) as exchange:
            return [pickle.loads(data) for data in exchange.share(_FACTS, pickle.dumps(value))]

    def broadcast[Value](self, value: Value) -> Value:
        """Rank 0's `value`."""
        return self.all_gather(value)[0]

    def check_same(self, arguments: Mapping[str, Any]) -> None:
        everyone = self.all_gather(arguments)
        for name, first in everyone[0].items():
            if rank := next((rank for rank, theirs in enumerate(everyone) if theirs[name] != first), None):
                raise MismatchError(
                    f"the ranks disagree: {name} is {first} on rank 0 but {everyone[rank][name]} on rank {rank}."
                )

    @contextmanager
    def propagating_errors(self) -> Iterator[None]:
        """An error in the block reaches the other ranks, at their next `all_gather`."""
        try:
            yield
        except Exception as error:
            if self.size == 1:
                raise
            with Exchange(self.comm, None) as exchange:
                exchange.refuse(error)
