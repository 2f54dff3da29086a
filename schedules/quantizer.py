"""The schedules of the quantisers. They have nothing to tune."""

from dataclasses import dataclass

from ..formats.table import cdiv, round_up
from ..ir.quantizer import Quantization, Quantizer
from ..ir.tensors import PrimFunc
from ..runtime.arrays import CACHE_LINE
from .scheduled import Prefetch, Scheduled
from .stages import Loop, Stages

_LANES = 32
_TASK_ELEMENTS = 1 << 14
_GROUP_ELEMENTS = 1 << 11
"""Of a row. Their scales are found together, in vectors."""
_SCALE_LANES = 8


@dataclass(frozen=True)
class Untiled:
    """It stands for a quantiser's one loop nest in a `Schedule`."""

    up_to: int = 0
    task_rows: int = 128


def for_cpu(q: Quantization) -> Quantizer:
    group = max(1, min(_GROUP_ELEMENTS // q.width, q.blocks))
    return Quantizer(q, _LANES, band=max(1, _TASK_ELEMENTS // (max(q.height, 1) * group * q.width)), group=group)


def schedule_quantizer(quantizer: Quantizer, func: PrimFunc) -> Scheduled:
    """A group of blocks is searched for its scales, and then rounded from the cache while the next is prefetched."""
    q, stages, height = quantizer.quantization, Stages(func), quantizer.height
    sch, blocks, var, lines, prefetches = stages.sch, stages.blocks, stages.var, [], []
    outputs, rounds = [name for name in ("y", "scale", "extents") if name in blocks], "step" in blocks
    searches, groups = [name for name in blocks if f"lane_{name}" in blocks], cdiv(q.blocks, quantizer.group)

    def tile(name: str) -> Loop:
        """Over bands, groups, the rows of blocks in a band, and then what one group holds."""
        tall, wide = (height, round_up(q.width, _LANES) // q.out.per_unit) if rounds and name == "y" else (1, 1)
        i, j = sch.get_loops(blocks[name])
        band, row, line = sch.split(i, [None, quantizer.band, tall])
        group, block, unit = sch.split(j, [groups, quantizer.group, wide])
        sch.reorder(band, group, row, line, block, unit)
        return row

    row = stages.merge([tile(name) for name in outputs])
    if rounds:
        line, block, unit = sch.get_loops(blocks["y"])[3:]
        part = stages.vectorize(unit, _LANES // q.out.per_unit)
        lines.append(line)
        if "nearest" in blocks:
            sch.vectorize(stages.place("nearest", part, 1)[0])
    for name in ("step", "found"):
        if name in blocks:
            stages.vectorize(stages.place(name, row, 1)[0], min(_SCALE_LANES, quantizer.group))
    for name in searches:
        own = blocks[f"lane_{name}"]
        own_block, _ = stages.place(name, row, 2)
        lane, *inner = stages.place(f"lane_{name}", row if height > 1 else own_block, len(sch.get_loops(own)) - 2)
        # A tall block's lines are short, so the group's are read together.
        sch.reorder(*((inner[0], sch.get_loops(own)[-5], *inner[1:]) if height > 1 else inner), lane)
        sch.vectorize(lane)
        lines += inner[:1] * (height > 1)
    task = sch.fuse(*sch.get_loops(blocks[outputs[0]])[:2], preserve_unit_iters=True)
    sch.parallel(task)
    for name in searches:
        sch.decompose_reduction(blocks[f"lane_{name}"], sch.get_loops(blocks[f"lane_{name}"])[4 - (height > 1)])
        stages.tensorize_across_lanes(name)

    first = (var(task) // groups * quantizer.band + var(row)) * height
    if rounds:
        size, across = q.x.bits // 8, var(task) % groups * quantizer.group
        here = (first + var(line)) * q.k + (across + var(block)) * q.width + var(part) * _LANES
        ahead = height * q.k if quantizer.band > 1 or groups == 1 else quantizer.group * q.width
        wanted = Prefetch("x", _LANES * size // CACHE_LINE, lambda number: (here + ahead) * size + number * CACHE_LINE)
        prefetches.append((var(part), wanted))
    limits = {var(line): quantizer.rows - first for line in lines if height > 1}
    return Scheduled(sch.mod["main"], var(task), quantizer.rows * q.k // 2, limits, prefetches=prefetches)
