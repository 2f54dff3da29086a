"""The tuning of one operator: search, compare the best with the schedule in use, and measure the outcome."""

import math
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import CompileError, TuningWarning
from ..operators import Operator
from ..packaging.host import resolve_target
from ..schedules.cuda.space import GpuSpace
from ..schedules.settings import Schedule
from ..schedules.space import CpuSpace
from ..targets import Gpu
from .database import Choice, Database, Key, Trial
from .lookup import schedule_of
from .ranks import TuningRanks
from .report import Report, Timing, history_of
from .studies import DECIDING_ROUNDS, FINALIST_ROUNDS, FINALISTS, GatheringStudy, Study, TilingStudy
from .timer import SAMPLE_SECONDS, CandidateTimer, faster, ratio
from .workers import Failure, OutOfTime, Workers

_GRACE = 0.12
"""The share of the budget by which the last steps may overrun, rather than be lost."""
_MOST_RESERVED = 0.45
_FINAL_ROUNDS = 8
_MOST_FINAL_ROUNDS = 60
_LONGEST_ERROR = 300


class Run:
    def __init__(
        self,
        key: Key,
        sizes: list[int],
        database: Database,
        workers: Workers,
        ranks: TuningRanks,
        deadline: float,
        progress: Callable[[], None],
    ) -> None:
        self._key, self._sizes, self._database, self._ranks = key, sizes, database, ranks
        budget = ranks.broadcast(deadline - time.monotonic())
        self._budget, self._grace = budget, budget * _GRACE
        self._timer = timer = CandidateTimer(key, workers, ranks, deadline + self._grace, progress)
        self._together = ranks.size > 1 and key.op.is_collective()
        own = schedule_of([], key), schedule_of(database.choices(), key)
        self._baseline, self._incumbent = baseline, incumbent = ranks.broadcast(own)

        matmul, target = key.op.computation(), resolve_target(key.target)
        space: Any = GpuSpace if isinstance(target, Gpu) else CpuSpace
        self._studies: list[Study] = [
            TilingStudy(timer, baseline, (rows,), space(matmul, target, rows))
            for rows in dict.fromkeys(map(self._rows_at_once, sizes))
        ]
        self._studies += [GatheringStudy(timer, baseline, tuple(sizes))] if self._together else []
        here = [t for t in database.trials() if (replace(t.key, op=key.op), t.ranks) == (key, ranks.size)]
        alike = {op for op in {t.key.op for t in here} - {key.op} if _inner_loop(op) == _inner_loop(key.op)}
        earlier, others = [t for t in here if t.key == key], [t for t in here if t.key.op in alike]
        for study in self._studies:
            found = [t for t in earlier if t.m == study.m and type(t.setting) is type(study.default)]
            current = [trial for trial in found if trial.default == study.default]
            if stale := len(found) - len(current):
                message = f"skipped {stale} trials at m={study.m[0]}, which raced a default that has since changed."
                warnings.warn(message, TuningWarning, stacklevel=4)
            study.resume(ranks.broadcast(current), [study.setting_in(incumbent), *study.lessons_from(others)])
        self._resumed = sum(len(study.trials) for study in self._studies)

    def _rows_at_once(self, m: int) -> int:
        """Those that a loop nest is given when a rank has `m`."""
        return self._key.op.rows_at_once(self._baseline.gathering, m, self._ranks.size) if self._together else m

    def finish(self) -> Report:
        schedule, timings = self._incumbent, list[Timing]()
        with suppress(OutOfTime):
            try:
                self._timer.warm_up([(s.m, s.together) for s in self._studies])
            except Failure as error:
                raise CompileError(f"the default kernel of {self._key.op} failed: {error}") from error
            self._search()
            schedule, timings = self._verify_and_store(self._choose())
        trials = [trial for study in self._studies for trial in study.trials]
        errors = [trial.error for trial in trials if trial.error]
        history = {study.m[0]: history_of(study.trials) for study in self._studies if not study.together}
        op, target, hardware = self._key.op, self._key.target, self._key.hardware
        return Report(op, target, hardware, schedule, timings, history, len(trials), self._resumed, errors)

    def _time_left(self) -> float:
        return self._timer.time_left() - self._grace

    def _sampling_seconds(self, count: int, m: int, together: bool = False) -> float:
        """How long `count` timing samples take."""
        return count * max(1.3 * SAMPLE_SECONDS, self._timer.estimate(m, together))

    def _final_seconds(self, rounds: int = _FINAL_ROUNDS) -> float:
        return sum(self._sampling_seconds(3 * rounds + 6, m, self._together) for m in self._sizes)

    def _reserve(self) -> float:
        """The time for all that follows the search."""
        samples = FINALISTS * FINALIST_ROUNDS + 6 * DECIDING_ROUNDS
        choosing = sum(
            self._sampling_seconds(samples, m, s.together) for s in self._studies if s.finalists() for m in s.m
        )
        return min(choosing + self._timer.build_seconds + self._final_seconds(), _MOST_RESERVED * self._budget)

    def _search(self) -> None:
        open_studies = list(self._studies)
        while open_studies and self._time_left() > self._reserve():
            study = min(open_studies, key=lambda study: study.spent)
            for setting in study.due_for_retiming(self._incumbent):
                self._try(study, setting, 0, None, 0)
            start = time.monotonic()
            count = 1 if study.together else self._timer.worker_count
            asked = [study.search.ask() for _ in range(count)] if self._ranks.rank == 0 else []
            settings = [setting for setting in self._ranks.broadcast(asked) if setting is not None]
            if not settings:
                open_studies.remove(study)
                continue
            errors = [None] if study.together else self._timer.check(list(map(study.schedule, settings)), study.m[0])
            building = (time.monotonic() - start) / len(settings)
            for worker, (setting, error) in enumerate(zip(settings, errors, strict=True)):
                self._try(study, setting, worker, error, building)

    def _try(self, study: Study, setting: Any, worker: int, error: Exception | None, building: float) -> None:
        start, cost, message = time.monotonic(), math.inf, None
        try:
            if error:
                raise error
            cost = study.measure(setting, worker)
        except Failure as failure:
            message = str(failure)[:_LONGEST_ERROR]
        spent = self._ranks.broadcast(building + time.monotonic() - start)
        trial = Trial(self._key, study.m, self._ranks.size, setting, study.default, cost, message, spent)
        study.add(trial)
        if self._ranks.rank == 0:
            self._database.add_trial(trial)

    def _choose(self) -> list[Choice]:
        def has_time(m: int) -> bool:
            needed = (
                self._sampling_seconds(2 * DECIDING_ROUNDS + 8, m) + self._timer.build_seconds + self._final_seconds()
            )
            return self._time_left() + self._grace / 2 > needed

        choices = [Choice(self._key, c, 1.0) for study in self._studies for c in study.retractions(self._incumbent)]
        winners, schedule = [], self._incumbent.with_changes(choice.change for choice in choices)
        for study in self._studies:
            with suppress(Failure):
                setting = study.best_finalist(schedule, study.finalists())
                if setting is not None and (speedup := study.speedup(setting, schedule)):
                    winners.append((study, setting, speedup))
                    schedule = schedule.with_changes([study.change(setting)])
        for study, setting, speedup in winners:
            change = study.change(setting)
            with suppress(Failure):
                if study.setting_in(schedule) != setting:  # another winner has beaten it here too
                    continue
                change = study.widest(setting, schedule, has_time)
            choices.append(Choice(self._key, change, speedup))
            schedule = schedule.with_changes([change])
        return choices

    def _verify_and_store(self, choices: list[Choice]) -> tuple[Schedule, list[Timing]]:
        """Keeps `choices` if the whole kernel that they make is right, and nowhere slower than the default."""
        schedule = self._incumbent.with_changes(choice.change for choice in choices)
        pair = None, None if schedule == self._baseline else schedule
        measured: list[np.ndarray] = []
        for m in self._sizes:
            # Spare time makes the figures steadier.
            spare = self._time_left() - self._final_seconds() - self._timer.build_seconds * (not measured)
            rounds = _FINAL_ROUNDS + int(max(spare, 0) / self._final_seconds(1) * 3)
            try:
                measured.append(
                    self._timer.time_schedules(
                        pair, m, min(rounds, _MOST_FINAL_ROUNDS), together=self._together, with_floor=True
                    )
                )
            except Failure as error:
                raise CompileError(f"the tuned kernel of {self._key.op} failed, and was not kept: {error}") from error
        changed = [self._differs(schedule, m) for m in self._sizes]
        if choices and any(differs and faster(*times[:2]) for differs, times in zip(changed, measured, strict=True)):
            return self._verify_and_store([])
        # Ranks on other machines may have databases of their own.
        place = self._key, self._database.identity()
        if self._ranks.all_gather(place).index(place) == self._ranks.rank:
            self._database.add_choices(choices)
        return schedule, [
            _timing(*found, schedule != self._baseline) for found in zip(self._sizes, measured, strict=True)
        ]

    def _differs(self, schedule: Schedule, m: int) -> bool:
        def at_m(whole: Schedule) -> tuple[Any, int]:
            tiling = replace(whole.tiling_for(self._rows_at_once(m)), up_to=0)
            return tiling, self._key.op.rows_per_chunk(whole.gathering, m, self._ranks.size)

        return at_m(schedule) != at_m(self._baseline)


def _inner_loop(op: Operator) -> tuple[Any, ...]:
    """What decides the instructions of its register tile."""
    matmul = op.computation()
    return matmul.a, matmul.b.format, matmul.b.nz, matmul.b.transposed, matmul.rounding_block


def _timing(m: int, times: np.ndarray, changed: bool) -> Timing:
    default = float(np.median(times[0]))
    return Timing(m, default, default * ratio(times[1], times[0]) if changed else default, float(np.median(times[2])))
