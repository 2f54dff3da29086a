"""`grouped_matmul` beside a loop over its experts, and beside single matmuls of as many bytes and operations."""

import copy
from collections.abc import Iterator
from itertools import cycle, product
from typing import Any

import numpy as np

import fractalmm as fm
from fractalmm.tuning.measure import cold_copies, race, rotation

EXPERTS, CHOSEN, K, N = 128, 8, 2048, 768
TOKENS = (1, 4, 16, 64, 512)
_ROUTINGS, _SECONDS, _ROUNDS = 16, 1.0, 7


def _single(m: int, columns: int, activations: str | None) -> Any:
    op, rng = fm.WeightQuantMatmul(K, columns, group_size=128, activations=activations), np.random.default_rng(0)
    x, w = op.random_rows(m, rng)["x"], op.random_weights(rng)["w"]
    cold = rotation(w, w.nbytes)
    return lambda: fm.weight_quant_matmul(x, next(cold), activations=activations)


def _row(tokens: int, activations: str | None, layers: list[fm.StackedWeight]) -> dict[str, Any]:
    """Each call has the same counts in another order, so it reads as many experts, but not the same."""
    op, rng, m = fm.GroupedMatmul(K, N, group_size=128, experts=EXPERTS), np.random.default_rng(tokens), tokens * CHOSEN
    counts = np.bincount(np.ravel([rng.choice(EXPERTS, CHOSEN, False) for _ in range(tokens)]), minlength=EXPERTS)
    x, views = op.random_rows(m, rng)["x"], [list(layer) for layer in layers]  # type: ignore[call-overload]
    turns = cycle(list(product([rng.permutation(counts) for _ in range(_ROUTINGS)], range(len(layers)))))

    def grouped() -> Any:
        own, layer = next(turns)
        return fm.grouped_matmul(x, layers[layer], own, activations=activations)

    def loop() -> Any:
        (own, layer), y, first = next(turns), np.empty((m, N), x.dtype), 0
        for expert in np.flatnonzero(own):
            rows = slice(first, first := first + int(own[expert]))
            fm.weight_quant_matmul(x[rows], views[layer][expert], out=y[rows], activations=activations)

    calls = {"grouped": grouped, "loop": loop, "bytes": _single(1, N * int(np.count_nonzero(counts)), activations)}
    # The same operations, on a weight that is as wide as the experts of one token.
    calls["operations"] = _single(tokens, N * CHOSEN, activations)
    for call in calls.values():
        call()
    times = race(calls, _SECONDS, _ROUNDS)
    single = max(times["bytes"], times["operations"])
    ratios = {name: times[name] / single for name in ("grouped", "loop")}
    return {"activations": activations, "tokens": tokens, "ms": 1e3 * times["grouped"], **ratios}


def run() -> Iterator[dict[str, Any]]:
    w = fm.GroupedMatmul(K, N, group_size=128, experts=EXPERTS).random_weights(np.random.default_rng(0))["w"]
    layers = [copy.deepcopy(w) for _ in range(cold_copies(w.nbytes) + 1)]
    return (_row(tokens, activations, layers) for activations, tokens in product((None, "int8"), TOKENS))
