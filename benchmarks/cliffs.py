"""What one more row, an odd k or n, and the other orientation cost for each operation."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import fractalmm as fm
from fractalmm.formats.random import bytes_of
from fractalmm.operators import Operator
from fractalmm.tuning.measure import Call, race, rotation

K, N = 3072, 1536
OPERATORS: dict[str, Operator] = {
    "int4, bfloat16": fm.WeightQuantMatmul(K, N, "bfloat16", "int4", 128),
    "int8, float16": fm.WeightQuantMatmul(K, N, "float16", "int8"),
    "mxfp4, bfloat16": fm.WeightQuantMatmul(K, N, "bfloat16", "mxfp4"),
    "AllGather, plain": fm.AllGatherMatmul(K, N, "bfloat16"),
    "AllGather, per_block": fm.AllGatherMatmul(K, N, "float8_e4m3fn", mode="per_block"),
    "AllGather, per_token": fm.AllGatherMatmul(K, N, "int8", mode="per_token"),
}
CHANGES: dict[str, dict[str, Any]] = {"odd k": {"k": K + 1}, "odd n": {"n": N + 1}, "transposed": {"transposed": True}}
ROWS = (1, 4, 16, 64, 512)
_BEFORE_ONE_MORE = (*range(1, 33), 48, 64, 120, 128, 256, 512)
_MOST = 1.15
_SECONDS = 0.1


class Contender:
    def __init__(self, op: Operator) -> None:
        self._op, self._kernel, self._rng = op, fm.compile(op), np.random.default_rng(0)
        weights = op.random_weights(self._rng)
        self._cold = rotation(weights, bytes_of(weights))

    def on(self, m: int, **given: Any) -> Call:
        rows, call = (
            self._op.random_rows(m, self._rng) | given,
            partial(self._op.alone, self._kernel),
        )
        return lambda: call(rows | next(self._cold))


def _row(name: str, change: str, m: int, ratio: float) -> dict[str, Any]:
    return {"case": name, "change": change, "m": m, "ratio": ratio, "of goal": ratio / _MOST}


def run() -> Iterator[dict[str, Any]]:
    for name, op in OPERATORS.items():
        usual = Contender(op)
        for m in _BEFORE_ONE_MORE:
            times = race({"usual": usual.on(m), "more": usual.on(m + 1)}, _SECONDS / 2)
            yield _row(name, "one more row", m, times["more"] / (m + 1) / (times["usual"] / m))
        for change, fields in CHANGES.items():
            other = replace(op, **fields)
            changed, operations = Contender(other), other.k * other.n / (K * N)
            for m in ROWS:
                times = race({"usual": usual.on(m), "changed": changed.on(m)}, _SECONDS)
                yield _row(name, change, m, times["changed"] / operations / times["usual"])
