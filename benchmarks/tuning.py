"""How much of the gap to the goal a minute of tuning closes, on the sweep's worst cases."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fractalmm as fm
from fractalmm.packaging.package import operator_from

_LEAST_MS = 0.1
"""In a shorter call, much of the time is outside the kernel."""
_SHARE = 0.5


def run(sweep: Path, count: int, seconds: float) -> Iterator[dict[str, Any]]:
    """They share a database, as the layers of one model would."""
    rows = [json.loads(line) for line in sweep.read_text().splitlines()]
    in_the_kernel = [row for row in rows if row["ranks"] == 1 and row["ms"]["fractalmm"] >= _LEAST_MS]
    missed = sorted((row for row in in_the_kernel if row["of goal"] > 1), key=lambda row: -row["of goal"])
    with tempfile.TemporaryDirectory() as database:
        for row in missed[:count]:
            fm.set_num_threads(row["threads"])
            report = fm.tune(operator_from(row), row["target"], row["m"] // row.get("busy", 1), seconds, database)
            (timing,), gap = report.timings, row["of goal"] - 1
            ratio, tiling = timing.tuned / timing.default, report.schedule.tiling_for(timing.m)
            found = {"trials": report.trials, "ratio": ratio, "closed": min((1 - ratio) * row["of goal"] / gap, 1)}
            yield row | found | {"tiling": str(tiling), "of goal": ratio * row["of goal"] / (1 + gap * (1 - _SHARE))}
