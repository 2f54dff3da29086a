"""Small messages through a torch process group's key-value store, for groups that have no back end for the CPU."""

from collections import Counter
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from typing import Any

import numpy as np
import torch.distributed

from .transport import Messenger

_LAST_CHANCE = 0.1


class StoreTransport(Messenger):
    """It carries only rounds in which each rank tells all the others the same. One takes four of the store's
    operations, however many ranks there are."""

    carries_arrays = False

    def __init__(self, group: Any) -> None:
        self._store, self.rank, self.size = group.get_group_store(), group.rank(), group.size()
        self._sent, self._received, self._awaited = Counter[int](), Counter[int](), dict[str, np.ndarray]()

    @cached_property
    def _generation(self) -> int:
        """The store outlives a group, and each exported package has a transport of its own."""
        return int(self._store.add(f"fractalmm/generation of {self.rank}", 1))

    def _key(self, sender: int, number: int) -> str:
        return f"fractalmm/{self._generation}/{sender}/{number}"

    def send(self, peer: int, tag: int, data: np.ndarray) -> None:
        self._sent[peer] += 1
        if peer == (self.rank + 1) % self.size:
            self._store.set(self._key(self.rank, self._sent[peer]), data.tobytes())

    def receive(self, peer: int, tag: int, into: np.ndarray) -> str:
        self._received[peer] += 1
        self._awaited[key := self._key(peer, self._received[peer])] = into
        return key

    def wait(self, request: str | None, seconds: float, urgent: bool) -> None:
        if request is None or request not in self._awaited:
            return None
        try:
            with suppress(RuntimeError):
                return self._fetch(list(self._awaited), seconds)
            self._fetch([request], _LAST_CHANCE)  # some rank is late, but it may not be this one
        except RuntimeError as error:
            raise (
                ConnectionError if isinstance(error, torch.distributed.DistNetworkError) else TimeoutError
            ) from error

    def _fetch(self, keys: list[str], seconds: float) -> None:
        self._store.wait(keys, timedelta(seconds=seconds))
        for key, value in zip(keys, self._store.multi_get(keys), strict=True):
            self._awaited.pop(key)[: len(value)] = np.frombuffer(value, np.uint8)
        if not self._awaited:  # each peer has begun this round, so it has read the last
            self._store.delete_key(self._key(self.rank, max(self._sent.values()) - 1))
