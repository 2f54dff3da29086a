"""What a transport offers: messages between two ranks, which are started and later waited for."""

from abc import ABC, abstractmethod
from collections import defaultdict
from functools import cached_property
from typing import Any

import numpy as np

_OVERLAP_SECONDS = 0.002
"""About what overlap can cost: a thread, its sleeps between polls, and a message and a pass over x2 for each chunk."""
_LONGEST_PAUSE = 4096
"""Calls between two timings."""


class Link:
    """Whether transfers of one size take long enough to be worth overlapping. Now and then it times a plain one."""

    def __init__(self) -> None:
        self._overlaps_left = self._pause = 1

    def overlaps(self) -> bool:
        self._overlaps_left -= 1
        return self._overlaps_left >= 0

    def took(self, seconds: float) -> None:
        slow = seconds > _OVERLAP_SECONDS
        self._overlaps_left, self._pause = (self._pause, min(8 * self._pause, _LONGEST_PAUSE)) if slow else (0, 1)


class Transport:
    rank: int
    size: int
    failure: str | None = None
    """Why it can no longer be used. Messages that are still under way would reach the next call."""
    carries_arrays = True
    """Whether it is fit for more than the ranks' agreement."""
    allows_threads = True
    """Whether another thread may do the waiting, while the caller computes."""

    @cached_property
    def links(self) -> dict[int, Link]:
        """By the number of bits in the size of what travels."""
        return defaultdict(Link)

    def abandon(self, reason: str, reachable: list[Any]) -> None:
        """Gives up on the transport. Messages under way may yet read or write what is `reachable`, so it is kept."""
        self.failure, self._reachable = reason, reachable


class Messenger(Transport, ABC):
    """One whose messages go through Python. Those with the same ranks and tag match in order.

    Their arrays are flat uint8, and a message may be shorter than the room for it. Packages of earlier releases call
    these methods too, on a local rank.
    """

    @abstractmethod
    def send(self, peer: int, tag: int, data: np.ndarray) -> Any:
        """Starts a message, and gives a request."""

    @abstractmethod
    def receive(self, peer: int, tag: int, into: np.ndarray) -> Any:
        """Starts a message, and gives a request."""

    @abstractmethod
    def wait(self, request: Any, seconds: float, urgent: bool) -> None:
        """Returns once the message is complete. Raises TimeoutError, or ConnectionError if the peer is gone."""
