"""The outer routine of a quantiser on a CPU."""

from tvm import tirx

from ..ir.decode import Expr
from ..ir.quantizer import Quantization
from ..schedules.quantizer import for_cpu, schedule_quantizer
from .lower import lower
from .routines import Routine, Routines, pointer


def parameters_of(quantization: Quantization, *more: str) -> dict[str, Expr]:
    return {"rows": tirx.Var("rows", "int64")} | {n: pointer(n) for n in ("workspace", *quantization.arguments, *more)}


class QuantizerDriver:
    def __init__(self, quantization: Quantization) -> None:
        self.quantizer = for_cpu(quantization)
        self.stages = self.quantizer.functions

    def workspace_size(self, rows: Expr) -> Expr:
        return rows * self.quantizer.quantization.workspace_per_row

    def add_routines(self, routines: Routines) -> Routine:
        given = parameters_of(self.quantizer.quantization)
        arguments = {"extents": given["workspace"]} | given
        calls = [
            routines.add_lowered(name, lower(schedule_quantizer(self.quantizer, func)))(arguments)
            for name, func in self.quantizer.functions().items()
        ]
        return routines.add("quantizer", list(given.values()), tirx.stmt_seq(*calls))
