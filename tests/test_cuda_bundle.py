"""The folder for machines with a GPU, run here under emulation."""

import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.gpu import pack

# Every process that it starts gets the emulated GPU, and cannot import the compiler.
SITE = """
import sys
sys.modules.update(tvm=None, tvm_ffi=None)
if any(word.startswith("on_device.") for word in sys.orig_argv):
    import emulation
    emulation.start()
"""


def test_a_dry_run(gpu, tmp_path):
    assert pack.pack(tmp_path / "bundle", small=True) < pack.MOST_BYTES
    (tmp_path / "sitecustomize.py").write_text(SITE)
    environment = {**os.environ, "PYTHONPATH": f"{tmp_path}:{Path(__file__).parent}"}
    parts = "modes", "streams", "ranks", "timings"
    done = subprocess.run(
        [sys.executable, tmp_path / "bundle", *parts], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [json.loads(line) for line in (tmp_path / "bundle" / "results.jsonl").read_text().splitlines()]
    assert {row["part"]: row["outcome"] for row in rows if "part" in row} == dict.fromkeys(parts, "passed")
    assert rows[0] == {"gpu": "Emulated GPU", "checked": 4, "wrong": {}}
    assert [row["collectives"] for row in rows if "rank" in row] == [4, 4]
    (timing,) = (row for row in rows if "us" in row)
    assert sum(name.startswith("GpuTiling") for name in timing["us"]) == 2 and "cuBLAS bfloat16" in timing["us"]


def test_every_timed_case_has_several_candidates():
    assert all(len(pack.candidates(op, m, 6)) >= 3 for op, rows in pack.TIMED.values() for m in rows)
