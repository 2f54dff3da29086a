"""The GPU schedule of the quantisers. A block of x has a block of threads, or one thread if it is small."""

from dataclasses import dataclass, field

from tvm import tirx

from ...formats.table import E8M0, FP8, cdiv, round_up
from ...ir.decode import Expr
from ...ir.quantizer import Quantization, Quantizer
from ...ir.tensors import PrimFunc
from ...targets.cuda import Gpu
from ...targets.cuda.instructions import WARP, fused
from ...targets.declaration import Buffer
from ..scheduled import Var
from ..stages import Stages
from .nests import Elementwise

RUN = 16
_MOST_LANES = 256


@dataclass
class QuantizerNest(Elementwise):
    """`items` has the one loop over blocks of x."""

    lanes: list[Var] = field(default_factory=list)
    """Loops whose iteration is the thread's number within the block."""
    reductions: list[tuple[Var, Buffer, Buffer]] = field(default_factory=list)
    """Loops over all the lanes, each with the values that it compares, and their greatest."""
    nearest: Buffer = None
    """A thread's run of rounded elements, where they are a stage."""


class GpuQuantizer(Quantizer):
    """It gives the same bits in fewer instructions."""

    def __init__(self, q: Quantization, gpu: Gpu) -> None:
        runs = max(q.height, 1) * cdiv(q.width, RUN)
        super().__init__(q, 1 if q.height and runs <= 2 else min(round_up(runs, WARP), _MOST_LANES), RUN)
        self._converts = gpu.converts_fp8 and q.out.name in FP8

    def _quotient(self, x: Expr, step: Expr) -> Expr:
        """A block shares one reciprocal. One correction by the exact remainder then rounds as division does.

        Brisebarre, Muller and Raina (2004) prove that, where nothing underflows.
        """
        if self.quantization.scale.name == E8M0:
            return x * (1 / step)
        gain = tirx.Select(step < 2.0**-32, 2.0**96, 1.0)
        x, step = x * gain, step * gain
        reciprocal = 1 / step
        rough = x * reciprocal
        return fused(fused(rough, step, x * -1), reciprocal * -1, rough)  # with these signs, -0 stays -0

    def _code(self, quotient: Expr) -> Expr:
        if not self._converts:
            return super()._code(quotient)
        return tirx.call_pure_extern("uint8", f"fmm_narrow_{self.quantization.out.name}", quotient)


def schedule_quantizer(quantizer: Quantizer, func: PrimFunc) -> QuantizerNest:
    q, stages, nest = quantizer.quantization, Stages(func), QuantizerNest(None)
    sch, blocks, var, rounds = stages.sch, stages.blocks, stages.var, "step" in stages.blocks
    arrays, across = {str(param.name): param for param in func.params}, quantizer.lanes_across
    outputs, down = [name for name in ("y", "scale", "extents") if name in blocks], quantizer.lanes // across

    def tile(name: str) -> Var:
        codes, (i, j) = rounds and name == "y", sch.get_loops(blocks[name])
        along = [cdiv(q.width, across * RUN), across, RUN // q.out.per_unit] if codes else [1, 1, 1]
        row, line, lane_row = sch.split(i, [None, quantizer.height // down, down] if codes else [None, 1, 1])
        block, part, lane_column, unit = sch.split(j, [q.blocks, *along])
        sch.reorder(row, block, lane_row, lane_column, line, part, unit)
        return block

    block = stages.merge([tile(name) for name in outputs])
    if rounds:
        lane_row, lane_column, _, part, unit = sch.get_loops(blocks["y"])[2:]
        reading = unit
        if "nearest" in blocks:
            (reading,), nest.nearest = stages.place("nearest", part, 1), stages.buffer(blocks["nearest"])
        nest.lanes.append(var(sch.fuse(lane_row, lane_column)))
        nest.runs += [(var(reading), arrays["x"]), (var(unit), arrays["y"])]
    for name in ("step", "found"):
        if name in blocks:
            stages.place(name, block, 1)
    searches = [name for name in blocks if f"lane_{name}" in blocks]
    for name in searches:
        (lanes,), own = stages.place(name, block, 1), blocks[f"lane_{name}"]
        lane, *inner = stages.place(f"lane_{name}", block, len(sch.get_loops(own)) - 2)
        nest.lanes.append(var(lane))
        nest.runs += [(var(inner[-1]), arrays["x"])] if "x" in arrays else []
        nest.reductions.append((var(lanes), stages.buffer(own), stages.buffer(blocks[name])))
    nest.items.append(var(sch.fuse(*sch.get_loops(blocks[outputs[0]])[:2])))
    for name in searches:
        sch.decompose_reduction(blocks[f"lane_{name}"], sch.get_loops(blocks[f"lane_{name}"])[4])
    nest.func = sch.mod["main"]
    return nest
