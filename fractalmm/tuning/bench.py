"""Checks and times the candidates for one operator, on cold weights."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from .. import reference
from ..formats.random import bytes_of, some_columns
from ..operators.base import Arguments, Operator
from ..packaging.compiler import compile
from ..packaging.host import is_gpu
from ..runtime.arrays import as_array, moved, to_host
from ..runtime.communicators.local import only_rank
from ..schedules.settings import Schedule
from ..verification import placed
from .database import Key
from .measure import Call, Floor, rotation, seconds_of
from .ranks import TuningRanks

_COLUMNS = 112
_TAIL_ROWS = 3


@dataclass(frozen=True)
class TimingRequest:
    """Schedules to time in alternation on `m` rows, in `rounds` samples of `calls` calls. None is the default."""

    schedules: Sequence[Schedule | None]
    m: int
    rounds: int
    calls: int
    with_floor: bool = False


class Bench:
    """With several `ranks`, all make the same calls together."""

    def __init__(self, key: Key, ranks: TuningRanks | None = None) -> None:
        self._op, self._target, self._ranks = key.op, key.target, ranks or TuningRanks(only_rank())
        rng, self._on_gpu = np.random.default_rng(0), is_gpu(key.target)
        self._where = "cuda" if self._on_gpu else "cpu"
        self._ops = self._ranks.all_gather(key.op)
        self._weights_of_ranks = self._samples(lambda op: op.random_weights(np.random.default_rng(0)))
        self._weights = self._weights_of_ranks[self._ranks.rank]
        self._weight_bytes = bytes_of(self._weights)
        self._cold = rotation(placed(self._weights, self._where), self._weight_bytes)
        self._columns = some_columns(key.op.n, _COLUMNS, rng)
        self._checked: set[tuple[Schedule | None, int]] = set()
        self.kernel = lru_cache(64)(self._compile)
        self._rows, self._expected = lru_cache(16)(self._random_rows), lru_cache(16)(self._expect)

    def _compile(self, schedule: Schedule | None) -> Any:
        return compile(self._op, self._target, schedule=schedule)

    def _samples(self, sample_of: Callable[[Operator], Arguments]) -> list[Arguments]:
        """Every rank's, since their operators may differ, and this rank's result depends on them all."""
        made = {op: sample_of(op) for op in set(self._ops)}
        return self._op.in_agreement([made[op] for op in self._ops])

    def _random_rows(self, m: int) -> list[Arguments]:
        return self._samples(lambda op: op.random_rows(m, np.random.default_rng(m)))

    def _call(self, schedule: Schedule | None, m: int) -> Call:
        kernel, rows = self.kernel(schedule), placed(self._rows(m)[self._ranks.rank], self._where)
        return lambda: self._op.alone(kernel, rows | next(self._cold), self._ranks.comm)

    def _result(self, schedule: Schedule | None, m: int) -> np.ndarray:
        y = as_array("y", self._call(schedule, m)())
        result = to_host(y).copy()
        # The next result may get this memory, and must not pass by leaving it as it is.
        y.view(np.uint8)[...] = moved(np.full(1, 0xFF, np.uint8), y)
        return result

    def _expect(self, m: int) -> tuple[reference.Expected, np.ndarray]:
        """The reference on a sample of columns, and the default kernel's whole result."""
        arguments = [rows | weights for rows, weights in zip(self._rows(m), self._weights_of_ranks, strict=True)]
        return self._op.expected(arguments, self._ranks.rank, self._columns), self._result(None, m)

    def check(self, schedule: Schedule | None, m: int) -> None:
        """Compiles `schedule`, and raises AssertionError if it is wrong on `m` rows or on a few more."""
        for rows in (m, m + _TAIL_ROWS):
            if (schedule, rows) not in self._checked:
                (expected, default), y = self._expected(rows), self._result(schedule, rows)
                expected.check(y[:, self._columns])
                if self._on_gpu:  # the order of its sums differs, so the default is only another result within bounds
                    slack = 2 * expected.slack.max(initial=0) + (y.dtype == np.int8)
                    same = np.allclose(y.astype(np.float32), default.astype(np.float32), 2**-6, slack)
                else:
                    same = y.tobytes() == default.tobytes()
                if not same:
                    raise AssertionError(f"it differs from the default at m={rows}")
                self._checked.add((schedule, rows))

    @cached_property
    def _floor(self) -> Any:
        if not self._on_gpu:
            return Floor(self._op, self._target)
        from .gpu_timing import GpuFloor

        return GpuFloor(self._op, fp8_cores=self._target.endswith("a"))

    def _seconds(self, call: Call, count: int) -> float:
        if not self._on_gpu:
            return statistics.median(seconds_of(call) for _ in range(count))
        from .gpu_timing import seconds_on_gpu

        return seconds_on_gpu(call, count, captured=self._ranks.size == 1)

    def time_schedules(self, request: TimingRequest) -> np.ndarray:
        """The seconds of a call, by schedule and round. The floor's come last."""
        for schedule in request.schedules:
            self.check(schedule, request.m)
        calls = [self._call(schedule, request.m) for schedule in request.schedules]
        times = np.zeros((len(calls) + request.with_floor, request.rounds))
        for call in (calls[0], *(self._floor.probes.values() if request.with_floor else ())):
            call()  # it wakes the threads
        for sample in range(request.rounds):
            for number in range(len(calls))[:: -1 if sample % 2 else 1]:  # going first must favour none
                times[number, sample] = self._seconds(calls[number], request.calls)
            if request.with_floor:
                probed = {name: self._seconds(probe, 5) for name, probe in self._floor.probes.items()}
                rows = request.m * (self._ranks.size if self._op.gathered else 1)
                times[-1, sample] = self._floor.seconds(rows, self._weight_bytes, probed)
        return times
