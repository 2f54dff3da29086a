"""What a transport must offer: messages between two ranks, which are started and later waited for."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np


class Transport(ABC):
    """Messages with the same ranks and tag match in order. Their arrays are flat uint8 of equal size."""

    rank: int
    size: int
    failure: str | None = None
    """Why it can no longer be used. Messages that are still under way would reach the next call."""
    carries_arrays = True
    """Whether it is fit for more than the ranks' agreement."""
    allows_threads = True
    """Whether another thread may do the waiting, while the caller makes no call."""

    @abstractmethod
    def send(self, peer: int, tag: int, data: np.ndarray) -> Any:
        """Starts a message, and gives a request."""

    @abstractmethod
    def receive(self, peer: int, tag: int, into: np.ndarray) -> Any:
        """Starts a message, and gives a request."""

    @abstractmethod
    def wait(self, request: Any, seconds: float, urgent: bool) -> None:
        """Returns once the message is complete. Raises TimeoutError, or ConnectionError if the peer is gone.

        Unless it is `urgent`, the core has other work to do, and must not be kept spinning.
        """

    def abandon(self, reason: str, requests: list[Any]) -> None:
        """Gives up on these messages, and on the transport."""
        self.failure = reason
