"""Checks and times the candidates for one operator, on cold weights."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from .. import reference, verification
from ..communicators.local import only_rank
from ..compiler import compile
from ..formats.packing import Packed
from ..measure import Call, Floor, rotation
from ..schedules.settings import Schedule
from ..signatures import WeightQuantMatmul
from .database import Key
from .team import Team

_EDGE_COLUMNS = 96
_SAMPLED_COLUMNS = 128
_TAIL_ROWS = 3


@dataclass(frozen=True)
class Race:
    """Schedules that take turns on `m` rows, for `rounds` turns of `calls` calls each. None is the default."""

    schedules: Sequence[Schedule | None]
    m: int
    rounds: int
    calls: int
    with_floor: bool = False


class Bench:
    """With a `team` of several ranks, all make the same calls together."""

    def __init__(self, key: Key, team: Team | None = None) -> None:
        self._op, self._target, self._team = key.op, key.target, team or Team(only_rank())
        rng, n = np.random.default_rng(0), key.op.n
        self._weights = verification.random_weights(key.op, rng)
        stored = (value.data if isinstance(value, Packed) else value for value in self._weights.values())
        self._weight_bytes = sum(value.nbytes for value in stored if value is not None)
        self._cold = rotation(self._weights, self._weight_bytes)
        self._columns = np.unique(np.r_[-_EDGE_COLUMNS:_EDGE_COLUMNS, rng.integers(0, n, _SAMPLED_COLUMNS)] % n)
        self._checked: set[tuple[Schedule | None, int]] = set()
        self._kernel = lru_cache(64)(self._compile)
        self._rows, self._expected = lru_cache(16)(self._random_rows), lru_cache(16)(self._expect)

    def _compile(self, schedule: Schedule | None) -> Any:
        return compile(self._op, self._target, schedule=schedule)

    def _random_rows(self, m: int) -> dict[str, Any]:
        return verification.random_rows(self._op, m, np.random.default_rng(m))

    def _run(self, kernel: Any, rows: dict[str, Any], weights: dict[str, Any]) -> np.ndarray:
        if isinstance(self._op, WeightQuantMatmul):
            return kernel(**rows, **weights)
        return kernel(**rows, **weights, comm=self._team.comm, gather_out=False)[0]

    def _expect(self, m: int) -> tuple[reference.Expected, np.ndarray]:
        """The reference on a sample of columns, and the default kernel's whole result."""
        arguments = self._rows(m) | self._weights
        if isinstance(self._op, WeightQuantMatmul):
            expected = reference.weight_quant_matmul(**arguments, columns=self._columns)
        else:
            expected = verification.expected_on_rank([arguments] * self._team.size, 0, self._op.out, self._columns)
        return expected, self._run(self._kernel(None), self._rows(m), self._weights)

    def check(self, schedule: Schedule | None, m: int) -> None:
        """Compiles `schedule`, and raises AssertionError if it is wrong on `m` rows or on a few more."""
        for rows in (m, m + _TAIL_ROWS):
            if (schedule, rows) not in self._checked:
                expected, default = self._expected(rows)
                y = self._run(self._kernel(schedule), self._rows(rows), self._weights)
                expected.check(y[:, self._columns])
                if y.tobytes() != default.tobytes():
                    raise AssertionError(f"its bits differ from the default's at m={rows}")
                y.view(np.uint8).fill(0xFF)  # the next result may get this memory, and must not pass by leaving it be
                self._checked.add((schedule, rows))

    @cached_property
    def _floor(self) -> Floor:
        return Floor(self._op, self._target)

    def race(self, race: Race) -> np.ndarray:
        """The seconds of a call, by schedule and round. The floor's come last."""
        for schedule in race.schedules:
            self.check(schedule, race.m)
        rows = self._rows(race.m)

        def call(kernel: Any) -> None:
            self._run(kernel, rows, next(self._cold))

        calls = [partial(call, self._kernel(schedule)) for schedule in race.schedules]
        times = np.zeros((len(calls) + race.with_floor, race.rounds))
        calls[0]()  # it wakes the threads
        for turn in range(race.rounds):
            for number in range(len(calls))[:: -1 if turn % 2 else 1]:  # going first must favour none
                times[number, turn] = _median_seconds(calls[number], race.calls)
            if race.with_floor:
                probed = {name: _median_seconds(probe, 5) for name, probe in self._floor.probes.items()}
                times[-1, turn] = self._floor.seconds(race.m * self._team.size, self._weight_bytes, probed)
        return times


def _median_seconds(call: Call, count: int) -> float:
    def timed() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return statistics.median(timed() for _ in range(count))
