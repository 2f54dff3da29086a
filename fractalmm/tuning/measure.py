"""Timing with cold weights, and the machine's floor to hold it against."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from ..codegen import probes
from ..formats.table import cdiv
from ..ir.decode import operand_storage
from ..ir.layout import PANEL
from ..operators import Operator
from ..packaging import cache as library_cache
from ..packaging.host import this_machine
from ..runtime.arrays import aligned_zeros
from ..runtime.entry import address_of
from ..runtime.machine import open_kernels
from ..targets import resolve
from ..targets.cpu import Cpu, Dot
from ..targets.matrix import MatrixDot

Call = Callable[[], object]

_PROBE_BYTES = 16 << 20
_PROBE_REPEATS = 20_000
_TASKS_PER_THREAD = 8


@cache
def cold_bytes() -> int:
    """How much must be read between two uses of a weight for it to have left every cache."""
    sizes = [
        int(path.read_text().strip()[:-1]) << 10 for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("*/size")
    ]
    return min(6 * max([*sizes, 32 << 20]), 1 << 30)


def cold_copies(size: int) -> int:
    """How many copies of a weight of `size` bytes to rotate through. Tiny ones are left to stay in the cache."""
    return min(max(cdiv(cold_bytes(), size), 2), 1024)


def rotation[Weight](weight: Weight, size: int) -> Iterator[Weight]:
    return cycle([copy.deepcopy(weight) for _ in range(cold_copies(size))])


def seconds_of(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def median_seconds(call: Call, seconds: float) -> float:
    """The median time of as many calls as fit in `seconds`, and at least one."""
    deadline, times = time.perf_counter() + seconds, [seconds_of(call)]
    while time.perf_counter() < deadline:
        times.append(seconds_of(call))
    return statistics.median(times)


def race(calls: Mapping[str, Call], seconds: float, rounds: int = 5) -> dict[str, float]:
    """The median time of each call. They alternate, so that a change in the machine's speed reaches them all."""
    samples = [{name: median_seconds(call, seconds / rounds) for name, call in calls.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in calls}


@cache
def _probe(cpu: Cpu, dot: Dot | MatrixDot | None) -> Callable[..., None]:
    build = partial(probes.peak_probe, cpu, dot) if dot else partial(probes.read_probe, cpu)
    library = library_cache.load(("probe", cpu.name, dot and dot.name), build, open_kernels)
    return probes.function_at(address_of(library, "__tvm_ffi_probe"))


@cache
def _cold_memory() -> Iterator[np.ndarray]:
    memory = aligned_zeros((cold_copies(_PROBE_BYTES), _PROBE_BYTES // 4), np.uint32)
    memory += 1  # untouched pages would all be one
    return cycle(memory)


class Floor:
    """The least time in which this machine could run `op`. Time `probes` beside the kernel, then ask `seconds`."""

    def __init__(self, op: Operator, target: str = "cpu") -> None:
        cpu, self._matmul = resolve(target, this_machine().features), op.computation()
        dot, tasks = (
            cpu.dot_for(self._matmul),
            1 << (this_machine().get_num_threads() * _TASKS_PER_THREAD - 1).bit_length(),
        )
        read, peak, memory, arithmetic = _probe(cpu, None), _probe(cpu, dot), _cold_memory(), dot.arithmetic
        sums = np.zeros((tasks, 16), np.uint32)
        totals = np.zeros((tasks, probes.chains(cpu, dot) * PANEL * arithmetic.ways), arithmetic.accumulator)
        a, b = (
            aligned_zeros((probes.operand_count(cpu, dot),), operand_storage(name))
            for name in (arithmetic.a, arithmetic.b)
        )
        self._operations = 2 * totals.size // arithmetic.ways * (arithmetic.reach or arithmetic.depth) * _PROBE_REPEATS
        self.probes: dict[str, Call] = {
            "read": lambda: read(next(memory).reshape(tasks, -1, 16), sums),
            "peak": lambda: peak(totals, a, b, _PROBE_REPEATS),
        }

    def bandwidth(self, times: Mapping[str, float]) -> float:
        return _PROBE_BYTES / times["read"]

    def peak(self, times: Mapping[str, float]) -> float:
        return float(self._operations / times["peak"])

    def seconds(self, rows: int, weight_bytes: int, times: Mapping[str, Any]) -> float:
        matmul = self._matmul
        moved = weight_bytes + rows * (matmul.k * matmul.a.bits + matmul.n * matmul.out.bits) // 8
        return max(moved / self.bandwidth(times), 2 * rows * matmul.k * matmul.b.n / self.peak(times))
