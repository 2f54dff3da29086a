"""The tuner's optimiser beside MetaSchedule's: the same space, the same trials, and no knowledge of the default."""

import logging
import math
import time
from collections.abc import Iterator
from typing import Any

from fractalmm.packaging.host import this_machine
from fractalmm.schedules.search import Search
from fractalmm.schedules.space import CpuSpace, Space
from fractalmm.targets import resolve
from fractalmm.tuning.lookup import key_here, schedule_of
from fractalmm.tuning.ranks import TuningRanks
from fractalmm.tuning.studies import TilingStudy
from fractalmm.tuning.timer import CandidateTimer
from fractalmm.tuning.workers import Workers

from .tuning import CASES

SEARCHES = (("mxfp4", 1), ("int4, small", 16), ("AllGather, per_token", 16), ("int4, small", 512))
SECONDS = (10, 20)
_BATCH = 8


class MetaSchedule:
    """Its evolutionary search and XGBoost model. Our passes run after its schedules end, so it would see no difference
    between most settings: it is given them directly, as a trace's decisions and as the model's features."""

    def __init__(self, space: Space) -> None:
        import numpy as np
        import tvm
        from tvm import te
        from tvm.ir.utils import derived_object
        from tvm.s_tir import meta_schedule as ms

        def decide(sch: Any) -> None:
            for name, values in space.axes.items():
                choice = sch.sample_categorical(list(range(len(values))), [1 / len(values)] * len(values))
                sch.annotate(sch.get_sblock("y"), name, choice)

        def decisions(candidate: Any) -> list[int]:
            annotations = candidate.sch.get(candidate.sch.get_sblock("y")).annotations
            return [int(annotations[name]) for name in space.axes]

        @derived_object
        class Features(ms.feature_extractor.PyFeatureExtractor):
            def extract_from(self, context: Any, candidates: Any) -> list[Any]:
                return [tvm.runtime.tensor(np.array([decisions(each)], np.float32)) for each in candidates]

        logging.disable(logging.INFO)
        x = te.placeholder((1,), name="x")
        self._ms, self._space, self._decisions = ms, space, decisions
        self._model = ms.cost_model.XGBModel(extractor=Features(), num_warmup_samples=_BATCH, num_tuning_cores=1)
        self._context = ms.TuneContext(
            te.create_prim_func([x, te.compute((1,), lambda i: x[i], name="y")]),
            target=tvm.target.Target({"kind": "llvm", "num-cores": 1}),
            space_generator=ms.space_generator.ScheduleFn(decide, sch_rules=[], postprocs=[], mutator_probs={}),
            search_strategy=ms.search_strategy.EvolutionarySearch(population_size=256, genetic_num_iters=1),
            num_threads=1,
        )
        spaces = self._context.generate_design_space()
        self._context.pre_tuning(10**6, _BATCH, spaces, ms.database.MemoryDatabase(), self._model)
        self._waiting: list[Any] = []
        self._asked: list[Any] = []
        self._results: list[Any] = []

    def ask(self) -> Any:
        if not self._waiting:
            if self._asked:
                self._model.update(self._context, self._asked, self._results)
                self._context.notify_runner_results(self._asked, self._results)
            self._waiting, self._asked, self._results = list(self._context.generate_measure_candidates()), [], []
        self._asked.append(self._waiting.pop(0))
        axes = zip(self._space.axes.items(), self._decisions(self._asked[-1]), strict=True)
        return self._space.setting({name: values[number] for (name, values), number in axes})

    def tell(self, setting: Any, cost: float) -> None:
        self._results.append(self._ms.runner.RunnerResult([cost], None))


def run() -> Iterator[dict[str, Any]]:
    with Workers(alone=False, on_gpu=False) as workers:
        for case, m in SEARCHES:
            op, target = CASES[case]
            key, space = key_here(op, target), CpuSpace(op.computation(), resolve(target, this_machine().features), m)
            timer = CandidateTimer(key, workers, TuningRanks(None), math.inf, lambda: None)
            timer.warm_up([((m,), False)])
            study = TilingStudy(timer, schedule_of([], key), (m,), space)
            for name, make in (("Optuna", lambda space: Search(space, {})), ("MetaSchedule", MetaSchedule)):
                before = time.monotonic()
                search, start, trials = make(space), time.monotonic(), []
                while time.monotonic() - start < SECONDS[-1] and (setting := search.ask()):
                    search.tell(setting, cost := study.measure(setting, 0))
                    trials.append((time.monotonic() - start, cost))
                best = {str(limit): min(cost for end, cost in trials if end <= limit) for limit in SECONDS}
                yield {"case": case, "m": m, "optimiser": name, "start": start - before, "trials": len(trials), **best}
