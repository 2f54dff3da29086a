"""Each case beside its peers, or beside other tilings, in one run, on cold weights."""

import copy
import statistics
from collections.abc import Callable
from functools import cache, lru_cache, partial
from itertools import cycle
from typing import Any

import numpy as np
import torch

from fractalmm import verification
from fractalmm.formats.random import bytes_of, some_columns
from fractalmm.operators import Operator, QuantizeX1
from fractalmm.packaging.package import Package, operator_from
from fractalmm.runtime.arrays import as_array, to_host
from fractalmm.tuning.gpu_timing import floor_seconds, seconds_on_gpu

from .checks import this_gpu
from .peers import peers_for
from .run import FOLDER, contents

Call = Callable[[], Any]
_COLD_BYTES = 250 << 20
_MOST_COPIES = 32
_ROUNDS = 5
_load = lru_cache(8)(Package)


@lru_cache(1)
def _weights(op: Operator) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """On the host, and enough copies on the GPU that none stays in its cache."""
    weights = op.random_weights(np.random.default_rng(0))
    if getattr(op, "offset", None):  # as in checkpoints, and from fm.quantize
        np.round(weights["w"].offset, out=weights["w"].offset)
    there, copies = verification.placed(weights, "cuda"), _COLD_BYTES // bytes_of(weights) + 2
    return weights, [copy.deepcopy(there) for _ in range(min(copies, _MOST_COPIES))]


@cache
def _ceilings() -> tuple[float, float]:
    """Bytes a second in a large copy, read and written, and operations a second in a large cuBLAS product."""
    side = contents()["probe_side"]
    square, (source, target) = (
        torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_()
        for shape in ((side, side), (2, 8, side, side))
    )
    copying, multiplying = (
        min(seconds_on_gpu(call, 4, captured=False) for _ in range(_ROUNDS))
        for call in (lambda: target.copy_(source), lambda: square @ square)
    )
    return 2 * source.nbytes / copying, 2 * side**3 / multiplying


def _in_turn(calls: list[Call]) -> Call:
    for call in calls:  # whatever loads, checks or tunes itself does so now
        call()
    turns = cycle(calls)
    return lambda: next(turns)()


def _ours(op: Operator, m: int, path: str) -> Call:
    """The package's kernel, once it has been checked at this size."""
    rng, (weights, copies), function = np.random.default_rng(0), _weights(op), _load(FOLDER / path).run
    rows, columns = op.random_rows(m, rng), some_columns(op.n, 8, rng)
    there = verification.placed(rows, "cuda")
    call = _in_turn([partial(op.alone, function, there | each) for each in copies])
    op.expected([rows | weights], 0, columns).check(to_host(as_array("y", call()))[:, columns])
    return call


def _microseconds(calls: dict[str, Call], m: int, captured: bool = True) -> dict[str, float]:
    count = _MOST_COPIES if m <= 512 else 4
    turns = [{name: seconds_on_gpu(call, count, captured) for name, call in calls.items()} for _ in range(_ROUNDS)]
    return {name: round(1e6 * statistics.median(turn[name] for turn in turns), 1) for name in calls}


def _skipped() -> dict[str, Any] | None:
    return None if this_gpu().runs("cuda:sm_90a") else {"outcome": f"skipped: {this_gpu().name} is not sm_90"}


def _described(case: str) -> tuple[str, Operator, int]:
    name, m = case.split("/")
    return name, operator_from(contents()["timed"][name]), int(m)


def timings(case: str) -> dict[str, Any]:
    """The default schedule, as users get it."""
    if skipped := _skipped():
        return skipped
    name, op, m = _described(case)
    if isinstance(op, QuantizeX1):
        found = _quantizer_timings(op, m, _load(FOLDER / "timed" / name).run)
    else:
        found = _matmul_timings(name, op, m)
    return {**op.record(), "m": m, "gpu": this_gpu().name, "ceilings": _ceilings(), **found}


def _matmul_timings(name: str, op: Operator, m: int) -> dict[str, Any]:
    calls, absent, (weights, copies) = {"fractalmm": _ours(op, m, f"timed/{name}")}, {}, _weights(op)
    for peer_name, peer in peers_for(name).items():
        try:
            calls[peer_name] = _in_turn([peer(op, m) for _ in copies])
        except Exception as error:  # a peer may be missing, or refuse the shape
            absent[peer_name] = f"{type(error).__name__}: {error}"[:200]
    floor = floor_seconds(op, m, bytes_of(weights), *_ceilings(), fp8_cores=True)
    times = {"us": _microseconds(calls, m), "eager": _microseconds(calls, m, captured=False)}
    return {"floor": round(1e6 * floor, 1), **times, "absent": absent}


def _quantizer_timings(op: QuantizeX1, m: int, function: Callable[..., Any]) -> dict[str, Any]:
    """Its rows are cold, unless they are so few that 32 copies fit in the cache."""
    x, moved = torch.randn(m, op.k, device="cuda").to(torch.bfloat16), sum(t.bytes_for(m) for t in op.tensors.values())
    copies = [x.clone() for _ in range(min(_COLD_BYTES // x.nbytes + 2, _MOST_COPIES))]
    calls = {"fractalmm": _in_turn([partial(function, each) for each in copies])}
    times = {"us": _microseconds(calls, m), "eager": _microseconds(calls, m, captured=False)}
    return {"floor": round(1e6 * moved / _ceilings()[0], 1), **times}


def tilings(case: str) -> dict[str, Any]:
    if skipped := _skipped():
        return skipped
    (_, op, m), names = _described(case), contents()["tilings"][case]
    return {"us": _microseconds({name: _ours(op, m, f"tilings/{case}/{i}") for i, name in enumerate(names)}, m)}
