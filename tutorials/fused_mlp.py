"""Write a fused MLP's epilogues, look at their IR, tune them and export them. Then let Relax find them.

python tutorials/fused_mlp.py [FOLDER] [SECONDS]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import tvm
from tvm import relax, te
from tvm.relax.frontend.torch import from_exported_program

import fractalmm as fm
from fractalmm.relax import QuantizeMatmuls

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


# 4. In a Relax module there is no epilogue to write. A pass finds them, here in the same MLP from PyTorch.
class Mlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (torch.nn.Linear(hidden, inner, bias=False) for _ in range(2))
        self.down = torch.nn.Linear(inner, hidden, bias=False)

    def forward(self, x):
        return x + 0.5 * self.down(torch.nn.functional.silu(self.gate(x)) * self.up(x))


model = Mlp()
for layer, dense in zip(model.children(), [*np.hsplit(gate_up.dequantize(), 2), down.dequantize()], strict=True):
    layer.weight.data = torch.from_numpy(dense.T.copy())
program = torch.export.export(model, (torch.from_numpy(x),), dynamic_shapes=({0: torch.export.Dim("m")},))

quantize = QuantizeMatmuls("int4", group_size=64, targets=[report.target], database=out / "tuning")
mod = quantize(from_exported_program(program))
print(quantize.report, *(line.strip()[:60] for line in mod.script().splitlines() if "call_dps" in line), sep="\n")
assert first in quantize.operators.values()  # so it takes the schedule that was tuned above

# 5. TVM makes one library of it, for any m. Loading that needs TVM's runtime, and nothing of fractalmm.
tvm.compile(mod, "llvm").export_library(out / "mlp.so")
main = relax.VirtualMachine(tvm.runtime.load_module(out / "mlp.so"), tvm.cpu())["main"]
rows = torch.randn(37, hidden)
(found,) = main(tvm.runtime.tensor(rows.numpy()))
error = np.abs(found.numpy() - model(rows).detach().numpy()).max()
print(f"exported {out / 'mlp.so'}, which is within {error:.0e} of PyTorch")
