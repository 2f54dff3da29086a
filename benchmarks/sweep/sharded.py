"""A collective on a quantised weight, beside each weight-only peer with MPI's own collective."""

from functools import partial
from typing import Any

import numpy as np

import fractalmm as fm
from fractalmm.tuning.measure import Call, Floor

from ..all_gather import race_together, together
from ..goal import verdict
from ..weight_quant import Field


def _transfer(world: Any, op: Any, x: np.ndarray) -> Call:
    """Into buffers that are made once. The peer is let off converting its result to float32, and rounding the sum."""
    if op.gathered:
        return partial(world.Allgather, x.view(np.uint8), np.empty(world.size * x.nbytes, np.uint8))
    part, counts = (
        np.ones((len(x), op.n), np.float32),
        [rows.size * op.n for rows in np.array_split(x[:, 0], world.size)],
    )
    if op.scatter:
        return partial(world.Reduce_scatter, part, np.empty(counts[world.rank], np.float32), counts)
    return partial(world.Allreduce, part, np.empty_like(part))


def _both(transfer: Call, multiply: Call) -> object:
    transfer()
    return multiply()


def race(world: Any, op: fm.WeightQuantMatmul, arguments: dict[str, Any], ours: Call) -> dict[str, Any]:
    x, w, floor = arguments["x"], arguments["w"], Floor(op)
    rows = np.tile(x, (world.size if op.gathered else 1, 1))
    (theirs, rivals), transfer = Field(w, op.x).bound(op, rows), _transfer(world, op, x)
    shared = set.intersection(*map(set, world.allgather(rivals)))
    peers: dict[str, Call] = {name: partial(_both, transfer, theirs[name]) for name in sorted(shared)}
    together(world, ours, 0.1)
    times = race_together(world, {"fractalmm": ours, **floor.probes}, peers)
    least, best = floor.seconds(len(rows), w.nbytes, times), min(times[name] for name in peers)
    milliseconds = {name: 1e3 * times[name] for name in ("fractalmm", *peers)} | {"floor": 1e3 * least}
    return {"ms": milliseconds, **verdict(times["fractalmm"], best, least)}
