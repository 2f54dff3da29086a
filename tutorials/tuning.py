"""Tune an operator, stop, go on, and export with what was found.

python tutorials/tuning.py [FOLDER] [SECONDS]
"""

import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import fractalmm as fm

out = Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp()).resolve()
seconds = float(sys.argv[2]) if len(sys.argv) > 2 else 60
database, op = out / "tuning", fm.WeightQuantMatmul(k=576, n=1536, x="float16", weight="int4", group_size=64)

# 1. Start a long run from the command line, and stop it as Ctrl-C would. Each trial is on disk as soon as it ends.
out.mkdir(parents=True, exist_ok=True)
(out / "ops.toml").write_text('[up_proj]\nk = 576\nn = 1536\nx = "float16"\nweight = "int4"\ngroup_size = 64\n')
command = [sys.executable, "-m", "fractalmm", "tune", "ops.toml", "-m", "1,16", "--seconds", "300"]
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would have its children ignore it
with subprocess.Popen(command, cwd=out) as first_run:
    try:
        trials = database / "trials.jsonl"
        while first_run.poll() is None and not (trials.exists() and trials.read_text().count("\n") >= 4):
            time.sleep(0.2)
    finally:
        first_run.send_signal(signal.SIGINT)

# 2. Go on, this time from Python. At the end, a winner must beat the default again before it is chosen.
report = fm.tune(op, m=[1, 16], seconds=seconds, database=database)
print(report)
report.plot(out / "report.png")

# 3. Commit the folder, and name it wherever kernels are built. Tuning never changes a result's bits on a CPU.
w = fm.quantize(np.random.default_rng(0).standard_normal((576, 1536)), "int4", group_size=64, scale_dtype="float16")
x = np.ones((5, 576), np.float16)
assert np.array_equal(fm.weight_quant_matmul(x, w, database=database), fm.weight_quant_matmul(x, w))

package = fm.load(fm.export({"up_proj": op}, out / "tuned_kernels", [report.target], database))
assert np.array_equal(package.up_proj(x, w), fm.weight_quant_matmul(x, w))
print(f"exported {out / 'tuned_kernels'} for {package.targets['up_proj']}")
