"""Arrays that claim to be on a GPU and lie in host memory, each ending at an unreadable page."""

import ctypes
import itertools
import mmap
import time
import types
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

from . import driver

log = []
"""What streams were told, in order."""


def _fenced_bytes(size):
    length = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, length + mmap.PAGESIZE), np.uint8)
    memory[:] = 0xFF
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + length), mmap.PAGESIZE, 0) == 0
    return memory[(length - size) // 16 * 16 :][:size]


class GpuTensor(torch.Tensor):
    is_cuda, is_cpu = True, False

    def cpu(self):
        return self.as_subclass(torch.Tensor).clone()

    def view(self, *how):  # within a custom op, PyTorch would drop the class
        return super().view(*how).as_subclass(GpuTensor)

    def detach(self):
        return super().detach().as_subclass(GpuTensor)

    def new_empty(self, shape, dtype=None):
        dtype, plain = dtype or self.dtype, torch.empty(shape, dtype=dtype or self.dtype)
        if plain.numel():
            plain = torch.from_numpy(_fenced_bytes(plain.nbytes)).view(dtype).reshape(shape)
        if _capturing:
            _capturing[-1].pool.append(plain)
        return plain.as_subclass(GpuTensor)

    def __deepcopy__(self, memo):
        return self.new_empty(self.shape).copy_(self)


class Stream:
    _handles = itertools.count(0x1000, 0x10)

    def __init__(self, device=None, priority=0):
        self.cuda_stream = self.ptr = next(self._handles)

    @classmethod
    def external(cls, handle, device=None):
        stream = cls()
        stream.cuda_stream = stream.ptr = handle
        return stream

    def wait_stream(self, other):
        log.append((self, "waits for", other))

    def record_event(self):
        log.append((self, "records", event := Event()))
        return event

    def wait_event(self, event):
        log.append((self, "waits for", event))

    def synchronize(self):
        pass


class Event:
    def __init__(self, enable_timing=False):
        pass

    def record(self):
        self.time = time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, later):
        return 1e3 * (later.time - self.time)


class Graph:
    """It holds the driver's work alone: PyTorch's own operations run at once."""

    def __init__(self):
        self.stream, self.pool = Stream(), []

    def replay(self):
        assert driver().emulated_replay(ctypes.c_void_p(self.stream.cuda_stream)) == 0


_streams, _capturing = [Stream()], []


@contextmanager
def _on_stream(stream):
    _streams.append(stream)
    try:
        yield
    finally:
        _streams.pop()


@contextmanager
def _capture(graph):
    driver().emulated_capture(ctypes.c_void_p(graph.stream.cuda_stream))
    _capturing.append(graph)
    try:
        with _on_stream(graph.stream):
            yield
    finally:
        _capturing.pop()
        driver().emulated_capture(None)


def patch_torch(patch):
    """`patch` is `setattr`, or monkeypatch's."""
    real_empty, somewhere = torch.empty, torch.empty(0).as_subclass(GpuTensor)

    def empty(*shape, device=None, **options):
        plain = real_empty(*shape, device=None if "cuda" in str(device) else device, **options)
        return somewhere.new_empty(plain.shape, plain.dtype) if "cuda" in str(device) else plain

    patch(torch, "empty", empty)
    patch(torch.Tensor, "cuda", lambda self, device=None: somewhere.new_empty(self.shape, self.dtype).copy_(self))
    patch(torch.Tensor, "get_device", lambda self: 0)  # within a custom op, views lose their class
    stand_ins = {"Stream": Stream, "Event": Event, "CUDAGraph": Graph, "graph": _capture, "stream": _on_stream}
    stand_ins |= {"current_stream": lambda device=None: _streams[-1], "synchronize": lambda: None}
    stand_ins |= {"get_stream_from_external": Stream.external}
    for name, value in stand_ins.items():
        patch(torch.cuda, name, value)


class _Device(nullcontext):
    id = 0


class CupyArray(np.ndarray):
    device = _Device()

    @property
    def data(self):
        return types.SimpleNamespace(ptr=self.ctypes.data)

    def get(self):
        return np.array(self)

    def set(self, values):
        self[...] = values


def cupy():
    """A module with the part of CuPy that fractalmm calls."""

    def empty(shape, dtype):
        return _fenced_bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize).view(dtype).reshape(shape).view(CupyArray)

    cuda = types.SimpleNamespace(
        get_current_stream=lambda: _streams[-1], ExternalStream=lambda handle: _on_stream(Stream.external(handle))
    )
    return types.SimpleNamespace(ndarray=CupyArray, empty=empty, cuda=cuda)
