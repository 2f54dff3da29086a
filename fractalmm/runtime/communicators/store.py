"""Small messages through a torch process group's key-value store, for groups that have no back end for the CPU."""

from collections import Counter
from datetime import timedelta
from typing import Any

import numpy as np
import torch.distributed

from .transport import Transport


class StoreTransport(Transport):
    carries_arrays = False

    def __init__(self, group: Any) -> None:
        self._store, self.rank, self.size = group.get_group_store(), group.rank(), group.size()
        self._counts: Counter[tuple[int, int]] = Counter()

    def _key(self, sender: int, receiver: int) -> str:
        self._counts[sender, receiver] += 1
        return f"{__package__}/{sender}/{receiver}/{self._counts[sender, receiver]}"

    def send(self, peer: int, tag: int, data: np.ndarray) -> None:
        self._store.set(self._key(self.rank, peer), data.tobytes())

    def receive(self, peer: int, tag: int, into: np.ndarray) -> tuple[str, np.ndarray]:
        return self._key(peer, self.rank), into

    def wait(self, request: tuple[str, np.ndarray] | None, seconds: float, urgent: bool) -> None:
        if request:
            key, into = request
            try:
                self._store.wait([key], timedelta(seconds=seconds))
                into[:] = np.frombuffer(self._store.get(key), np.uint8)
                self._store.delete_key(key)
            except RuntimeError as error:
                raise (
                    ConnectionError if isinstance(error, torch.distributed.DistNetworkError) else TimeoutError
                ) from error
