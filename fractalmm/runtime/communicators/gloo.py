"""torch.distributed's Gloo back end. Its own thread moves the data."""

import weakref
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed

from .store import StoreTransport
from .transport import Messenger, Transport

_FIRST_TAG = 0x464D << 16
"""Far from the tags of the caller's own messages on the same group."""

_transports: weakref.WeakKeyDictionary[Any, Transport] = weakref.WeakKeyDictionary()


class GlooTransport(Messenger):
    def __init__(self, group: Any) -> None:
        self._group, self.rank, self.size = weakref.proxy(group), group.rank(), group.size()

    def _start(self, call: Any, peer: int, tag: int, array: np.ndarray) -> Any:
        try:
            return call([torch.from_numpy(array)], peer, _FIRST_TAG + tag % 65536)
        except RuntimeError as error:  # the other peers must still get their messages, or they would blame this rank
            return error

    def send(self, peer: int, tag: int, data: np.ndarray) -> Any:
        return self._start(self._group.send, peer, tag, data)

    def receive(self, peer: int, tag: int, into: np.ndarray) -> Any:
        return self._start(self._group.recv, peer, tag, into)

    def wait(self, request: Any, seconds: float, urgent: bool) -> None:
        try:
            if isinstance(request, RuntimeError):
                raise request
            request.wait(timedelta(seconds=seconds))
        except RuntimeError as error:
            raise (TimeoutError if "Timed out" in str(error) else ConnectionError) from error


def transport_for(group: Any, seconds: float) -> Transport:
    if group not in _transports:
        has_gloo = "cpu:gloo" in torch.distributed.get_backend_config(group)
        _transports[group] = GlooTransport(group) if has_gloo else StoreTransport(group)
    return _transports[group]
