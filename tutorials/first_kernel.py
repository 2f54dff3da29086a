"""A first kernel: quantise a weight, multiply by it, and look at what the compiler made.

python tutorials/first_kernel.py
"""

import ml_dtypes
import numpy as np

import fractalmm as fm
from fractalmm import reference

rng = np.random.default_rng(0)

# A weight is (k, n): inputs by outputs. A PyTorch layer stores the transpose, so you would pass `layer.weight.T`.
dense = rng.standard_normal((1024, 768), np.float32) / 32
w = fm.quantize(dense, "int4", group_size=128)
print(f"{dense.nbytes} bytes became {w.nbytes}: {w.packed}, and scales of shape {w.scale.shape}")

# The first call with a new signature compiles a kernel, in about a second, and keeps it in your cache folder.
x = rng.standard_normal((5, 1024)).astype(ml_dtypes.bfloat16)
y = fm.weight_quant_matmul(x, w)

# Quantising changed the weight. The kernel adds only a float32 sum's rounding to that, and `check` raises if not.
reference.weight_quant_matmul(x, w).check(y)
exact = x.astype(np.float32) @ dense
print(f"int4 moved the result by {np.linalg.norm(y - exact) / np.linalg.norm(exact):.0%}")

# The same in two steps. The number of rows is not part of an operator: one kernel serves them all.
op = fm.WeightQuantMatmul(k=1024, n=768, x="bfloat16", weight="int4", group_size=128)
assert op == fm.WeightQuantMatmul.like(x, w)
kernel = fm.compile(op, target="cpu")

# A row's result has the same bits alone as in a batch, though different loops compute it.
batch = np.concatenate([x] * 100)
assert np.array_equal(kernel(batch, w)[:1], kernel(x[:1], w))

print(f"compiled for {kernel.target}, with a loop nest for each range of rows:")
for tiling in kernel.schedule.tilings:
    print("  ", tiling)
for stage in ("te", "tir", "llvm", "asm"):
    print(f"kernel.source({stage!r}) has {len(kernel.source(stage).splitlines())} lines")
