"""The weight-quantised matmul through its public call, beside its peers and the machine's floor."""

import statistics
import time
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np

import fractalmm as fm
from fractalmm.arrays import as_numpy
from fractalmm.measure import Call, Floor, cold_copies, median_seconds, rotation

from .goal import distance
from .weight_quant_peers import peers_for, use_threads

WEIGHTS = ("int4", "int8", "mxfp4")
X_TYPES = ("bfloat16", "float16")
SHAPES = ((4096, 4096), (4096, 14336), (14336, 4096), (576, 1536))
ROWS = (1, 2, 4, 8, 16, 64, 512, 2048)

_CHECKED_ROWS = 16
_ROUNDS = 5
_TURN_SECONDS = 0.03
_LONG_SECONDS = 0.15
_HOPELESS = 2.5
"""A peer this much slower than the best exact one in the first round runs no more rounds."""


def _out_of_the_running(seconds: float, best: float) -> bool:
    """Whether to spare a peer the larger m, at which it would take minutes."""
    return seconds > _LONG_SECONDS and seconds > 20 * best


def _wait_for_quiet() -> None:
    """Each library's threads spin for a while after a call, which would slow the next library."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.004)
        if time.process_time() - before < 0.001:
            return


def _race(ours: Mapping[str, Call], peers: Mapping[str, Call], exact: list[str]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in (*ours, *peers)}
    for turn in range(_ROUNDS):
        for group in (ours, *({name: call} for name, call in peers.items())):
            _wait_for_quiet()
            for name, call in group.items():
                if turn and min(times[name]) < _LONG_SECONDS:
                    call()  # it wakes the threads, and faults in memory that the last library had the allocator return
                times[name].append(median_seconds(call, _TURN_SECONDS))
        best = min(min(times[name]) for name in exact)
        peers = {name: call for name, call in peers.items() if min(times[name]) < _HOPELESS * best}
        if turn == 2 and best > _LONG_SECONDS:
            break
    return {name: statistics.median(found) for name, found in times.items()}


def _warm_and_check(name: str, call: Call, expected: np.ndarray, copies: int) -> None:
    """Lets every copy build its kernel for this shape, where that is quick, and sees that the answer is ours."""
    deadline = time.perf_counter() + 0.5
    found = as_numpy(name, call())[:_CHECKED_ROWS].astype(np.float32)
    if not np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected):
        raise AssertionError(f"{name} computes something else")
    for _ in range(copies):
        if time.perf_counter() < deadline:
            call()


def run(weights: Any, x_types: Any, shapes: Any, rows: Any) -> Iterator[dict[str, Any]]:
    use_threads(fm.get_num_threads())
    rng = np.random.default_rng(0)
    for weight, x_type, (k, n) in product(weights, x_types, shapes):
        dense = rng.standard_normal((k, n), np.float32) / np.float32(k**0.5)
        w = fm.quantize(dense, weight, scale_dtype=None if weight == "mxfp4" else x_type)
        cold, peers = rotation(w, w.nbytes), peers_for(w, x_type)
        rounded = w.dequantize()
        for m in rows:
            x = rng.standard_normal((m, k), np.float32).astype(x_type)
            floor, expected = Floor(fm.WeightQuantMatmul.like(x, w)), x[:_CHECKED_ROWS].astype(np.float32) @ rounded
            ours = {"fractalmm": lambda x=x, cold=cold: fm.weight_quant_matmul(x, next(cold))}
            theirs = {peer.name: peer.bind(x) for peer in peers}
            for name, call in (ours | theirs).items():
                _warm_and_check(name, call, expected, cold_copies(w.nbytes))
            exact = [peer.name for peer in peers if peer.exact]
            times = _race(ours | floor.probes, theirs, exact)
            least, best = floor.seconds(m, w.nbytes, times), min(times[name] for name in exact)
            peers = [peer for peer in peers if not _out_of_the_running(times[peer.name], best)]
            yield {
                "weight": weight,
                "x": x_type,
                "k": k,
                "n": n,
                "m": m,
                "ms": {name: 1e3 * times[name] for name in (*ours, *theirs)} | {"floor": 1e3 * least},
                "GB/s": floor.bandwidth(times) / 1e9,
                "Gop/s": floor.peak(times) / 1e9,
                "speedup": best / times["fractalmm"],
                "of floor": least / times["fractalmm"],
                "of goal": distance(times["fractalmm"], best, least),
            }
