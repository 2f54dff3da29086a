"""One collective call over a transport: the ranks agree on what they are doing, and then gather."""

import json
import math
import struct
import threading
import time
from collections import defaultdict
from functools import lru_cache
from queue import SimpleQueue
from types import TracebackType
from typing import Any, NoReturn

import numpy as np

from ...errors import ArgumentError, CollectiveError, MismatchError
from . import DEFAULT_TIMEOUT, seconds_of, transport_for
from .transport import Link

_HEADER = struct.Struct("<d1016s")
"""A number, and JSON: facts that all ranks must share, or this rank's error."""
_NUMBER_BYTES = 8

Facts = tuple[tuple[str, Any], ...]
Message = tuple[int, Any]
"""A peer, and the transport's request."""


@lru_cache(maxsize=256)
def _encoded(facts: Facts) -> bytes:
    return json.dumps(dict(facts)).encode()


def _named(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


class Exchange:
    """A context that ends when all that this rank sends has left it.

    Each rank first calls `agree`, or `refuse` if it cannot take part. `timeout` bounds each wait for other ranks.
    """

    def __init__(self, comm: Any, timeout: Any) -> None:
        usable = seconds_of(timeout)
        self._timeout = usable or DEFAULT_TIMEOUT
        self.transport = transport = transport_for(comm, timeout)
        if transport.failure:
            raise CollectiveError(f"an earlier call on this communicator failed ({transport.failure}). Make a new one.")
        self.rank, self.size = transport.rank, transport.size
        self._peers = [*range(self.rank + 1, self.size), *range(self.rank)]
        self._tag = 0
        self._settled = False
        self._unsent: list[tuple[int, np.ndarray]] = []
        self._sends: list[Message] = []
        self._receives: defaultdict[int, list[Message]] = defaultdict(list)
        self._watcher: threading.Thread | None = None
        self._arrivals: SimpleQueue[Exception | None] = SimpleQueue()
        self._arrived = 0
        self._trial: tuple[Link, float] | None = None
        if not usable:
            with self:
                self.refuse(ArgumentError(f"timeout is {timeout!r}, but must be seconds, up to a week, or None."))

    def __enter__(self) -> "Exchange":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            if error is None:
                self._settle()
        finally:
            if not self._settled and not self.transport.failure:
                self._abandon(f"rank {self.rank} was interrupted")

    def agree(self, facts: Facts, number: float = 0) -> list[float]:
        """Every rank's `number`, if all have the same `facts`."""
        own = _HEADER.pack(number, _encoded(facts))
        headers = self._swap(own)
        if any(header[_NUMBER_BYTES:] != own[_NUMBER_BYTES:] for header in headers):
            self._settle()
            raise _explain([json.loads(header[_NUMBER_BYTES:].rstrip(b"\0")) for header in headers])
        return [_HEADER.unpack(header)[0] for header in headers]

    def agree_on_chunks(self, facts: Facts, chunk_rows: int, shard_bytes: int | None) -> int:
        """Rank 0's `chunk_rows`, or 0 if it finds that shards of that size arrive too soon for overlap to pay."""
        link = self.transport.links[shard_bytes.bit_length()] if chunk_rows and shard_bytes else None
        agreed = int(self.agree(facts, 0 if link and not link.overlaps() else chunk_rows)[0])
        if link and not agreed:
            self._trial = link, time.monotonic()
        return agreed

    def share(self, facts: Facts, data: bytes) -> list[bytes]:
        """Every rank's `data`, if all have the same `facts`."""
        sizes = [int(size) for size in self.agree(facts, len(data))]
        pieces = self._swap(data.ljust(max(sizes)))
        return [piece[:size] for piece, size in zip(pieces, sizes, strict=True)]

    def refuse(self, error: Exception) -> NoReturn:
        """Raises `error` here, and an error that quotes it on every other rank."""
        text = f"{type(error).__name__}: {error}".encode("ascii", "replace").decode()
        while len(report := json.dumps({"error": text, "argument": isinstance(error, ArgumentError)})) > 1000:
            text = text[: len(text) * 3 // 4]
        self._swap(_HEADER.pack(math.nan, report.encode()))
        self._settle()
        raise error

    def start(self, chunk: int, gathered: np.ndarray, first: int, stride: int, size: int) -> None:
        """Begins an AllGather in place: rank r's `size` bytes belong at `first + r * stride` in `gathered`."""
        self._tag += 1
        own = gathered[first + self.rank * stride :][:size]
        for peer in self._peers:
            into = gathered[first + peer * stride :][:size]
            self._receives[chunk].append((peer, self.transport.receive(peer, self._tag, into)))
        self._unsent.append((self._tag, own))

    def _send(self) -> None:
        """Sends go after all the receives, whose notices to the peers would otherwise queue behind the data."""
        self._sends += [(peer, self.transport.send(peer, *piece)) for piece in self._unsent for peer in self._peers]
        self._unsent.clear()

    def watch(self) -> None:
        """Has a thread see the started messages through while the caller computes, and note each chunk's arrival."""

        def see_through(groups: list[list[Message]]) -> None:
            try:
                for messages in groups:
                    self._complete(messages, urgent=False)
                    self._arrivals.put(None)
            except Exception as error:
                self._arrivals.put(error)

        self._send()
        if self.transport.allows_threads:
            groups = [*self._receives.values(), self._sends]
            self._watcher = threading.Thread(
                target=see_through, args=(groups,), name="fractalmm transfers", daemon=True
            )
            self._watcher.start()

    def wait(self, chunk: int) -> int:
        """Waits for `chunk`, and gives how many chunks have arrived."""
        if self._watcher is None:
            self._send()
            self._complete(self._receives[chunk])
            if self._trial:
                self._trial[0].took(time.monotonic() - self._trial[1])
            return chunk + 1
        while self._arrived <= chunk or not self._arrivals.empty():
            if error := self._arrivals.get():
                raise error
            self._arrived += 1
        return min(self._arrived, len(self._receives))

    def _swap(self, own: bytes) -> list[bytes]:
        pieces = bytearray(own * self.size)
        self.start(0, np.frombuffer(pieces, np.uint8), 0, len(own), len(own))
        self.wait(0)
        self._receives.clear()
        return [bytes(pieces[first : first + len(own)]) for first in range(0, len(pieces), len(own))]

    def _settle(self) -> None:
        if self._watcher:
            self.wait(len(self._receives))  # the sends come after the last chunk
        else:
            self._complete(self._sends)
        self._settled = True

    def _complete(self, messages: list[Message], urgent: bool = True) -> None:
        deadline, stalled, lost = time.monotonic() + self._timeout, set(), set()
        for peer, request in messages:
            try:
                self.transport.wait(request, max(deadline - time.monotonic(), 0.001), urgent)
            except TimeoutError:
                stalled.add(peer)
            except ConnectionError:
                lost.add(peer)
        if stalled or lost:
            late = f"{_named(sorted(stalled))} did not answer within {self._timeout:g} s"
            reason = " and ".join([late] * bool(stalled) + [f"{_named(sorted(lost))} left"] * bool(lost))
            self._abandon(reason)
            raise CollectiveError(f"rank {self.rank} gave up: {reason}.")

    def _abandon(self, reason: str) -> None:
        groups = (*self._receives.values(), self._sends)
        self.transport.abandon(reason, [request for messages in groups for _, request in messages])


def _explain(reports: list[dict[str, Any]]) -> CollectiveError:
    for rank, report in enumerate(reports):
        if "error" in report:
            kind = MismatchError if report["argument"] else CollectiveError
            return kind(f"rank {rank} could not take part. {report['error']}")
    differences = []
    for name in dict.fromkeys(name for report in reports for name in report):
        holders = defaultdict(list)
        for rank, report in enumerate(reports):
            holders[report.get(name)].append(rank)
        if len(holders) > 1:
            differences.append(
                f"{name} is " + " but ".join(f"{value} on {_named(ranks)}" for value, ranks in holders.items())
            )
    return MismatchError(f"the ranks disagree: {'; '.join(differences)}. These must be the same on every rank.")
