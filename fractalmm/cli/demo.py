"""Quantises a layer, compiles it, checks it against the reference, and times it beside dense NumPy."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import reference
from ..checkpoints.source import Checkpoint
from ..errors import ArgumentError
from ..formats.quantize import quantize
from ..operators import WeightQuantMatmul
from ..packaging.compiler import compile
from ..tuning.measure import median_seconds, rotation

ROWS = (1, 16, 256)
_CHECKED_ROWS = 23
_SECONDS = 0.2


def _layers(source: str | None) -> Iterator[tuple[str, np.ndarray]]:
    if source is None:
        yield "built-in", np.random.default_rng(0).standard_normal((4096, 4096), np.float32) / 64
        return
    checkpoint = Checkpoint(source)
    first_of_shape = {checkpoint.shape(name): name for name in reversed(checkpoint.dense_matrices())}
    if not first_of_shape:
        raise ArgumentError(f"{source} holds no float32, float16 or bfloat16 matrix. Pass an unquantised checkpoint.")
    yield from ((name, checkpoint[name]) for name in sorted(first_of_shape.values()))


def run(source: str | None, weight: str, x_type: str) -> Iterator[dict[str, Any]]:
    """A row for each layer and number of rows. It raises if a kernel disagrees with the reference."""
    rng = np.random.default_rng(1)
    for name, stored in _layers(source):
        dense = stored.T.astype(np.float32)
        w = quantize(dense, weight)
        x = rng.standard_normal((max(ROWS), w.shape[0]), np.float32).astype(x_type)
        start = time.perf_counter()
        kernel = compile(WeightQuantMatmul.like(x, w))
        compile_seconds = time.perf_counter() - start
        expected = reference.weight_quant_matmul(x[:_CHECKED_ROWS], w)
        for m in ROWS:
            expected.rows(slice(m)).check(kernel(x[:m], w)[:_CHECKED_ROWS])
        cold, cold_dense, x_dense = rotation(w, w.nbytes), rotation(dense, dense.nbytes), x.astype(np.float32)
        # One library after the other, with a pause: each one's threads spin for a while after its last call.
        time.sleep(_SECONDS)
        ours = [median_seconds(lambda: kernel(x[:m], next(cold)), _SECONDS) for m in ROWS]  # noqa: B023
        theirs = [median_seconds(lambda: x_dense[:m] @ next(cold_dense), _SECONDS) for m in ROWS]  # noqa: B023
        for m, seconds, dense_seconds in zip(ROWS, ours, theirs, strict=True):
            yield {
                "layer": name,
                "k": w.shape[0],
                "n": w.shape[1],
                "target": kernel.target,
                "compile_seconds": compile_seconds,
                "m": m,
                "seconds": seconds,
                "numpy_seconds": dense_seconds,
            }
