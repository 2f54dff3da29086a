"""Quantising, packing, converting and loading: their speed and memory at a usual size, and at ten times that."""

import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

import fractalmm as fm

K, N = 4096, 14336
_GOAL = 500e6
"""Bytes of bfloat16 weight a second."""


def _dense(n: int) -> np.ndarray:
    """As PyTorch stores it."""
    return np.tile(
        np.random.default_rng(0).standard_normal((N // 14, K), np.float32).astype("bfloat16"), (14 * n // N, 1)
    )


def _step(name: str, n: int, folder: Path) -> Callable[[], object]:
    """`load_weights` reads what `convert` has left in `folder`."""
    if name == "load_weights":
        return lambda: fm.load_weights(folder / "converted")
    dense = _dense(n)
    if name == "convert":
        safetensors.numpy.save_file({"layer.weight": dense}, folder / "dense")
        return lambda: fm.convert(folder / "dense", folder / "converted")
    if name == "pack":
        codes = fm.unpack(fm.quantize(dense.T, "int4").packed)
        return lambda: fm.pack(codes, "int4")
    return lambda: fm.quantize(dense.T, name.removeprefix("quantize to "))


def _resident(name: str) -> int:
    """Bytes, from a line of this process's status."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) << 10


def _measure(name: str, n: int, folder: Path) -> tuple[float, float]:
    """The bytes of dense weight a second, and the peak of memory over those bytes."""
    step, size = _step(name, n, folder), 2 * K * n
    Path("/proc/self/clear_refs").write_text("5")
    before, start = _resident("VmRSS"), time.perf_counter()
    step()
    return size / (time.perf_counter() - start), (_resident("VmHWM") - before) / size


def run() -> Iterator[dict[str, Any]]:
    names = (*(f"quantize to {dtype}" for dtype in ("int4", "int8", "mxfp4")), "pack", "convert", "load_weights")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh,
    ):
        for times in (1, 10):
            for name in names:
                rate, memory = fresh.submit(_measure, name, times * N, Path(folder)).result()
                yield {"step": name, "times": times, "MB/s": rate / 1e6, "memory": memory, "of goal": _GOAL / rate}
