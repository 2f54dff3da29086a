"""A library from the Relax pass, beside TVM's own schedules for the same dequantise and matmul."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import cycle
from typing import Any

import numpy as np

import fractalmm as fm
from fractalmm.relax import QuantizeMatmuls
from fractalmm.tuning.measure import Call, cold_copies, median_seconds, seconds_of

# isort: split
import tvm
from tvm import relax

from . import relax_peers as peers
from .goal import check_peer
from .turns import race_apart, warm

ROWS = (1, 16, 128)
_GROUP = 128
_TRIAL_SECONDS = 0.03
_HOPELESS = 3
"""A candidate whose first call is this much slower than the best so far gets no more."""


def libraries(dense: np.ndarray, copies: int, bias: np.ndarray | None = None, **options: Any) -> Iterator[Any]:
    """`main` of one library with m symbolic, from the pass with these `options`. Each load copies its weight."""
    x = relax.Var("x", relax.TensorType((tvm.tirx.Var("m", "int64"), len(dense)), dense.dtype.name))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        y = relax.op.matmul(x, relax.const(tvm.runtime.tensor(dense)))
        builder.emit_func_output(y if bias is None else relax.op.add(y, relax.const(tvm.runtime.tensor(bias))))
    with builder.function("forget", []):
        builder.emit_func_output(relax.Tuple([]))
    mod = QuantizeMatmuls(**options)(builder.get())
    with tempfile.TemporaryDirectory() as folder:
        tvm.compile(mod, "llvm").export_library(path := f"{folder}/matmul.so")
        machines = (relax.VirtualMachine(tvm.runtime.load_module(path), tvm.cpu()) for _ in range(copies))
        return cycle([partial(_called, machine["main"], machine["forget"]) for machine in machines])


def _called(main: Any, forget: Any, x: Any) -> Any:
    """A virtual machine keeps its last result. Each copy would then write to new memory, which no peer does."""
    y = main(x)
    forget()
    return y


class _Contest:
    """Finds the fastest of some candidates, on cold weights."""

    def __init__(self, w: fm.QuantizedWeight) -> None:
        self._w, self._cold = w, cache(self._copies)

    def _copies(self, width: int) -> Iterator[list[Any]]:
        arrays = peers.in_panels(self._w, width)
        return cycle([list(map(tvm.runtime.tensor, arrays)) for _ in range(cold_copies(self._w.nbytes))])

    def _bound(self, candidate: peers.Candidate, x: Any) -> tuple[Call, Any]:
        function, width = tvm.compile(candidate.schedule.mod, peers.host()).jit()["main"], candidate.width
        y = tvm.runtime.empty((x.shape[0], self._w.shape[1] // width, *(width,) * (width > 1)), "float32")
        cold = self._cold(width)
        return lambda: function(x, *next(cold), y), y

    def best(self, candidates: Iterable[peers.Candidate], x: Any, expected: np.ndarray) -> tuple[Call | None, int]:
        """With the number that were tried."""
        best, least, trials = None, np.inf, 0
        for candidate in candidates:
            call, y = self._bound(candidate, x)
            first, trials = seconds_of(call), trials + 1
            check_peer("TVM's schedule", y.numpy().reshape(expected.shape), expected)
            if first < _HOPELESS * least + _TRIAL_SECONDS and (seconds := median_seconds(call, _TRIAL_SECONDS)) < least:
                best, least = call, seconds
        return best, trials


def _on_the_next(functions: Iterator[Any], x: Any) -> Any:
    return next(functions)(x)


def run(k: int, n: int, rows: Iterable[int], seconds: float) -> Iterator[dict[str, Any]]:
    os.environ["TVM_NUM_THREADS"] = str(fm.get_num_threads())  # by default it takes only half of the cores
    rng = np.random.default_rng(0)
    dense = rng.standard_normal((k, n), np.float32) / np.float32(k**0.5)
    w = fm.quantize(dense, "int4", _GROUP)
    cold = libraries(dense, cold_copies(w.nbytes), dtype="int4", group_size=_GROUP)
    contest, rounded = _Contest(w), w.dequantize()
    for m in rows:
        x = tvm.runtime.tensor(rng.standard_normal((m, k), np.float32))
        ours, expected = partial(_on_the_next, cold, x), x.numpy() @ rounded
        check_peer("fractalmm", ours().numpy(), expected)
        found = {
            "dlight": contest.best(peers.from_dlight(m, w), x, expected),
            "MetaSchedule": contest.best(peers.from_meta_schedule(m, w, seconds), x, expected),
            "hand-scheduled": contest.best(peers.by_hand(m, w), x, expected),
        }
        theirs = {name: call for name, (call, _) in found.items() if call}
        automatic = [name for name in theirs if name != "hand-scheduled"]
        warm(ours, cold_copies(w.nbytes))
        times = race_apart({"fractalmm": ours}, theirs, automatic)
        over_automatic = min(times[name] for name in automatic) / times["fractalmm"]
        yield {
            "k": k,
            "n": n,
            "m": m,
            "ms": {name: 1e3 * each for name, each in times.items()},
            "trials": found["MetaSchedule"][1],
            "over automatic": over_automatic,
            "speedup": min(times[name] for name in theirs) / times["fractalmm"],
            "of goal": 2 / over_automatic,
        }
