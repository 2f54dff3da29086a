"""`quantize_x1` on cold activations, beside its NumPy version and the memory's bandwidth."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

import fractalmm as fm
from fractalmm.formats.lines import scaled_codes
from fractalmm.formats.table import FORMATS, FP4, FP8
from fractalmm.operators.quantizer import blocks_of
from fractalmm.tuning.measure import Floor, race, rotation

CASES = (
    *(("per_token", dtype) for dtype in ("int8", "int4")),
    *((mode, FP8[0]) for mode in ("per_tensor", "per_block", "mx")),
    ("mx", FP4),
    ("per_block", "hifloat8"),
)
SHAPES = ((1, 4096), (200, 3000), (2048, 7168))
_SECONDS = 0.3


def _row(mode: str, dtype: str, m: int, k: int) -> dict[str, Any]:
    op, floor = fm.QuantizeX1(k, "bfloat16", dtype, mode), Floor(fm.WeightQuantMatmul(k, k))
    x = op.random_rows(m, np.random.default_rng(0))["x"]
    op.expected([{"x": x}]).check(op.alone(lambda x: fm.quantize_x1(x, dtype, mode), {"x": x}))
    cold = rotation(x, x.nbytes)
    calls = {
        "fractalmm": lambda: fm.quantize_x1(next(cold), dtype, mode),
        "NumPy": lambda: scaled_codes(next(cold), FORMATS[dtype], blocks_of(mode, k)),
        "read": floor.probes["read"],
    }
    times, moved = race(calls, _SECONDS), sum(tensor.bytes_for(m) for tensor in op.tensors.values())
    ours, share = times["fractalmm"], moved / floor.bandwidth(times) / times["fractalmm"]
    return {
        "case": f"{mode}, {dtype}",
        "m": m,
        "k": k,
        "us": 1e6 * ours,
        "speedup": times["NumPy"] / ours,
        "share": share,
    }


def run() -> Iterator[dict[str, Any]]:
    return (_row(*case, *shape) for case, shape in product(CASES, SHAPES))
