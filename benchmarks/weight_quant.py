"""The weight-quantised matmul through its public call, beside its peers and the machine's floor."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

import fractalmm as fm
from fractalmm.tuning.measure import Call, Floor, cold_copies, median_seconds, rotation

from .goal import check_peer, verdict
from .turns import LONG_SECONDS, race_apart, warm
from .weight_quant_peers import Peer, peers_for, use_threads

WEIGHTS = ("int4", "int8", "mxfp4")
SHAPES = ((4096, 4096), (4096, 14336), (14336, 4096), (576, 1536))
ROWS = (1, 4, 16, 64, 512)

_CHECKED_ROWS = 16
_SCREENED_ROWS = 64


def _in_the_running(peers: list[Peer], x: np.ndarray, n: int) -> list[Peer]:
    """Without those that would take seconds on x, having been five times as slow as the best on its first rows."""
    if len(x) < 4 * _SCREENED_ROWS or x.size * n < 10**9:
        return peers
    calls = [peer.bind(x[:_SCREENED_ROWS]) for peer in peers]
    times = [min(median_seconds(call, 0) for _ in range(2)) * len(x) / _SCREENED_ROWS for call in calls]
    best = min(seconds for peer, seconds in zip(peers, times, strict=True) if peer.exact)
    return [peer for peer, seconds in zip(peers, times, strict=True) if seconds < max(5 * best, LONG_SECONDS)]


class Field:
    """The peers for one weight, ready for any x."""

    def __init__(self, w: fm.QuantizedWeight, x_type: str) -> None:
        self._bytes, self._plain = w.nbytes, fm.QuantizedWeight(w.packed, w.scale, None, w.group_size)
        self._peers, self._dense = peers_for(self._plain, x_type), self._plain.dequantize()

    def bound(self, op: fm.WeightQuantMatmul, x: np.ndarray) -> tuple[dict[str, Call], list[str]]:
        """Each peer's call on x, checked and warm, and the names of those that are as exact as `op`."""
        peers, expected = _in_the_running(self._peers, x, op.n), x[:_CHECKED_ROWS].astype(np.float32) @ self._dense
        theirs = {peer.name: peer.bind(x) for peer in peers}
        for name, call in theirs.items():
            check_peer(name, call(), expected)
            warm(call, cold_copies(self._bytes))
        return theirs, [peer.name for peer in peers if peer.exact or op.activations]

    def race(
        self, op: fm.WeightQuantMatmul, x: np.ndarray, ours: Call, matmuls: int = 1, **others: Call
    ) -> dict[str, Any]:
        """`ours` does as much as that many `matmuls` of x, and is timed for one. `others` are no peers."""
        floor, (theirs, rivals) = Floor(op), self.bound(op, x)
        for call in (ours, *others.values()):
            warm(call, cold_copies(self._bytes))
        times = race_apart({"fractalmm": ours} | others | floor.probes, theirs, rivals)
        times["fractalmm"] /= matmuls
        least, best = floor.seconds(len(x), self._bytes, times), min(times[name] for name in rivals)
        return {
            "ms": {name: 1e3 * times[name] for name in ("fractalmm", *others, *theirs)} | {"floor": 1e3 * least},
            "GB/s": floor.bandwidth(times) / 1e9,
            "Gop/s": floor.peak(times) / 1e9,
            **verdict(times["fractalmm"], best, least),
        }


def _on_the_next(x: np.ndarray, cold: Iterator[fm.QuantizedWeight], activations: str | None) -> Any:
    return fm.weight_quant_matmul(x, next(cold), activations=activations)


def run(weights: Any, x_types: Any, shapes: Any, rows: Any, activations: str | None = None) -> Iterator[dict[str, Any]]:
    use_threads(fm.get_num_threads())
    rng = np.random.default_rng(0)
    for weight, x_type, (k, n) in product(weights, x_types, shapes):
        dense = rng.standard_normal((k, n), np.float32) / np.float32(k**0.5)
        w = fm.quantize(dense, weight, scale_dtype=None if weight == "mxfp4" else x_type)
        cold, field = rotation(w, w.nbytes), Field(w, x_type)
        for m in rows:
            x = rng.standard_normal((m, k), np.float32).astype(x_type)
            ours = partial(_on_the_next, x, cold, activations)
            others = {"exact": partial(_on_the_next, x, cold, None)} if activations else {}
            found = field.race(fm.WeightQuantMatmul.like(x, w, activations=activations), x, ours, 1, **others)
            yield {"weight": weight, "x": x_type, "k": k, "n": n, "m": m} | found
