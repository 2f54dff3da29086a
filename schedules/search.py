"""The search of a `Space`: single steps from the best setting so far, and Optuna's tree-structured Parzen estimator."""

import math
import random
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import optuna

from .space import Point, Space

_RANDOM_TRIALS = 2
_MOST_REPEATS = 40
"""After this many proposals in a row that were all tried before, there is taken to be nothing left."""
_STEPS_PER_LEAP = 2
"""A default is near its best, and a minute has few trials. A change to several settings at once nearly always loses."""
_WORST = 2.0
"""The cost of a failure. Slower trials are cut to it too: how slow they were says nothing about the fast ones."""


def _nearest(space: Space, point: Point) -> dict[str, int]:
    """Its place on each axis."""
    return {
        name: min(enumerate(values), key=lambda item: abs(item[1] - point[name]))[0]
        for name, values in space.axes.items()
    }


def changed_alike(space: Space, setting: Any, before: Any, after: Any) -> Any:
    """`setting`, with the changes that took another operator's from `before` to `after`."""
    old, new = space.point(before), space.point(after)
    point = {**space.point(setting), **{name: new[name] for name in space.axes if new[name] != old[name]}}
    return space.setting({name: space.axes[name][place] for name, place in _nearest(space, point).items()})


class Search:
    """Proposes settings that have not been tried. A cost is a time over the default's, or infinity for a failure."""

    def __init__(self, space: Space, costs: Mapping[Any, float], first: Iterable[Any] = ()) -> None:
        self._space, self._first, self._known = space, list(first), set(costs)
        self._costs = defaultdict[Any, list[float]](list)
        self._axes: dict[str, Any] = {
            name: optuna.distributions.IntDistribution(0, len(values) - 1) for name, values in space.axes.items()
        }
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS))
        self._at_random = optuna.create_study(sampler=optuna.samplers.RandomSampler())
        optuna.logging.set_verbosity(verbosity)
        for setting, cost in costs.items():
            self.tell(setting, cost)

    def ask(self) -> Any:
        """A new setting, or None if there is none."""
        setting = next((each for each in self._proposals() if each not in self._known), None)
        if setting is not None:
            self._known.add(setting)
        return setting

    def _proposals(self) -> Iterator[Any]:
        yield from self._first
        if len(self._known) % (_STEPS_PER_LEAP + 1) and self._costs:
            yield from self._neighbours(min(self._costs, key=lambda setting: statistics.fmean(self._costs[setting])))
        for attempt in range(_MOST_REPEATS):
            # The estimator may have settled on points that are all known.
            yield self._sample(self._study if attempt < _MOST_REPEATS // 4 else self._at_random)

    def _neighbours(self, setting: Any) -> list[Any]:
        """Those that are one step away along one axis, in random order."""
        point, found = self._space.point(setting), []
        for name, values in self._space.axes.items():
            below, above = [v for v in values if v < point[name]], [v for v in values if v > point[name]]
            found += [self._space.setting({**point, name: value}) for value in (*below[-1:], *above[:1])]
        random.shuffle(found)
        itself = self._space.setting(point)
        return [each for each in found if each != itself]

    def _sample(self, study: optuna.Study) -> Any:
        trial = study.ask(self._axes)
        study.tell(trial, state=optuna.trial.TrialState.FAIL)  # `tell` adds the setting that the point stands for
        return self._space.setting({name: values[trial.params[name]] for name, values in self._space.axes.items()})

    def tell(self, setting: Any, cost: float) -> None:
        self._costs[setting].append(cost)
        nearest, value = _nearest(self._space, self._space.point(setting)), math.log(min(cost, _WORST))
        self._study.add_trial(optuna.trial.create_trial(params=nearest, distributions=self._axes, value=value))
