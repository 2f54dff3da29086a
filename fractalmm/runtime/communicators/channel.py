"""A transport as the native exchange knows it."""

from itertools import count
from typing import Any

import numpy as np

from .. import native
from . import transport_for

DISAGREED, STALLED, LOST, DECLINED = 1, 2, 3, -1
"""As exchange.h has them."""


class _Wire:
    """What python_wire.c calls, for a transport whose messages go through Python."""

    def __init__(self, transport: Any) -> None:
        self._transport, self._numbers, self.requests = transport, count(), dict[int, Any]()

    def post(self, sending: int, peer: int, memory: memoryview) -> int:
        start = self._transport.send if sending else self._transport.receive
        self.requests[number := next(self._numbers)] = start(peer, 0, np.frombuffer(memory, np.uint8))
        return number

    def wait(self, number: int, seconds: float) -> int:
        try:
            self._transport.wait(self.requests[number], seconds, True)
        except TimeoutError:
            return STALLED
        except ConnectionError:
            return LOST
        del self.requests[number]
        return 0


class Channel:
    """`handle` is the native exchange, or None if there is no other rank."""

    def __init__(self, transport: Any) -> None:
        self.transport, self.rank, self.size, self.handle = transport, transport.rank, transport.size, None
        self.carries_arrays = transport.carries_arrays or self.size == 1
        if self.size > 1:
            native.ensure_loaded()
            self._wire, by_mpi = _Wire(transport), getattr(transport, "mpi_words", None)
            words = by_mpi or (id(self._wire),)
            self.handle = native.new_exchange(self.rank, self.size, transport.allows_threads, bool(by_mpi), *words)

    def faults(self) -> list[int]:
        return list(native.describe_exchange(self.handle)[0])

    def last_call(self) -> tuple[int, float]:
        """The rows of its chunks, and the seconds from when its data first left until the others' had come."""
        return native.describe_exchange(self.handle)[1:3]

    def sent(self) -> tuple[int, int]:
        """How many messages and bytes this rank has sent, in all."""
        return native.describe_exchange(self.handle)[3:] if self.handle else (0, 0)


def channel_for(comm: Any, timeout: Any = None) -> Channel:
    """An exported package has its own runtime, and so its own channel on a local rank that it is given."""
    known = (transport := transport_for(comm, timeout)).__dict__
    return known.get(__name__) or known.setdefault(__name__, Channel(transport))
