"""What a minute of tuning finds, beside the default and a search ten times as long."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import fractalmm as fm
from fractalmm.operators import Operator
from fractalmm.packaging.cache import compiler_version
from fractalmm.schedules.settings import Schedule
from fractalmm.tuning import ROWS
from fractalmm.tuning.bench import Bench, TimingRequest
from fractalmm.tuning.lookup import key_here
from fractalmm.tuning.timer import SAMPLE_SECONDS, ratio

CASES: dict[str, tuple[Operator, str]] = {
    "int4, groups of 128": (fm.WeightQuantMatmul(3584, 4608, "bfloat16", "int4", 128), "cpu"),
    "int8, float16": (fm.WeightQuantMatmul(2560, 6912, "float16", "int8"), "cpu"),
    "mxfp4": (fm.WeightQuantMatmul(2880, 2880, "bfloat16", "mxfp4"), "cpu"),
    "int4 with offsets, float16": (fm.WeightQuantMatmul(3072, 3072, "float16", "int4", 32, offset=True), "cpu"),
    "int8, transposed": (fm.WeightQuantMatmul(1536, 8960, "bfloat16", "int8", transposed=True), "cpu"),
    "int4, small": (fm.WeightQuantMatmul(960, 2560, "bfloat16", "int4", 64), "cpu"),
    "int4 on AVX2": (fm.WeightQuantMatmul(896, 4864, "bfloat16", "int4", 128), "x86-64-v3"),
    "AllGather, plain": (fm.AllGatherMatmul(5120, 1280, "bfloat16"), "cpu"),
    "AllGather, per_block": (fm.AllGatherMatmul(7168, 2112, "float8_e4m3fn", mode="per_block"), "cpu"),
    "AllGather, per_token": (fm.AllGatherMatmul(1152, 4304, "int8", mode="per_token"), "cpu"),
}
"""The other benchmarks, on which the defaults were chosen, have none of these shapes."""
_LONGER = 10
_ROUNDS = 40


def over_default(
    op: Operator, target: str, schedules: Mapping[str, Schedule]
) -> Iterator[tuple[int, dict[str, float]]]:
    """At each m, the time of each schedule over the default's, from one race."""
    bench = Bench(key_here(op, target))
    for m in ROWS:
        seconds = np.median(bench.time_schedules(TimingRequest([None], m, 3, 1)))
        times = bench.time_schedules(
            TimingRequest([None, *schedules.values()], m, _ROUNDS, int(SAMPLE_SECONDS / seconds) + 1)
        )
        yield m, {name: ratio(own, times[0]) for name, own in zip(schedules, times[1:], strict=True)}


def _tuned(op: Operator, target: str, seconds: float, database: Path, after: Path | None = None) -> Schedule:
    """A search that was cut short is thrown away, so that each has had just its `seconds`."""
    if not database.exists():
        partial = database.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        if after:
            shutil.copytree(after, partial)
        fm.tune(op, target, ROWS, seconds, partial)
        partial.rename(database)
    return fm.compile(op, target, database).schedule


def run(folder: Path, seconds: float) -> Iterator[dict[str, Any]]:
    folder = folder / f"{compiler_version()[:12]}-{seconds:g}"
    for i, (name, (op, target)) in enumerate(CASES.items()):
        short = _tuned(op, target, seconds, folder / f"short-{i}")
        long = _tuned(op, target, (_LONGER - 1) * seconds, folder / f"long-{i}", after=folder / f"short-{i}")
        for m, found in over_default(op, target, {"short": short, "long": long}):
            yield {"case": name, "k": op.k, "n": op.n, "m": m, **found}
