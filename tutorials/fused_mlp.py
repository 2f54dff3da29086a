"""Write a fused MLP's epilogues, look at their IR, tune them and export them.

python tutorials/fused_mlp.py [FOLDER] [SECONDS]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from tvm import te

import fractalmm as fm

out = Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp()).resolve()
seconds = float(sys.argv[2]) if len(sys.argv) > 2 else 60
rng, hidden, inner = np.random.default_rng(0), 256, 512
gate_up, down = (
    fm.quantize(rng.standard_normal(shape) / 16, "int4", group_size=64)
    for shape in ((hidden, 2 * inner), (inner, hidden))
)
x = rng.standard_normal((5, hidden)).astype(np.float32)


# 1. An epilogue gets a float32 total, before it is rounded or stored. With parts=2 it gets columns j and n + j.
@fm.epilogue(parts=2)
def swiglu(gate, up):
    return gate * te.sigmoid(gate) * up


@fm.epilogue
def scaled_residual(total, residual, gain):
    return residual + gain * total


between = fm.weight_quant_matmul(x, gate_up, epilogue=swiglu())
y = fm.weight_quant_matmul(between, down, epilogue=scaled_residual(x, 0.5))

gate, up = np.split(x @ gate_up.dequantize(), 2, axis=1)
assert np.allclose(y, x + 0.5 * (gate / (1 + np.exp(-gate)) * up) @ down.dequantize(), atol=1e-4)

# 2. An operator holds what its epilogue computes, as a formula. Arrays are its operands, and numbers are part of it.
first = fm.WeightQuantMatmul.like(x, gate_up, epilogue=swiglu())
second = fm.WeightQuantMatmul.like(between, down, epilogue=scaled_residual(x, 0.5))
print(first.epilogue, "and", second.epilogue, "of", second.operands)
print(*[line.strip()[:150] for line in fm.compile(second).source("te").splitlines() if "y[" in line][-1:])

# 3. It tunes and exports like any other. A package needs only the operands, and runs none of your functions.
print(report := fm.tune(first, m=5, seconds=seconds, database=out / "tuning"))
mlp = fm.load(fm.export({"gate_up": first, "down": second}, out / "mlp_kernels", [report.target], out / "tuning"))
assert np.array_equal(mlp.down(mlp.gate_up(x, gate_up), down, epilogue=[x]), y)
print(f"exported {out / 'mlp_kernels'}")
