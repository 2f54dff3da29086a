"""Times candidate schedules. Every rank gets the same outcome: the slowest rank's times, or any one's failure."""

import math
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..schedules.settings import Schedule
from .bench import Bench, TimingRequest
from .database import Key
from .ranks import TuningRanks
from .workers import Failure, OutOfTime, Worker, Workers

SAMPLE_SECONDS = 0.008
"""How long one schedule is timed before the next one is."""
_MOST_CALLS = 200
_STANDARD_ERRORS = 3.0
_LEAST_GAIN = 0.01
_WHOLE_OVER_CANDIDATE = 2
"""A whole kernel has several loop nests where a candidate has one, but it is built on all the cores."""
_FIRST_BUILD_SECONDS = 60
"""A build has hung after this long, until a candidate has shown what is usual."""


def ratio(times: np.ndarray, baseline: np.ndarray) -> float:
    """Of times that were taken in pairs."""
    return float(np.median(times / baseline))


def faster(times: np.ndarray, baseline: np.ndarray) -> bool:
    """Whether `times` beat those that they were paired with, beyond the noise."""
    # The extreme pairs are drawn in to their neighbours, since one interruption would otherwise hide any gain.
    logs = np.sort(np.log(times / baseline))
    logs = logs.clip(logs[1], logs[-2])
    error = logs.std(ddof=1) / math.sqrt(len(logs)) * (len(logs) - 1) / (len(logs) - 3)
    return bool(logs.mean() + _STANDARD_ERRORS * error < 0 and logs.mean() < -_LEAST_GAIN)


class CandidateTimer:
    """Times candidate schedules in alternation. Requests that would outlast `deadline` raise OutOfTime."""

    def __init__(
        self, key: Key, workers: Workers, ranks: TuningRanks, deadline: float, progress: Callable[[], None]
    ) -> None:
        self._key, self._workers, self._ranks, self._progress = key, workers, ranks, progress
        self.deadline, self.worker_count = deadline, len(workers.all)
        self.seconds: dict[tuple[int, bool], float] = {}
        """What a call takes by default, by m and by whether the ranks make it together."""
        self.build_seconds = 0.0
        """What a whole kernel should take to build, by the slowest candidate so far."""

    def time_left(self) -> float:
        self._progress()
        return self._ranks.broadcast(self.deadline - time.monotonic())

    @cached_property
    def _collective_bench(self) -> Bench:
        return Bench(self._key, self._ranks)

    def _request(self, worker: Worker, method: str, *arguments: Any, running: float = 0) -> Any:
        """Its result or its exception."""
        building = 3 + 4 * self.build_seconds if self.build_seconds else _FIRST_BUILD_SECONDS
        try:
            return worker.request(self._key, method, arguments, self.deadline, building + 20 * running)
        except (Failure, OutOfTime) as error:
            return error

    def _merged(self, outcome: Any) -> Any:
        self._progress()
        outcomes = self._ranks.all_gather(outcome)
        failure = next((found for found in outcomes if isinstance(found, Exception)), None)
        return failure or (None if outcome is None else np.max(outcomes, axis=0))

    def warm_up(self, sizes: Sequence[tuple[tuple[int, ...], bool]]) -> None:
        """Checks and times the default on these numbers of rows, alone or together."""
        self._workers.open(self._key, self.deadline)
        for rows, together in sizes:
            for m in rows:
                if not together:
                    self._all_check_default(m)
                self.seconds[m, together] = max(self.estimate(m, together), SAMPLE_SECONDS)  # so, one call a sample
                self.time_schedules([None], m, 3, together=together)

    def _all_check_default(self, m: int) -> None:
        for error in self._check([None] * self.worker_count, m, math.inf):
            if error:
                raise error

    def check(self, candidates: Sequence[Schedule | None], m: int) -> list[Exception | None]:
        """Builds a schedule in each worker at once, and checks it on `m` rows."""
        start, errors = time.monotonic(), self._check(candidates, m, 4 * self.estimate(m))
        seconds = self._ranks.broadcast(time.monotonic() - start)
        if any(candidates) and not any(errors):
            self.build_seconds = max(self.build_seconds, _WHOLE_OVER_CANDIDATE * seconds)
        return errors

    def _check(self, schedules: Sequence[Schedule | None], m: int, running: float) -> list[Exception | None]:
        def check(worker: Worker, schedule: Schedule | None) -> Any:
            return self._request(worker, "check", schedule, m, running=running)

        return [self._merged(outcome) for outcome in self._workers.each(check, schedules)]

    def estimate(self, m: int, together: bool = False) -> float:
        """The seconds of a call, from the nearest m that has been timed."""
        known = [(abs(math.log(rows / m)), rows) for rows, kind in self.seconds if kind == together]
        return self.seconds[min(known)[1], together] * (m + 8) / (min(known)[1] + 8) if known else SAMPLE_SECONDS

    def time_schedules(
        self,
        schedules: Sequence[Schedule | None],
        m: int,
        rounds: int,
        *,
        worker: int = 0,
        together: bool = False,
        with_floor: bool = False,
    ) -> np.ndarray:
        """The seconds of a call, by schedule and round. Schedules that are timed `together` run in this process."""
        estimate = self.estimate(m, together)
        request = TimingRequest(
            schedules, m, rounds, min(math.ceil(SAMPLE_SECONDS / estimate), _MOST_CALLS), with_floor
        )
        running = len(schedules) * (rounds * request.calls + 4) * estimate
        if together and running > self.time_left():
            raise OutOfTime
        if together:
            outcome = self._merged(self._collective_bench.time_schedules(request))
        else:
            outcome = self._merged(self._request(self._workers.all[worker], "time_schedules", request, running=running))
        if isinstance(outcome, Exception):
            raise outcome
        if schedules[0] is None:
            self.seconds[m, together] = float(np.median(outcome[0]))
        return outcome
