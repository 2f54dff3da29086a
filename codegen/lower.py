"""From a scheduled function to flat loops that take plain pointers."""

from typing import Any

import tvm
from tvm import s_tir, tirx

from ..ir.definition import PrimFunc
from ..schedules.scheduled import Scheduled
from .alignment import align_buffers
from .guards import hoist_guards
from .loops import finish_loops
from .vector_loads import widen_loads


def run_passes(func: PrimFunc, *passes: Any) -> PrimFunc:
    module = tvm.IRModule({"main": func})
    for one in passes:
        module = one(module)
    return module["main"]


def lower(scheduled: Scheduled) -> PrimFunc:
    """The CPU's part of TVM's own pipeline, around our passes. Indices stay 64 bits wide."""
    func = run_passes(
        scheduled.func,
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.CompactBufferAllocation(),
        s_tir.transform.LowerMatchBuffer(),
    )
    # Our passes copy loops, and TVM's go wrong, silently, unless each copy has variables of its own.
    func = run_passes(finish_loops(func, scheduled), s_tir.transform.ConvertSSA(), s_tir.transform.LowerOpaqueBlock())
    func = run_passes(hoist_guards(func), tirx.transform.ConvertSSA(), tirx.transform.FlattenBuffer())
    return align_buffers(widen_loads(run_passes(func, tirx.transform.VectorizeLoop())), scheduled.aligned)
