"""The messages and bytes that the busiest rank sends in one call, counted on local ranks."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

import fractalmm as fm
from fractalmm.operators import Operator
from fractalmm.runtime.communicators.channel import channel_for

RANKS, ROWS = (2, 4, 16, 64), (1, 64, 512)
_WIDTH, _NARROW = 4096, 64
_CASES: dict[str, tuple[Operator, int]] = {
    "AllGather": (fm.AllGatherWeightQuantMatmul(_WIDTH, _NARROW), 2),
    "reduce-scatter": (fm.WeightQuantMatmulReduce(_NARROW, _WIDTH, scatter=True), 4),
    "all-reduce": (fm.WeightQuantMatmulReduce(_NARROW, _WIDTH), 6),
}
"""With the bytes that must travel for each element: a bfloat16, a float32 part, or both."""


def _sent(op: Operator, m: int, ranks: int) -> Any:
    kernel, given = fm.compile(op), op.random_arguments(m, np.random.default_rng(0))

    def rank(comm: Any) -> tuple[int, int]:
        op.on_rank(kernel, given, comm)
        return channel_for(comm).sent()

    return np.max(fm.run_local(ranks, rank), 0)


def run() -> Iterator[dict[str, Any]]:
    """m counts all the ranks' rows."""
    for (name, (op, size)), m, ranks in product(_CASES.items(), ROWS, RANKS):
        if m >= ranks or not op.gathered:
            messages, sent = _sent(op, m // ranks if op.gathered else m, ranks)
            # A row that cannot be shared must still leave every rank but its owner.
            least = size * m * _WIDTH * (1 if name == "reduce-scatter" and m < ranks else (ranks - 1) / ranks)
            yield {
                "case": name,
                "m": m,
                "ranks": ranks,
                "messages": int(messages),
                "bytes over the least": sent / least,
            }
