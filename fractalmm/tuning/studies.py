"""One search each: for the tiling at a number of rows, or for how rows travel between ranks."""

import statistics
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from ..runtime.communicators.gathering import Gathering
from ..schedules.search import Search, changed_alike
from ..schedules.settings import Override, Schedule
from ..schedules.space import GatheringSpace, Space
from .database import Trial
from .timer import CandidateTimer, faster, ratio

FINALISTS = 4
FINALIST_ROUNDS = 6
DECIDING_ROUNDS = 12
_FIRST_ROUNDS, _MORE_ROUNDS = 2, 6
_PRUNING_RATIO = 1.08
"""A candidate that is this much slower than the default in its first rounds runs no more."""
_LOSS = 1.04
"""A trial's ratio is above this only rarely by noise alone."""
_REVIEW_EVERY = 10
_LESSONS = 4
_MANY_ROWS = 1024
"""A tiling that still wins here serves any number of rows."""


class Study(ABC):
    """Trials of the settings in `space`, on each of `m` rows, against the setting in the `baseline` schedule."""

    together = False
    """Whether candidates are timed across the ranks, or in each rank's worker."""

    def __init__(self, timer: CandidateTimer, baseline: Schedule, m: tuple[int, ...], space: Space) -> None:
        self._timer, self._baseline, self.m, self._space = timer, baseline, m, space
        self.default = self.setting_in(baseline)
        self.trials: list[Trial] = []
        self._last_review = 0

    @abstractmethod
    def setting_in(self, schedule: Schedule) -> Any:
        """The part of `schedule` that is studied."""

    @abstractmethod
    def schedule(self, setting: Any) -> Schedule | None:
        """One that is quick to compile, and runs as any with `setting` does. None is the default."""

    @abstractmethod
    def change(self, setting: Any) -> Override | Gathering:
        """What puts `setting` into a schedule."""

    def resume(self, trials: list[Trial], first: Iterable[Any]) -> None:
        """Goes on from `trials`, and tries the `first` settings before any other."""
        self.trials = trials
        self.search = Search(self._space, {t.setting: t.ratio for t in trials} | {self.default: 1.0}, first)

    def lessons_from(self, others: Iterable[Trial]) -> list[Any]:
        """Settings that differ from the default as the best trials of other operators did, on about as many rows."""
        ratios = defaultdict(list)
        for trial in others:
            if type(trial.setting) is type(self.default) and 1 / 2 <= trial.m[0] / self.m[0] <= 2:
                ratios[trial.default, trial.setting].append(trial.ratio)
        best = sorted((pair for pair in ratios if max(ratios[pair]) < 1), key=lambda pair: max(ratios[pair]))
        return list(dict.fromkeys(changed_alike(self._space, self.default, *pair) for pair in best))[:_LESSONS]

    def add(self, trial: Trial) -> None:
        self.trials.append(trial)
        self.search.tell(trial.setting, trial.ratio)

    @property
    def spent(self) -> float:
        return sum(trial.spent for trial in self.trials)

    def _ratios_by_setting(self) -> dict[Any, list[float]]:
        found = defaultdict(list)
        for trial in self.trials:
            found[trial.setting].append(trial.ratio)
        return found

    def finalists(self) -> list[Any]:
        """The best on average, of those that have never lost to the default."""
        means = {setting: statistics.fmean(r) for setting, r in self._ratios_by_setting().items() if max(r) < _LOSS}
        return sorted((setting for setting, mean in means.items() if mean < 1), key=means.__getitem__)[:FINALISTS]

    def due_for_retiming(self, incumbent: Schedule) -> list[Any]:
        """The settings to time again now. A gain may be noise, or last only while the machine is in some state."""
        if len(self.trials) - self._last_review < _REVIEW_EVERY:
            return []
        leaders = dict.fromkeys([self.setting_in(incumbent), *self.finalists()[:2]])
        settings = [setting for setting in leaders if setting != self.default]
        self._last_review = len(self.trials) + len(settings)
        return settings

    def retractions(self, incumbent: Schedule) -> list[Override | Gathering]:
        """What brings back the default, if the incumbent's setting has been seen to lose to it more than once."""
        losses = sum(ratio >= _LOSS for ratio in self._ratios_by_setting().get(self.setting_in(incumbent), []))
        return self._defaults_for(incumbent) if losses > 1 else []

    def _defaults_for(self, incumbent: Schedule) -> list[Override | Gathering]:
        return [self.change(self.default)]

    def _ratios(self, schedules: Sequence[Schedule | None], rounds: int, worker: int = 0) -> list[float]:
        """The time of each over the first's."""
        measured = [
            self._timer.time_schedules(schedules, m, rounds, worker=worker, together=self.together) for m in self.m
        ]
        return [statistics.geometric_mean(ratio(t[i], t[0]) for t in measured) for i in range(len(schedules))]

    def measure(self, setting: Any, worker: int) -> float:
        """Its time over the default's."""
        pair = None, self.schedule(setting)
        estimate = self._ratios(pair, _FIRST_ROUNDS, worker)[1]
        return estimate if estimate > _PRUNING_RATIO else self._ratios(pair, _MORE_ROUNDS, worker)[1]

    def best_finalist(self, incumbent: Schedule, finalists: list[Any]) -> Any:
        """The best setting, other than the incumbent's, or None. The trials' own times are biased by selection."""
        contenders = [one for one in dict.fromkeys([*finalists, self.default]) if one != self.setting_in(incumbent)]
        if len(contenders) < 2:
            return next(iter(contenders), None)
        ratios = self._ratios(list(map(self.schedule, contenders)), FINALIST_ROUNDS)
        return contenders[ratios.index(min(ratios))]

    def speedup(self, setting: Any, incumbent: Schedule) -> float | None:
        """Over `incumbent`, if a new timing shows one beyond the noise at some m, and a loss at none."""
        pair = self.schedule(self.setting_in(incumbent)), self.schedule(setting)
        measured = [self._timer.time_schedules(pair, m, DECIDING_ROUNDS, together=self.together) for m in self.m]
        if any(faster(ours, theirs) for theirs, ours in measured) and not any(faster(*times) for times in measured):
            return statistics.geometric_mean(ratio(*times) for times in measured)
        return None

    def widest(self, setting: Any, incumbent: Schedule, has_time: Callable[[int], bool]) -> Override | Gathering:
        """The change that takes `setting` wherever it wins."""
        return self.change(setting)


