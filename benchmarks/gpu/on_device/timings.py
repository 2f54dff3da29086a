"""Each case's candidates beside its peers, in one run, on cold weights."""

import copy
import json
import statistics
from collections.abc import Callable
from functools import cache
from itertools import cycle
from typing import Any

import numpy as np

from fractalmm import samples, verification
from fractalmm.gpu_timing import floor_seconds, seconds_on_gpu
from fractalmm.runtime.cuda.driver import device
from fractalmm.runtime.package import load, operator_from
from fractalmm.signatures import Operator

from .peers import peers_for
from .run import FOLDER, record

BANDWIDTH, PEAK = 3.0e12, 798e12
"""What an H100 sustains, in bytes and in 16-bit operations a second."""
_COLD_BYTES = 200 << 20
_MOST_COPIES = 24
_ROUNDS = 5


@cache
def _cold_weights(op: Operator) -> tuple[list[dict[str, Any]], int]:
    weights = verification.placed(samples.random_weights(op, np.random.default_rng(0)), "cuda")
    size = samples.bytes_of(weights)
    return [copy.deepcopy(weights) for _ in range(min(_COLD_BYTES // size + 2, _MOST_COPIES))], size


def _in_turn(calls: list[Callable[[], Any]]) -> Callable[[], Any]:
    for call in calls:  # whatever loads, checks or tunes itself does so now
        call()
    turns = cycle(calls)
    return lambda: next(turns)()


def time_case(case: dict[str, Any]) -> dict[str, Any]:
    op, m = operator_from(case), case["m"]
    (copies, size), rows = _cold_weights(op), samples.random_rows(op, m, np.random.default_rng(0))
    rows, calls, absent = verification.placed(rows, "cuda"), {}, {}

    def ours(path: str) -> list[Callable[[], Any]]:
        function = load(FOLDER / path).run
        return [lambda weights=weights: verification.call_alone(function, rows | weights) for weights in copies]  # type: ignore[misc]

    makers = {tiling: lambda path=path: ours(path) for path, tiling in case["candidates"].items()}
    peers = {name: lambda peer=peer: [peer(op, m) for _ in copies] for name, peer in peers_for(case["name"]).items()}
    for name, make in (makers | peers).items():
        try:
            calls[name] = _in_turn(make())
        except Exception as error:  # a peer may be missing, or refuse the shape
            absent[name] = f"{type(error).__name__}: {error}"[:200]
    turns = [{name: seconds_on_gpu(call, len(copies)) for name, call in calls.items()} for _ in range(_ROUNDS)]
    times = {name: 1e6 * statistics.median(turn[name] for turn in turns) for name in calls}
    floor = 1e6 * floor_seconds(op, m, size, BANDWIDTH, PEAK, fp8_cores=True)
    failed = {name: why for name, why in absent.items() if name in makers}
    return {
        "case": case["name"],
        "k": op.k,
        "n": op.n,
        "m": m,
        "us": times,
        "floor": floor,
        "absent": absent,
        "failed": bool(failed),
    }


if __name__ == "__main__":
    cases = json.loads((FOLDER / "timed.json").read_text())
    if not device(0).runs("cuda:sm_90a"):
        record({"timings": f"skipped: they are for sm_90, and this is {device(0).name}"})
        cases = []
    failures = 0
    for case in cases:
        record(row := time_case(case))
        failures += row["failed"]
    raise SystemExit(failures)
