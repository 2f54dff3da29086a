"""The folder for machines with a GPU, run here under emulation."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu import pack

# Every process that it starts gets the emulated GPU, and cannot import the compiler.
SITE = """
import sys
sys.modules.update(tvm=None, tvm_ffi=None)
if any(word.startswith(("on_device.", "--multiprocessing")) for word in sys.orig_argv):
    import emulation
    emulation.start()
"""


@pytest.mark.thorough
def test_a_dry_run(gpu, tmp_path):
    bundle = tmp_path / "bundle"
    assert pack.pack(bundle, small=True) < pack.MOST_BYTES
    (tmp_path / "sitecustomize.py").write_text(SITE)
    environment = {**os.environ, "PYTHONPATH": f"{tmp_path}:{Path(__file__).parent}"}

    def run(*parts):
        done = subprocess.run([sys.executable, bundle, *parts], env=environment, capture_output=True, text=True)
        return done, [json.loads(line) for line in (bundle / "results.jsonl").read_text().splitlines()]

    done, rows = run(
        "modes=sm_80/int4",
        "extremes=sm_90a/per_token",
        "c=sm_80/per*",
        "streams=sm_90a/*",
        "ranks",
        "timings",
        "tilings",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert [row["outcome"] for row in rows if "part" in row] == ["passed"] * 7
    assert [row["collectives"] for row in rows if "rank" in row] == [4, 4]
    timing, tilings = (row for row in rows if "us" in row)
    assert {"fractalmm", "cuBLAS bfloat16"} <= timing["us"].keys() == timing["eager"].keys()
    assert [name[:9] for name in tilings["us"]] == ["GpuTiling"] * 2

    # Not the first package, through which every case asks the driver about the GPU.
    for library in (bundle / "checked/sm_80/int4/lib").rglob("*.so"):
        library.unlink()
    done, rows = run("streams")
    assert done.returncode == 1 and sorted(row["outcome"][:6] for row in rows) == ["FAILED", "passed"]


def test_every_varied_case_has_several_candidates():
    cases = [case.split("/") for case in pack.VARIED]
    assert cases and all(len(pack.candidates(pack.TIMED[name][0], int(m), 4)) >= 3 for name, m in cases)
