"""The gradient of x beside the forward matmul on the same weight."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

import fractalmm as fm
from fractalmm.operators import WeightQuantGradient
from fractalmm.tuning.measure import race

WEIGHTS = {"int4, groups of 128": ("int4", 128), "int4, groups of 32": ("int4", 32), "int8": ("int8", 0)}
ROWS, K, N = (1, 16, 128, 1024), 2048, 5632


def run() -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(0)
    for (name, weight), m in product(WEIGHTS.items(), ROWS):
        backward = WeightQuantGradient(N, K, "bfloat16", *weight)
        calls = {}
        for label, op in (("forward", backward.forward), ("backward", backward)):
            kernel, given = fm.compile(op), op.random_arguments(m, rng)
            calls[label] = lambda op=op, kernel=kernel, given=given: op.alone(kernel, given)
            calls[label]()
        times = race(calls, 0.3, 7)
        yield {"case": name, "m": m, "ratio": (share := times["forward"] / times["backward"]), "of goal": 0.7 / share}
