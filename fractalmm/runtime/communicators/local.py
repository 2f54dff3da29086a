"""Ranks that are threads of this process."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from ... import checks
from ...errors import CollectiveError
from .transport import Messenger

MAX_RANKS = 256
_GRACE_SECONDS = 5.0
"""How long `run_local` waits for the other ranks once one has raised."""


@dataclass(eq=False)
class _Request:
    array: np.ndarray
    peer: int
    sending: bool
    lost: bool = False
    done: threading.Event = field(default_factory=threading.Event)


class _Switchboard:
    """Pairs each send with its receive. Whichever comes second makes the copy."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: defaultdict[tuple[int, int, int], deque[_Request]] = defaultdict(deque)
        self._gone: set[int] = set()
        self.kept: list[Any] = []
        """The memory of the ranks that have given up, which a late peer may still copy to or from."""

    def post(self, route: tuple[int, int, int], request: _Request) -> _Request:
        with self._lock:
            queue = self._waiting[route]
            other = queue.popleft() if queue and queue[0].sending != request.sending else None
            request.lost = other is None and request.peer in self._gone
            if other is None and not request.lost:
                queue.append(request)
                return request
        if other:
            sender, receiver = (request, other) if request.sending else (other, request)
            receiver.array[: sender.array.size] = sender.array
            other.done.set()
        request.done.set()
        return request

    def disconnect(self, rank: int) -> None:
        """Fails the messages that wait for `rank`. What it sent stays, or a late rank would blame it too."""
        with self._lock:
            self._gone.add(rank)
            for queue in self._waiting.values():
                while queue and queue[0].peer == rank:
                    request = queue.popleft()
                    request.lost = True
                    request.done.set()

    def clear(self) -> None:
        with self._lock:
            self._waiting.clear()


class LocalRank(Messenger):
    """The communicator that `run_local` gives each rank. It has `rank` and `size`."""

    def __init__(self, rank: int, size: int, switchboard: _Switchboard) -> None:
        self.rank, self.size, self._switchboard = rank, size, switchboard

    def send(self, peer: int, tag: int, data: np.ndarray) -> _Request:
        return self._switchboard.post((self.rank, peer, tag), _Request(data, peer, sending=True))

    def receive(self, peer: int, tag: int, into: np.ndarray) -> _Request:
        return self._switchboard.post((peer, self.rank, tag), _Request(into, peer, sending=False))

    def wait(self, request: _Request, seconds: float, urgent: bool) -> None:
        if not request.done.wait(seconds):
            raise TimeoutError
        if request.lost:
            raise ConnectionError

    def abandon(self, reason: str, reachable: list[Any]) -> None:
        super().abandon(reason, reachable)
        self._switchboard.kept += reachable
        self._switchboard.disconnect(self.rank)


@cache
def only_rank() -> LocalRank:
    return LocalRank(0, 1, _Switchboard())


def run_local[Result](ranks: int, function: Callable[[LocalRank], Result]) -> list[Result]:
    """Calls `function(comm)` for each of `ranks` ranks, in threads, and gives the results in rank order.

    If any rank raises, so does this: the error that caused the others' where there is one.
    """
    size, switchboard = checks.integer("ranks", ranks, 1, MAX_RANKS), _Switchboard()
    endings: SimpleQueue[tuple[int, Any, BaseException | None]] = SimpleQueue()

    def run(rank: int) -> None:
        try:
            endings.put((rank, function(LocalRank(rank, size, switchboard)), None))
        except BaseException as error:
            error.add_note(f"on local rank {rank}")
            endings.put((rank, None, error))
        finally:
            switchboard.disconnect(rank)

    results: list[Any] = [None] * size
    errors: list[BaseException] = []
    deadline = None
    try:
        for rank in range(size):
            threading.Thread(target=run, args=(rank,), name=f"rank {rank}", daemon=True).start()
        for _ in range(size):
            rank, result, error = endings.get(timeout=deadline and max(deadline - time.monotonic(), 0))
            results[rank] = result
            if error:
                errors.append(error)
                deadline = deadline or time.monotonic() + _GRACE_SECONDS
    except Empty:
        pass
    finally:
        for rank in range(size):
            switchboard.disconnect(rank)
        switchboard.clear()
    if errors:
        raise min(errors, key=lambda error: isinstance(error, CollectiveError))
    return results