class TilingStudy(Study):
    def setting_in(self, schedule: Schedule) -> Any:
        return replace(schedule.tiling_for(self.m[0]), up_to=0)

    def schedule(self, setting: Any) -> Schedule | None:
        return None if setting == self.default else Schedule((setting,))

    def change(self, setting: Any) -> Override:
        return Override(self.m[0], replace(setting, up_to=self.m[0]))

    def _defaults_for(self, incumbent: Schedule) -> list[Override | Gathering]:
        (lost,) = (piece for piece in incumbent.pieces() if piece.tiling is incumbent.tiling_for(self.m[0]))
        return [*self._baseline.pieces(lost.first, lost.tiling.up_to)]

    def widest(self, setting: Any, incumbent: Schedule, has_time: Callable[[int], bool]) -> Override:
        def wins(rows: int) -> bool:
            there = TilingStudy(self._timer, self._baseline, (rows,), self._space)
            if there.setting_in(incumbent) == setting:
                return True
            if not has_time(rows):
                return False
            pair = there.schedule(there.setting_in(incumbent)), Schedule((setting,))
            theirs, ours = self._timer.time_schedules(pair, rows, DECIDING_ROUNDS)
            return faster(ours, theirs)

        (m,), steps = self.m, [2**power for power in range(1, 17)]
        first = [m, *takewhile(wins, (m // step for step in steps if step <= m))][-1]
        # One more row may need another task down the matrix, which is as bad as a tiling gets.
        above = dict.fromkeys([m + 1, *(m * step for step in steps if m * step < 2 * _MANY_ROWS)])
        last = [m, *takewhile(wins, above)][-1]
        return Override(first, replace(setting, up_to=0 if last >= _MANY_ROWS else last))


class GatheringStudy(Study):
    together = True

    def __init__(self, timer: CandidateTimer, baseline: Schedule, m: tuple[int, ...]) -> None:
        super().__init__(timer, baseline, m, GatheringSpace(m))

    def setting_in(self, schedule: Schedule) -> Gathering:
        return schedule.gathering

    def schedule(self, setting: Gathering) -> Schedule | None:
        return None if setting == self.default else replace(self._baseline, gathering=setting)

    def change(self, setting: Gathering) -> Gathering:
        return setting
