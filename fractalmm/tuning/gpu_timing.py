"""Timing on a GPU, through PyTorch."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch

from ..formats.table import FORMATS
from ..operators import Operator

_PROBE_BYTES = 256 << 20
_PROBE_SIDE = 4096


def _elapsed(work: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def seconds_on_gpu(call: Callable[[], object], count: int, captured: bool = True) -> float:
    """The mean time of `count` calls. `captured` in a graph, they leave out the time that Python takes."""

    def calls() -> None:
        for _ in range(count):
            call()

    if not captured:
        return _elapsed(calls) / count
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        calls()
    # A graph's first launch uploads it, and its second would find the weights of a short one in the L2 cache.
    graph.replay()
    _probe_memory().sum()
    return _elapsed(graph.replay) / count


@cache
def _probe_memory() -> Any:
    return torch.empty(_PROBE_BYTES // 4, dtype=torch.float32, device="cuda").zero_()


def floor_seconds(op: Operator, rows: int, weight_bytes: int, bandwidth: float, peak: float, fp8_cores: bool) -> float:
    """`peak` is that of 16-bit tensor cores. Those for 8-bit types are twice as fast."""
    x = FORMATS[op.tensors[op.inputs()[0]].dtype]
    narrow = x.integer or (fp8_cores and getattr(op, "fast_accumulate", False))
    moved = weight_bytes + rows * (op.k * x.bits + op.n * FORMATS[op.out].bits) // 8
    return max(moved / bandwidth, 2 * rows * op.k * getattr(op, "columns", op.n) / (peak * (1 + narrow)))


class GpuFloor:
    """As `measure.Floor`, with PyTorch's sum and cuBLAS as the probes."""

    def __init__(self, op: Operator, fp8_cores: bool) -> None:
        self._op, self._fp8_cores = op, fp8_cores
        square = torch.empty((_PROBE_SIDE, _PROBE_SIDE), dtype=torch.bfloat16, device="cuda").normal_()
        self.probes: dict[str, Callable[[], object]] = {"read": _probe_memory().sum, "peak": lambda: square @ square}

    def seconds(self, rows: int, weight_bytes: int, times: Mapping[str, float]) -> float:
        bandwidth, peak = _PROBE_BYTES / times["read"], 2 * _PROBE_SIDE**3 / times["peak"]
        return floor_seconds(self._op, rows, weight_bytes, bandwidth, peak, self._fp8_cores)
