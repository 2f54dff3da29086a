"""Moves arrays on GPUs through torch.distributed, on a second stream. Nothing here waits for the GPU."""

from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed

from ..device_arrays import DeviceArray, TorchArray
from .bridge import Bridge

# PyTorch 2.13 renamed it.
_all_gather_flat = getattr(torch.distributed, "all_gather_single", None) or torch.distributed.all_gather_into_tensor


@cache
def _second_stream(ordinal: int) -> Any:
    return torch.cuda.Stream(ordinal, priority=-1)  # its kernels must not queue behind the matmul's blocks


class Streams(Bridge):
    """For a call on the current stream of the library of `x`, whose messages all lie within `arrays`."""

    def __init__(self, group: Any, x: DeviceArray, arrays: list[Any]) -> None:
        super().__init__(group.rank())
        self._group, self._size, self._second = group, group.size(), _second_stream(x.ordinal)
        self._arrays = [each.reshape(-1).view(np.uint8) for each in arrays if each is not None and each.size]
        self._events, self._swaps, self._last_chunk = dict[int, Any](), list[Any](), 0
        if isinstance(x, TorchArray):
            self._stream = torch.cuda.current_stream(x.ordinal)
        else:
            self._stream = (
                torch.cuda.ExternalStream(x.stream, x.ordinal) if x.stream else torch.cuda.default_stream(x.ordinal)
            )

    def _from(self, address: int) -> Any:
        """The rest of the array that holds it."""
        array = next(each for each in self._arrays if 0 <= address - each.pointer < each.size)
        flat = array.native if isinstance(array, TorchArray) else torch.from_dlpack(array.native)
        return flat[address - array.pointer :]

    def start(self, chunk: int, address: int, stride: int, size: int) -> None:
        if not self._events:
            self._second.wait_stream(self._stream)  # for this rank's rows
        with torch.cuda.stream(self._second):
            flat = self._from(address)
            pieces = [flat[rank * stride :][:size] for rank in range(self._size)]
            if size == stride:
                _all_gather_flat(flat, pieces[self.rank], self._group)
            else:
                torch.distributed.all_gather(pieces, pieces[self.rank], self._group)
        self._events[chunk] = self._second.record_event()

    def swap(self, chunk: int, to: int, data: int, size: int, source: int, into: int, room: int) -> None:
        sides = (torch.distributed.irecv, source, into, room), (torch.distributed.isend, to, data, size)
        self._last_chunk = chunk
        self._swaps += [
            torch.distributed.P2POp(side, self._from(address)[:count], group=self._group, group_peer=peer)
            for side, peer, address, count in sides
            if count
        ]

    def overlap(self) -> None:
        """NCCL's sends wait for their receives, so both go in one batch."""
        if swaps := self._swaps:
            self._swaps = []
            self._second.wait_stream(self._stream)
            with torch.cuda.stream(self._second):
                for work in torch.distributed.batch_isend_irecv(swaps):
                    work.wait()
            self._events[self._last_chunk] = self._second.record_event()

    def wait(self, chunk: int) -> None:
        """Has what is queued from now on wait for `chunk`. A batch that ends with a later chunk may hold some of it."""
        self.overlap()
        if self._events:
            covering = min((last for last in self._events if last >= chunk), default=max(self._events))
            self._stream.wait_event(self._events[covering])
