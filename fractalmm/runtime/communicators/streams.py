"""Gathers arrays on GPUs through torch.distributed, on a second stream. Nothing here waits for the GPU."""

from functools import cache
from typing import Any

import torch
import torch.distributed

from ..device_arrays import DeviceArray, TorchArray

# PyTorch 2.13 renamed it.
_all_gather_flat = getattr(torch.distributed, "all_gather_single", None) or torch.distributed.all_gather_into_tensor


@cache
def _second_stream(ordinal: int) -> Any:
    return torch.cuda.Stream(ordinal, priority=-1)  # its kernels must not queue behind the matmul's blocks


class StreamGather:
    """It stands in for an `Exchange`, for a call on the current stream of the library of `x`."""

    def __init__(self, group: Any, x: DeviceArray) -> None:
        self._group, self.rank, self._size = group, group.rank(), group.size()
        self._second, self._events = _second_stream(x.ordinal), dict[int, Any]()
        if isinstance(x, TorchArray):
            self._stream = torch.cuda.current_stream(x.ordinal)
        else:
            self._stream = (
                torch.cuda.ExternalStream(x.stream, x.ordinal) if x.stream else torch.cuda.default_stream(x.ordinal)
            )

    def start(self, chunk: int, gathered: DeviceArray, first: int, stride: int, size: int) -> None:
        """Begins an AllGather in place: rank r's `size` bytes belong at `first + r * stride` in `gathered`."""
        if not self._events:
            self._second.wait_stream(self._stream)  # for this rank's rows
        with torch.cuda.stream(self._second):
            flat = gathered.native if isinstance(gathered, TorchArray) else torch.from_dlpack(gathered.native)
            pieces = [flat[first + rank * stride :][:size] for rank in range(self._size)]
            if size == stride:
                _all_gather_flat(flat, pieces[self.rank], self._group)
            else:
                torch.distributed.all_gather(pieces, pieces[self.rank], self._group)
        self._events[chunk] = self._second.record_event()

    def watch(self) -> None:
        """The GPU sees its own transfers through."""

    def wait(self, chunk: int) -> int:
        """Has what is queued from now on wait for `chunk`."""
        self._stream.wait_event(self._events[chunk])
        return chunk + 1
