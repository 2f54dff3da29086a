"""The schedules of the sum across ranks. They have nothing to tune."""

from ..ir.finish import sum_of_parts
from ..ir.layout import PANEL
from ..ir.matmul import Reduction
from ..ir.tensors import PrimFunc
from .scheduled import Scheduled, Var
from .stages import Stages


def schedule_sum(reduction: Reduction, n: int) -> Scheduled:
    """A vector's total stays in registers while the ranks' parts are added to it."""
    stages = Stages(func := sum_of_parts(reduction))
    sch, (rows, width, ranks, *_) = stages.sch, func.params
    i, j = sch.get_loops(stages.blocks["y"])
    vector, lane = sch.split(j, [None, PANEL])
    sch.vectorize(lane)
    row, own_lane, rank = stages.place("total", vector, 3)
    sch.reorder(rank, row, own_lane)
    sch.vectorize(own_lane)
    sch.parallel(i)
    sch.decompose_reduction(stages.blocks["total"], rank)
    return Scheduled(sch.mod["main"], stages.var(i), rows * width * ranks // 4, usual_extents={width: n})


def schedule_sum_on_gpu(reduction: Reduction) -> tuple[PrimFunc, Var]:
    """With its loop over the elements, each of which is a thread's."""
    stages = Stages(sum_of_parts(reduction))
    i, j = stages.sch.get_loops(stages.blocks["y"])
    stages.place("total", j, 1)
    item = stages.sch.fuse(i, j)
    return stages.sch.mod["main"], stages.var(item)
