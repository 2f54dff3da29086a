"""A collective call that needs Python. It words the native exchange's endings, and carries small values."""

import json
import struct
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from hashlib import blake2b
from types import TracebackType
from typing import Any, NoReturn

import numpy as np

from ...errors import ArgumentError, CollectiveError, MismatchError
from .. import native
from . import DEFAULT_TIMEOUT, seconds_of
from .channel import DECLINED, DISAGREED, LOST, STALLED, channel_for

Facts = tuple[tuple[str, Any], ...]
"""What must be the same on every rank."""

_NUMBER = struct.Struct("<d")
_REPORT_BYTES = 1024
_REPORTING, _REFUSING = 0, 1
"""They stand for a digest of facts."""
_SETTLED = "_fractalmm_settled"
"""Marks an error that has left an `Exchange`: the other ranks have heard of it, or the communicator is abandoned."""


@lru_cache(maxsize=256)
def digest_of(facts: Facts) -> int:
    return int.from_bytes(blake2b(json.dumps(facts).encode(), digest_size=8).digest(), signed=True)


def _named(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


class Exchange:
    """A context. If an error that the other ranks have not heard of ends it, the communicator is abandoned.

    Each rank makes the same calls, or `refuse` if it cannot take part. `timeout` bounds each wait for other ranks.
    """

    def __init__(self, comm: Any, timeout: Any) -> None:
        usable, self.channel = seconds_of(timeout), channel_for(comm, timeout)
        self.seconds, self.transport = usable or DEFAULT_TIMEOUT, self.channel.transport
        if failure := self.transport.failure:
            raise CollectiveError(f"an earlier call on this communicator failed ({failure}). Make a new one.")
        self.rank, self.size, self._all_heard = self.channel.rank, self.channel.size, False
        self.arrays: list[Any] = []
        """Those that messages may reach. An abandoned transport keeps them."""
        if not usable:
            with self:
                self.refuse(ArgumentError(f"timeout is {timeout!r}, but must be seconds, up to a week, or None."))

    def __enter__(self) -> "Exchange":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None:
            return
        setattr(error, _SETTLED, True)
        if self.size > 1 and not (self._all_heard or self.transport.failure):
            self._abandon(f"rank {self.rank} was interrupted")

    def agree(self, facts: Facts, number: float = 0) -> list[float]:
        """Every rank's `number`, if all have the same `facts`."""
        return [_NUMBER.unpack(piece)[0] for piece in self._checked_gather(facts, _NUMBER.pack(number))]

    def share(self, facts: Facts, data: bytes) -> list[bytes]:
        """Every rank's `data`, if all have the same `facts`."""
        sizes = [int(size) for size in self.agree(facts, len(data))]
        pieces = self._checked_gather(facts, data.ljust(max(sizes)))
        return [piece[:size] for piece, size in zip(pieces, sizes, strict=True)]

    def gather(self, facts: Facts, pieces: np.ndarray) -> None:
        """In place: this rank has filled `pieces[rank]`, and gets the others'."""
        self.conclude(self._gather(digest_of(facts), pieces), facts)

    def run_kernel(self, facts: Facts, size: int, chunk_rows: int, run: Callable[[int], Any]) -> None:
        """`run` takes this rank's proposal of rows for a chunk, and gives the native call's ending.

        A rank declines where it has found that `size` bytes arrive too soon for overlap to pay. That decides for all,
        since one that is ahead of the others takes its wait for them to be the link's.
        """
        link = self.transport.links[size.bit_length()] if chunk_rows else None
        try:
            ending = run(DECLINED if link and not link.overlaps() else chunk_rows)
        except (ArgumentError, MemoryError) as error:  # nothing has been sent
            self.refuse(error)
        self.conclude(ending, facts)
        agreed_rows, waited = self.channel.last_call()
        if link and not agreed_rows:
            link.took(waited)

    def refuse(self, error: Exception) -> NoReturn:
        """Raises `error` here, and an error that quotes it on every other rank."""
        text = f"{type(error).__name__}: {error}".encode("ascii", "replace").decode()
        while len(json.dumps(report := {"error": text, "argument": isinstance(error, ArgumentError)})) > _REPORT_BYTES:
            text = text[: len(text) * 3 // 4]
        self._raise_unless_heard(self._gather(_REFUSING, self._copies(b"")))
        self._reports(report)
        raise error

    def conclude(self, ending: Any, facts: Facts) -> None:
        """Raises what a native call's `ending` stands for, if it is not None."""
        self._raise_unless_heard(ending)
        if ending == DISAGREED:
            raise _explain(self._reports(dict(facts)))

    def _copies(self, own: bytes) -> np.ndarray:
        return np.frombuffer(bytearray(own * self.size), np.uint8).reshape(self.size, len(own))

    def _gather(self, digest: int, pieces: np.ndarray) -> Any:
        self.arrays.append(pieces)
        return native.gather_bytes(self.channel.handle, digest, self.seconds, pieces) if self.size > 1 else None

    def _checked_gather(self, facts: Facts, own: bytes) -> list[bytes]:
        self.gather(facts, pieces := self._copies(own))
        return list(map(bytes, pieces))

    def _reports(self, own: dict[str, Any]) -> list[dict[str, Any]]:
        """Once the ranks have found that they disagree, each says what it has."""
        while len(text := json.dumps(own).encode()) > _REPORT_BYTES:  # an epilogue's formula has no limit
            own = own | {(longest := max(own, key=lambda name: len(str(own[name])))): str(own[longest])[:200]}
        self._raise_unless_heard(self._gather(_REPORTING, pieces := self._copies(text.ljust(_REPORT_BYTES))))
        self._all_heard = True
        return [json.loads(bytes(piece)) for piece in pieces]

    def _raise_unless_heard(self, ending: Any) -> None:
        if isinstance(ending, BaseException):
            raise ending
        if ending is None or ending == DISAGREED:
            return
        faults = self.channel.faults()
        endings = {STALLED: f"did not answer within {self.seconds:g} s", LOST: "left"}
        ranks = {kind: [rank for rank, fault in enumerate(faults) if fault == kind] for kind in endings}
        reason = " and ".join(f"{_named(ranks[kind])} {endings[kind]}" for kind in endings if ranks[kind])
        self._abandon(reason := reason or "its kernel could not start")
        raise CollectiveError(f"rank {self.rank} gave up: {reason}.")

    def _abandon(self, reason: str) -> None:
        self.transport.abandon(reason, [self.channel, *self.arrays])


def raise_together(comm: Any, timeout: Any, error: Exception) -> NoReturn:
    """Raises what ended this rank's call. Calls match by order, so the others must not wait on for its next one."""
    if hasattr(error, _SETTLED) or isinstance(error, CollectiveError):
        raise error
    with Exchange(comm, timeout) as exchange:
        if isinstance(error, MemoryError | RuntimeError):  # an allocation may as well have followed the exchange
            raise error
        exchange.refuse(error)


def _explain(reports: list[dict[str, Any]]) -> CollectiveError:
    for rank, report in enumerate(reports):
        if "error" in report:
            kind = MismatchError if report["argument"] else CollectiveError
            return kind(f"rank {rank} could not take part. {report['error']}")
    differences = {}
    for name in dict.fromkeys(name for report in reports for name in report):
        holders = defaultdict(list)
        for rank, report in enumerate(reports):
            holders[report.get(name)].append(rank)
        if len(holders) > 1:
            values = (f"{value} on {_named(ranks)}" for value, ranks in holders.items())
            differences[name] = f"{name} is {' but '.join(values)}"
    said = differences.get("the call") or "; ".join(differences.values()) or "their epilogues differ"
    return MismatchError(f"the ranks disagree: {said}. These must be the same on every rank.")
