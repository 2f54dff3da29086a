"""What unusual activations cost beside ordinary ones, and FP8 weights beside int8."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

import fractalmm as fm
from fractalmm.formats.table import FP8
from fractalmm.tuning.measure import race

from .cliffs import OPERATORS, ROWS, Contender

_TINY = {"silu(-75)": -2e-31, "a subnormal": 1e-40}
_SECONDS = 0.5


def _activations(m: int, k: int, dtype: str) -> dict[str, np.ndarray]:
    x = np.random.default_rng(0).standard_normal((m, k), np.float32)
    found = {"usual": x} | {f"one column is {name}": np.where(np.arange(k) == 7, v, x) for name, v in _TINY.items()}
    return {name: each.astype(dtype) for name, each in (found | {"every row is NaN": x * np.nan}).items()}


def run() -> Iterator[dict[str, Any]]:
    op = OPERATORS["int4, bfloat16"]
    assert isinstance(op, fm.WeightQuantMatmul)
    int4 = Contender(op)
    by_weight = {name: Contender(replace(op, weight=name, group_size=0)) for name in ("int8", *FP8)}
    for m in ROWS:
        times = race({name: int4.on(m, x=x) for name, x in _activations(m, op.k, op.x).items()}, _SECONDS)
        yield from (_row(name, m, times[name] / times["usual"], 1.2) for name in list(times)[1:])
        times = race({name: each.on(m) for name, each in by_weight.items()}, _SECONDS)
        yield from (_row(name, m, times[name] / times["int8"], 1) for name in FP8)


def _row(case: str, m: int, ratio: float, goal: float) -> dict[str, Any]:
    return {"case": case, "m": m, "ratio": ratio, "of goal": ratio / goal}
