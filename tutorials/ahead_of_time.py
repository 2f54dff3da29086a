"""Compile on a build machine, and run where there is no compiler: from Python, and from C.

python tutorials/ahead_of_time.py [FOLDER]
"""

import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import fractalmm as fm

here = Path(__file__).parent
out = Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp()).resolve()

# 1. On the build machine, compile the operators that ops.toml lists. `fm.export` does the same from Python.
#    The package holds a variant for each x86-64 or Arm level, and --wheel writes one for pip beside it.
fractalmm = [sys.executable, "-m", "fractalmm"]
subprocess.run([*fractalmm, "compile", here / "ops.toml", "-o", out / "my_kernels", "--wheel"], check=True)
subprocess.run([*fractalmm, "inspect", out / "my_kernels"], check=True)

# 2. Quantise the weights there too. Here every one is 7, so that the answer is easy to see.
fm.save_weights(out / "weights.safetensors", {"up_proj": fm.quantize(np.full((576, 1536), 7.0), "int4", group_size=64)})

# 3. On the serving machine, `pip install` the wheel, or put the folder on the path. It needs NumPy, ml_dtypes and
#    apache-tvm-ffi. The weight file is plain safetensors, so any reader will do.
serve = """
import sys
import ml_dtypes, numpy as np, safetensors.numpy
import my_kernels

tensors = safetensors.numpy.load_file("weights.safetensors")
x, bias = np.ones((3, 576), ml_dtypes.bfloat16), np.full(1536, 64, ml_dtypes.bfloat16)
y = my_kernels.up_proj(x, tensors["up_proj.data"], tensors["up_proj.scale"], bias=bias)

assert (y == 7 * 576 + 64).all() and not {"tvm", "fractalmm"} & set(sys.modules)
print(f"Python: {int(y[0, 0])}, from the {my_kernels.targets['up_proj']} variant")
"""
subprocess.run([sys.executable, "-c", serve], cwd=out, check=True)

# 4. The same package is a C library. See example.c.
libraries = out / "my_kernels" / "lib" / platform.machine()
link = [f"-I{out}/my_kernels/include", f"-L{libraries}", "-lmy_kernels", f"-Wl,-rpath,{libraries}"]
subprocess.run(["gcc", here / "example.c", *link, "-o", out / "example"], check=True)
subprocess.run([out / "example"], check=True)
